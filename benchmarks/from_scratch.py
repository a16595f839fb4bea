"""Takes a small model with random weights through the demo's stages, to show that a device's path learns.

python benchmarks/from_scratch.py OUT [--device cuda]

It downloads nothing. It fails unless GRPO raises held-out accuracy beyond the cold start's interval.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

import ponder
from ponder.data.tasks import TASKS, worked

TEMPLATE = "{% for m in messages %}{{ m.content }}{{ '<a>' if m.role == 'user' else '<end>' }}{% endfor %}"
COLD_START = {"steps": 1500, "batch_size": 32, "lr": 3e-3}
REINFORCEMENT = {"steps": 40, "prompts_per_step": 16, "lr": 1e-4, "reward": "accuracy"}


def write_traces(path: Path, seed: int) -> list[str]:
    """Half work step by step and half answer at once. Returns all of their text."""
    rows = [
        {"messages": problem.messages, "response": problem.response if index % 2 else worked([], problem.gold)}
        for index, problem in enumerate(TASKS["arithmetic"].problems("train", seed))
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [text for row in rows for text in (row["messages"][0]["content"], row["response"])]


def write_model(folder: Path, texts: list[str], seed: int) -> None:
    words = Tokenizer(models.WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d+|</?think>|[A-Za-z ]+|\D"), "isolated")
    words.decoder = decoders.Fuse()
    words.train_from_iterator(texts, trainers.WordLevelTrainer(special_tokens=["<end>", "<a>", "<unk>"]))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE).save_pretrained(folder)
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(seed)
    config = Qwen3Config(vocab_size=words.get_vocab_size(), eos_token_id=0, **shape, **heads)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--dtype")
    parser.add_argument("--seed", type=int, default=0)
    shared = vars(parser.parse_args()) | {"max_tokens": 72}
    out = shared.pop("out")
    out.mkdir(parents=True, exist_ok=True)

    write_model(out / "base", write_traces(out / "traces.jsonl", shared["seed"]), shared["seed"])
    ponder.sft(model=out / "base", data=out / "traces.jsonl", out=out / "sft", **COLD_START, **shared)
    ponder.grpo(model=out / "sft", data="arithmetic", out=out / "grpo", no_eval=True, **REINFORCEMENT, **shared)
    results = {}
    for stage in ("base", "sft", "grpo"):
        summary = ponder.eval(model=out / stage, data="arithmetic", out=out / f"eval-{stage}", limit=200, **shared)
        [results[stage]] = summary["results"]
        print(f"{stage:<6}{results[stage]['accuracy']:6.1%}  {results[stage]['total_tokens']:.0f} tokens")
    sys.exit(results["grpo"]["ci_low"] <= results["sft"]["ci_high"])


if __name__ == "__main__":
    main()

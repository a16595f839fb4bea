"""Runs ponder eval and lm-evaluation-harness on the same GSM8K problems, greedily, and compares score and time.

python benchmarks/harness.py GSM8K_TEST_FILE [--batches 16,50,200]

Both get the bare question in the model's chat template. Times are of whole commands, loading included.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from ponder.models.device import choose_device, choose_dtype

# How the harness's own gsm8k task scores under "flexible-extract": the last number, without commas and dollars.
SCORING = {
    "filter_list": [
        {
            "name": "flexible",
            "filter": [
                {"function": "regex", "group_select": -1, "regex_pattern": "(-?[$0-9.,]{2,})|(-?[0-9]+)"},
                {"function": "take_first"},
            ],
        }
    ],
    "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [",", r"\$", "(?s).*#### ", r"\.$"]}],
}


def timed(*arguments: object) -> float:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return time.perf_counter() - began


def read(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def with_ponder(options: argparse.Namespace, out: Path) -> tuple[float, list[dict]]:
    shared = ["--model", options.model, "--dtype", options.dtype, "--limit", options.limit, "--out", out]
    seconds = timed("ponder", "eval", *shared, "--data", options.data, "--temperature", 0, "--max-tokens", 256)
    return seconds, read(out / "samples.jsonl")


def with_harness(options: argparse.Namespace, out: Path, batch: str) -> tuple[float, list[dict]]:
    task = {
        "task": "local_gsm8k",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(Path(options.data).resolve())}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": [], "do_sample": False, "max_gen_toks": 256},
    }
    out.mkdir(parents=True)
    (out / "task.yaml").write_text(json.dumps(task | SCORING))
    seconds = timed(
        *("lm_eval", "--model", "hf", "--model_args", f"pretrained={options.model},dtype={options.dtype}"),
        *("--include_path", out, "--tasks", "local_gsm8k", "--limit", options.limit, "--apply_chat_template"),
        *("--device", choose_device(None), "--batch_size", batch, "--log_samples", "--output_path", out),
    )
    return seconds, read(next(out.rglob("samples_*.jsonl")))


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default=choose_dtype(choose_device(None)))
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--batches", default="16,50,200", help="the harness's batch sizes to try")
    parser.add_argument("--out", type=Path, help="a new folder in which to keep all replies")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    print(options, f"{torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as temporary:
        out = options.out or Path(temporary)
        seconds, rows = with_ponder(options, out / "ponder")
        ours = {tokenizer.decode(row["prompt_ids"]): row["samples"][0] for row in rows}
        print(
            f"ponder: {sum(each['correct'] for each in ours.values()) / len(rows):.1%} in {seconds:.0f} s", flush=True
        )
        for batch in options.batches.split(","):
            theirs, rows = with_harness(options, out / f"harness-{batch}", batch)
            replies = {row["arguments"]["gen_args_0"]["arg_0"]: row["resps"][0][0] for row in rows}
            equal = [ours[prompt]["response"] == reply for prompt, reply in replies.items() if prompt in ours]
            print(
                f"harness, batch {batch}: {sum(row['exact_match'] for row in rows) / len(rows):.1%} in {theirs:.0f} s;",
                f"{len(equal)} equal prompts, {sum(equal)} equal replies; ponder took {seconds / theirs:.2f} of that",
                flush=True,
            )


if __name__ == "__main__":
    main()

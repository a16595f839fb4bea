"""Writing a model for other tools, and checking it as they will read it."""

import gc
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

from ponder.core.errors import PonderError
from ponder.core.records import DELIMITERS
from ponder.core.run import Row
from ponder.models import adapters, quantized
from ponder.models.load import SAFE, load_policy, model_class, without_hub_kernels
from ponder.models.policy import Policy

QUESTION = [{"role": "user", "content": "Ada has 17 apples and gives away 9. How many are left?"}]
REPLY = "<think>\n17-9=8\n</think>\nThe answer is 8."
# Nats a token. Merging an adapter in bfloat16 rounds every weight anew.
TOLERANCE = {"float32": 1e-5, "bfloat16": 0.02}


def write_and_check(source: Path, out: Path, config: Row, dtype: str, device: torch.device, *, adapter: bool) -> Row:
    """How far the reloaded model's next-token distributions are from the run's own."""
    delimiters = tuple(config.get("delimiters", DELIMITERS))
    system = config.get("system")
    policy = load_policy(str(source), device, dtype, system=system, widen=not adapter, delimiters=delimiters)
    if adapter and policy.core.resized:
        raise PonderError("transformers cannot load an adapter that changes the vocabulary. Leave --adapter out.")
    prompt, stop_ids = policy.chat.prompt(QUESTION), policy.chat.stop_ids
    tokens = prompt + policy.chat.completion(QUESTION, REPLY)
    with torch.no_grad():
        expected = policy.head(policy.states([tokens])[0])
    if adapters.is_adapted(policy.model) and not adapter:
        policy.model = adapters.merge(policy.model).cpu()  # on a GPU, saving would copy the weights that share a stack
    _bake(policy, config)
    policy.save(out)
    stored = policy.core.stored_as if adapter else None  # the base is read as it was for training
    kind = model_class(policy.core.config, dict(policy.core.named_parameters()))
    del policy
    gc.collect()  # its modules and their faster forward functions hold each other

    tokenizer: Any = AutoTokenizer.from_pretrained(out, trust_remote_code=False)
    with without_hub_kernels():
        model, _ = quantized.read(kind, out, stored, SAFE | {"dtype": getattr(torch, dtype)}, device)
    quantized.keep_trainable(model)  # a repacked layer rounds differently
    with torch.no_grad():
        logits = model.to(device)(torch.tensor([tokens], device=device)).logits[0].float()
    gap = {"divergence": _divergence(expected, logits), "largest_difference": float((expected - logits).abs().max())}
    checks = {
        f"logits (by {gap['divergence']:.2g} nats a token; try --dtype float32)": gap["divergence"] <= TOLERANCE[dtype],
        "prompt": tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"] == prompt,
        "stop tokens": GenerationConfig.from_pretrained(out).eos_token_id == stop_ids,
    }
    if failed := [name for name, holds in checks.items() if not holds]:
        raise PonderError(f"The export was not kept: reloaded, it differs from the run in its {' and '.join(failed)}.")
    return gap


def _bake(policy: Policy, config: Row) -> None:
    """What the run was given as settings, other tools must find in the model's own files."""
    tokenizer, temperature = policy.chat.tokenizer, config["eval_temperature"]
    if (system := config.get("system")) is not None:
        first = f"[{{'role': 'system', 'content': {json.dumps(system, ensure_ascii=False)}}}]"
        default = f"{{%- if messages[0]['role'] != 'system' %}}{{%- set messages = {first} + messages %}}{{%- endif %}}"
        tokenizer.chat_template = default + tokenizer.get_chat_template()
    # transformers would otherwise add a top-k of 50, and keep the base model's penalties.
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    ids = {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": tokenizer.pad_token_id}
    longest = config["max_tokens"] + max(config.get("budgets", ()), default=0)
    policy.core.generation_config = GenerationConfig(max_new_tokens=longest, **sampling, **ids)


def _divergence(expected: Tensor, logits: Tensor) -> float:
    ours, theirs = expected.log_softmax(-1), logits.log_softmax(-1)
    return max(float((ours.exp() * (ours - theirs)).sum(-1).mean()), 0.0)

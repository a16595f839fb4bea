"""The least time that a step could take: its operations and bytes, over rates measured on the device."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.speed.laps import Lap
from benchmarks.speed.workloads import Workload
from ponder.models.compiled import products


@dataclass(frozen=True)
class Rates:
    flops: float
    bytes: float

    @classmethod
    def measure(cls, work: Workload) -> "Rates":
        side = 8192 if work.device == "cuda" else 2048
        matrix = torch.randn(side, side, device=work.device, dtype=getattr(torch, work.dtype))
        memory = torch.ones(2**28, device=work.device)
        product = _best(lambda: (matrix @ matrix.T)[0, 0])
        if products.suits(matrix):  # which may be faster than PyTorch's
            product = min(product, _best(lambda: products.OPERATOR(matrix, matrix, None)[0, 0]))
        return cls(2 * side**3 / product, memory.nbytes / _best(memory.sum))


def _best(work: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(10):
        began = time.perf_counter()
        float(work())
        times.append(time.perf_counter() - began)
    return min(times)


def seconds(lap: Lap, work: Workload, rates: Rates) -> float:
    """Each prompt counts once. A decoding step takes the longer of its reading and its arithmetic."""
    config = AutoConfig.from_pretrained(work.model)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    head = model.lm_head.weight.numel()
    body = sum(each.weight.numel() for each in model.model.modules() if isinstance(each, torch.nn.Linear))
    attention = model.model.layers[0].self_attn
    per_pair = 4 * attention.q_proj.out_features * config.num_hidden_layers  # operations of a query with a key
    per_key = 2 * attention.k_proj.out_features * config.num_hidden_layers
    size = getattr(torch, work.dtype).itemsize

    groups = defaultdict(list)
    for prompt, length in lap.replies:
        groups[prompt].append(length)
    prompt_products = sum(2 * body * len(prompt) for prompt in groups)
    prompt_pairs = sum(len(prompt) ** 2 / 2 for prompt in groups)
    total = (prompt_products + per_pair * prompt_pairs) / rates.flops
    reply_pairs = 0
    for place in range(1, max(length for _, length in lap.replies)):
        running = [(len(prompt), sum(length > place for length in group)) for prompt, group in groups.items()]
        pairs = sum((prompt + place) * rows for prompt, rows in running)
        keys = sum(prompt + place * rows for prompt, rows in running if rows)
        operations = 2 * (body + head) * sum(rows for _, rows in running) + per_pair * pairs
        total += max(operations / rates.flops, size * (body + head + per_key * keys) / rates.bytes)
        reply_pairs += pairs
    training = (prompt_products + 2 * (body + head) * lap.tokens) * (2 if work.lora else 3)
    return total + (training + 3 * per_pair * (prompt_pairs + reply_pairs)) / rates.flops

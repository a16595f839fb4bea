"""Choosing where, and in what precision, a model runs."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ponder.core.errors import PonderError


def choose_device(name: str | None) -> torch.device:
    best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    kind, colon, index = (name or best).partition(":")
    count = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if (colon and not re.fullmatch("0|[1-9][0-9]*", index)) or int(index or 0) >= count.get(kind, 0):
        raise PonderError(f"There is no device {name!r} here. Leave --device out to use {best}.")
    return torch.device(name or best)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16, and does not merely emulate it."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def emulates(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.bfloat16 and not has_bfloat16(weight.device)


def arithmetic(weight: Tensor) -> torch.dtype:
    """The precision in which these weights are multiplied."""
    return torch.float32 if emulates(weight) else weight.dtype


def choose_dtype(device: torch.device) -> str:
    return "bfloat16" if has_bfloat16(device) else "float32"


def fetch(values: Tensor) -> Callable[[], list[Any]]:
    """A function that gives these values. It waits for their copy alone, and not for what a GPU is given later."""
    if not values.is_cuda:
        return values.tolist
    copy, copied = values.to("cpu", non_blocking=True), torch.cuda.current_stream(values.device).record_event()

    def wait() -> list[Any]:
        copied.synchronize()
        return copy.tolist()

    return wait

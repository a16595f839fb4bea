"""Choosing where, and in what precision, a model runs."""

import ctypes
import platform
import re
from functools import partial

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional

from ponder.core.errors import PonderError


def choose_device(name: str | None) -> torch.device:
    best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    kind, colon, index = (name or best).partition(":")
    count = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if (colon and not re.fullmatch("0|[1-9][0-9]*", index)) or int(index or 0) >= count.get(kind, 0):
        raise PonderError(f"There is no device {name!r} here. Leave --device out to use {best}.")
    return torch.device(name or best)


def choose_dtype(device: torch.device) -> str:
    native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return "bfloat16" if native else "float32"


def total_memory(device: torch.device) -> int:
    """In bytes. Sizes follow the total and not what is free, so that a resumed run repeats them."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total)


def tune_for_cpu(model: nn.Module) -> None:
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory in the process: fresh pages cost more than the arithmetic done on them.
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.dtype == torch.float32:
            module.forward = partial(_linear, module)  # type: ignore[method-assign]


def _linear(module: nn.Linear, x: Tensor) -> Tensor:
    rows = x.numel() // module.in_features
    if torch.is_grad_enabled() or not 1 < rows <= 128:
        return functional.linear(x, module.weight, module.bias)
    # For a few rows, BLAS is much faster with the weights as its left operand.
    y = (module.weight @ x.reshape(rows, -1).T).T.contiguous().view(*x.shape[:-1], -1)
    return y if module.bias is None else y + module.bias

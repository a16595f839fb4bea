"""Faster ways to compute what a module computes. The modules and their weights stay as they are."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ponder.models.compiled import library, rows

Forwards = Mapping[nn.Module, Callable[..., Any]]


def replace(forwards: Forwards) -> Forwards:
    """Give modules these forward functions, and return those that they had."""
    before = {module: module.forward for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    return before


@contextmanager
def replaced(forwards: Forwards) -> Iterator[None]:
    before = replace(forwards)
    try:
        yield
    finally:
        replace(before)


def fused_norms(model: nn.Module) -> Forwards:
    """Llama's RMS norm, which most families copy, as one kernel in place of eight."""
    norms: list[Any] = [module for module in model.modules() if type(module).__name__.endswith("RMSNorm")]
    usual = (norm for norm in norms if hasattr(norm, "variance_epsilon") and hasattr(norm, "weight"))
    return {norm: partial(_norm, norm) for norm in usual}


def _norm(norm: Any, x: Tensor) -> Tensor:
    if library.suits(x):
        return rows.norm(x, norm.weight, norm.variance_epsilon)
    return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


def has_plain_adapter(layer: Any) -> bool:
    """Whether it computes W·x + scale·B·A·x."""
    adapted = "default" in getattr(layer, "lora_A", ()) and isinstance(layer.base_layer, nn.Linear)
    return adapted and not layer.lora_variant and layer.lora_B.default.bias is None


def fused_adapters(model: nn.Module) -> Forwards:
    """Plain LoRA, with its second product, its scale and its sum in one kernel."""
    adapted: list[Any] = list(filter(has_plain_adapter, model.modules()))
    return {
        layer: partial(_adapted, layer.base_layer, layer.lora_A.default, layer.lora_B.default, layer.scaling["default"])
        for layer in adapted
    }


def _adapted(base: nn.Module, down: nn.Linear, up: nn.Linear, scale: float, x: Tensor) -> Tensor:
    flat = x.reshape(-1, x.shape[-1])
    add = torch.addmm if torch.is_grad_enabled() else Tensor.addmm_
    return add(base(flat), functional.linear(flat, down.weight), up.weight.T, alpha=scale).view(*x.shape[:-1], -1)


@torch.no_grad()
def fixed_magnitudes(model: nn.Module) -> Forwards:
    """For sampling with DoRA, from the weights as they are now. peft takes the norms of W + B·A for every token."""
    forwards = {}
    layers: list[Any] = [each for each in model.modules() if "default" in getattr(each, "lora_magnitude_vector", ())]
    for layer in (each for each in layers if type(each.base_layer) is nn.Linear):
        parts = layer.base_layer, layer.lora_A.default, layer.lora_B.default, layer.scaling["default"]
        base, down, up, scale = parts
        norms = (base.weight + scale * (up.weight @ down.weight)).norm(dim=1)
        forwards[layer] = partial(_rescaled, layer.lora_magnitude_vector.default.weight / norms, *parts)
    return forwards


def _rescaled(gain: Tensor, base: nn.Linear, down: nn.Linear, up: nn.Linear, scale: float, x: Tensor) -> Tensor:
    """In peft's order, so that it rounds as the trainer does."""
    out: Tensor = base(x)
    change = out * (gain - 1) if base.bias is None else (out - base.bias).mul_(gain - 1)
    return out.add_(change.add_(up(down(x)).mul_(gain).mul_(scale)))

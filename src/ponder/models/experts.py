"""LoRA on a mixture of experts, as W·x + scale·B·A·x for the chosen experts alone.

peft merges the adapter into a copy of all experts at every call, which is slow, large, and rounds a small one away.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ponder.models.shortcuts import Forwards

ALIGNMENT = 8  # of ranks, since a grouped product takes rows in units of 16 bytes


def adapted(model: nn.Module) -> Forwards:
    forwards = {}
    for wrapper in _wrappers(model):
        experts, adapters = wrapper.get_base_layer(), {each.parameter_name: each for each in _wrappers(wrapper)}
        usual = getattr(experts, "has_gate", False) and not getattr(experts, "has_post_expert_norm", False)
        if usual and adapters.keys() <= {"gate_up_proj", "down_proj"}:
            forwards[wrapper] = partial(_forward, experts, adapters)
    return forwards


def _wrappers(module: nn.Module) -> Iterator[Any]:
    """peft nests them, one for each adapted weight."""
    return (each for each in module.modules() if hasattr(each, "get_delta_factors"))


def _forward(experts: Any, adapters: dict[str, Any], x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Each token goes to its `chosen` experts, whose results are summed in these `shares`."""
    owners, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(owners, torch.arange(len(experts.down_proj), device=x.device), right=True, out_int32=True)
    grouped = partial(functional.grouped_mm, offs=ends)

    def product(name: str, rows: Tensor) -> Tensor:
        weight = getattr(experts, name)
        out = grouped(rows, weight if experts.is_transposed else weight.mT)
        if experts.has_bias:
            out = out + getattr(experts, f"{name}_bias")[owners]
        if name in adapters:
            down, up, scale = _factors(adapters[name], experts.is_transposed)
            out = out.add(grouped(grouped(rows, down.mT), up.mT), alpha=scale)
        return out

    rows = x.repeat_interleave(chosen.shape[1], 0).index_select(0, order)
    rows = product("down_proj", experts._apply_gate(product("gate_up_proj", rows)))
    rows = rows.index_select(0, order.argsort()).view(*chosen.shape, -1)
    return (rows * shares[..., None]).sum(1).to(x.dtype)


def _factors(adapter: Any, transposed: bool) -> tuple[Tensor, Tensor, float]:
    """A as [experts, rank, inputs], B as [experts, outputs, rank], and the scale."""
    left, right, scale = adapter.get_delta_factors("default")
    down, up = (left.mT, right.mT) if transposed else (right, left)
    if spare := -down.shape[1] % ALIGNMENT:
        down, up = functional.pad(down, (0, 0, 0, spare)), functional.pad(up, (0, spare))
    # B is stored with the experts last, and PyTorch is quickest at turning a matrix.
    return down.contiguous(), up.flatten(1).contiguous().view(up.shape), scale

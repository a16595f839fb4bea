"""For sampling: layers with one input, and their adapters, as two products in all.

The first has every base weight W and every A, and the second every B. Nothing is merged, so nothing is rounded away.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ponder.models import fused
from ponder.models.compiled.products import PANEL
from ponder.models.device import arithmetic
from ponder.models.fused import Product
from ponder.models.shortcuts import has_plain_adapter


@dataclass(frozen=True)
class Stacked:
    first: Product
    second: Tensor
    add: Callable[..., Tensor] = torch.addmm

    def __call__(self, x: Tensor) -> Tensor:
        out, low = self.parts(self.first(x.reshape(-1, x.shape[-1])))
        return self.add(out, low, self.second.T).view(*x.shape[:-1], -1)

    def parts(self, result: Tensor) -> tuple[Tensor, Tensor]:
        """W·x and A·x, within the first product's result."""
        outputs, ranks = self.second.shape
        return result[:, :outputs], result[:, outputs : outputs + ranks]


def suits(layers: Sequence[Any]) -> bool:
    bases = [_base(layer) for layer in layers]
    return any(map(has_plain_adapter, layers)) and all(type(base) is nn.Linear for base in bases)


def copied(layers: Sequence[Any], pack: Callable[[Tensor, Tensor | None], Product]) -> Stacked:
    """From the weights as they are now. `pack` makes the first product of a weight and a bias."""
    stack = _Stack(layers)
    weight, bias, second = stack.with_adapters(stack.of_bases(layers[0].weight.device))
    return Stacked(pack(weight, bias), second.to(arithmetic(second), copy=True))  # a view would keep all of it


def most_padding(layer: Any) -> int:
    """The bytes of zeros that an adapted layer adds to a copied stack: a panel, and its two siblings' share of B."""
    down, up = layer.lora_A.default.weight, layer.lora_B.default.weight
    return int(PANEL * down.shape[1] + 2 * up.numel()) * arithmetic(up).itemsize


def lay_out(model: Any, device: torch.device) -> None:
    """Move the frozen weights to a device, each into its stack, so that sampling needs no copy of them."""
    layers = model.base_model.layers if fused.suits(model) else ()
    for stack in (_Stack(group) for layer in layers for group in fused.siblings(layer) if suits(group)):
        if not any(base.weight.requires_grad for base in stack.bases):
            for base, place in stack.places(stack.of_bases(device)):
                base.weight.data = place


def in_place(*layers: Any) -> Stacked | None:
    """If these layers have been laid out, copy their adapters in as they are now. No address changes."""
    if not suits(layers):
        return None
    stack, first = _Stack(layers), layers[0].weight
    flat = first.detach().new_empty(0).set_(first.untyped_storage())
    if len(flat) != sum(stack.sizes) or not all(base.weight.is_set_to(place) for base, place in stack.places(flat)):
        return None
    weight, bias, second = stack.with_adapters(flat)
    return Stacked(lambda x: functional.linear(x, weight, bias), second, Tensor.addmm_)


class _Stack:
    """The layout of one flat tensor: the first product's weight and bias, and the second's weight."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers, self.bases = layers, [_base(layer) for layer in layers]
        self.outputs, self.depth = sum(base.out_features for base in self.bases), self.bases[0].in_features
        self.ranks = sum(layer.r["default"] for layer in filter(has_plain_adapter, layers))
        self.rows = self.outputs + self.ranks + -self.ranks % PANEL  # whole panels, for compiled products
        self.sizes = [self.rows * self.depth, self.rows, self.outputs * self.ranks]

    def places(self, flat: Tensor) -> list[tuple[Any, Tensor]]:
        weights = flat[: self.outputs * self.depth].view(-1, self.depth)
        return list(zip(self.bases, weights.split([base.out_features for base in self.bases]), strict=True))

    @torch.no_grad()
    def of_bases(self, device: torch.device) -> Tensor:
        flat: Tensor = self.bases[0].weight.new_zeros(sum(self.sizes), device=device)
        for base, place in self.places(flat):
            place.copy_(base.weight)
        return flat

    @torch.no_grad()
    def with_adapters(self, flat: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        weight, bias, second = flat.split_with_sizes(self.sizes)
        weight, second = weight.view(self.rows, -1), second.view(self.outputs, -1)
        row = rank = 0
        for layer, base in zip(self.layers, self.bases, strict=True):
            rows, row = slice(row, row + base.out_features), row + base.out_features
            if base.bias is not None:
                bias[rows] = base.bias
            if layer is not base:
                ranks, rank = slice(rank, rank + layer.r["default"]), rank + layer.r["default"]
                weight[self.outputs :][ranks] = layer.lora_A.default.weight
                second[rows, ranks] = layer.lora_B.default.weight * layer.scaling["default"]
        return weight, bias if any(base.bias is not None for base in self.bases) else None, second


def _base(layer: Any) -> Any:
    return layer.base_layer if has_plain_adapter(layer) else layer

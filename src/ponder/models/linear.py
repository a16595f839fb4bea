"""Linear layers on the CPU, where PyTorch's default is slow for few rows and for bfloat16 that it emulates."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ponder.models import stacks
from ponder.models.compiled import products
from ponder.models.device import has_bfloat16
from ponder.models.fused import Join, Product
from ponder.models.shortcuts import Forwards

WIDE = 2**15  # outputs from which oneDNN beats BLAS: the size of a vocabulary
PIECE = 2**20  # weights widened at a time


def emulates(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.bfloat16 and not has_bfloat16(weight.device)


def tuned(model: nn.Module) -> Forwards:
    narrow = {layer: partial(_widened, layer) for layer in _layers(model) if emulates(layer.weight)}
    return narrow | {layer: partial(_single, layer) for layer in _layers(model) if layer.weight.dtype == torch.float32}


def compiled(model: nn.Module) -> Forwards:
    """For many rows in float32, BLAS is as fast."""
    narrow = [layer for layer in _layers(model) if layer.weight.dtype == torch.bfloat16]
    return {layer: partial(products.linear, layer) for layer in narrow if products.suits(layer.weight)}


def packed_bytes(model: nn.Module) -> int:
    return sum(layer.weight.numel() * _working_dtype(layer.weight).itemsize for layer in _layers(model))


def packed(model: nn.Module, fuse: Callable[[Join], Forwards] = lambda join: {}) -> Forwards:
    """For sampling: a copy of the weights as they are now, laid out in the order in which they are read.

    `fuse` gives modules whose layers with one input are packed as one, with their adapters.
    """
    plain, joined = dict.fromkeys(_layers(model)), set[Any]()

    @cache
    def join(*siblings: Any) -> Product | None:
        if all(layer in plain for layer in siblings):
            product = _joined(siblings)
        elif stacks.suits(siblings) and not emulates(siblings[0].weight):
            product = stacks.copied(siblings, _pack)
        else:
            return None
        joined.update(part for layer in siblings for part in layer.modules())
        return product

    return {**fuse(join), **{layer: _joined([layer]) for layer in plain if layer not in joined}}


def _joined(layers: Sequence[nn.Linear]) -> Product:
    dtype = _working_dtype(layers[0].weight)
    weights = [layer.weight.detach().to(dtype) for layer in layers]
    biases = [layer.bias.detach().to(dtype) for layer in layers if layer.bias is not None]
    product = _pack(torch.cat(weights) if weights[1:] else weights[0], torch.cat(biases) if biases else None)
    return (lambda x: product(x.float()).to(x.dtype)) if emulates(layers[0].weight) else product


def _pack(weight: Tensor, bias: Tensor | None) -> Product:
    if products.suits(weight):
        return products.Packed(weight, bias)
    return partial(_packed, torch.ops.mkldnn._reorder_linear_weight(weight, 32), bias)


def _layers(model: nn.Module) -> list[nn.Linear]:
    return [module for module in model.modules() if type(module) is nn.Linear and module.weight.is_cpu]


def _working_dtype(weight: Tensor) -> torch.dtype:
    return torch.float32 if emulates(weight) else weight.dtype


def _packed(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return y


def _single(layer: nn.Linear, x: Tensor) -> Tensor:
    rows = x.reshape(-1, layer.in_features)
    if torch.is_grad_enabled() or not 1 < len(rows) <= 128:
        y: Tensor = _Accumulating.apply(rows, layer.weight)  # type: ignore[no-untyped-call]
    else:  # for a few rows, BLAS is much faster with the weights as its left operand
        y = (layer.weight @ rows.T).T.contiguous()
    return (y if layer.bias is None else y + layer.bias).view(*x.shape[:-1], -1)


class _Accumulating(torch.autograd.Function):
    """x·Wᵀ, whose gradient for W is added to W's own within the product, with no copy of that size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        ctx.weight = weight
        wide = len(weight) >= WIDE and torch.backends.mkldnn.is_available()
        return _packed(weight, None, x) if wide else x @ weight.T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        [x], weight = ctx.saved_tensors, ctx.weight
        for_x = gradient @ weight if ctx.needs_input_grad[0] else None
        if ctx.needs_input_grad[1] and weight.grad is not None:
            weight.grad.addmm_(gradient.T, x)
        return for_x, gradient.T @ x if ctx.needs_input_grad[1] and weight.grad is None else None


def _widened(layer: nn.Linear, x: Tensor) -> Tensor:
    y: Tensor = _Widened.apply(x.reshape(-1, x.shape[-1]), layer.weight)  # type: ignore[no-untyped-call]
    return (y if layer.bias is None else y + layer.bias).view(*x.shape[:-1], -1)


class _Widened(torch.autograd.Function):
    """x·Wᵀ in float32, a piece of W at a time. All that is kept stays in bfloat16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.rows, wide = max(1, PIECE // weight.shape[1]), x.float()
        return torch.cat([(wide @ piece.float().T).to(x.dtype) for piece in weight.split(ctx.rows)], 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        for_x, for_weight = weight.new_zeros(len(gradient), weight.shape[1], dtype=torch.float32), []
        for piece, part in zip(weight.split(ctx.rows), gradient.split(ctx.rows, 1), strict=True):
            for_x.addmm_(part.float(), piece.float())
            if x is not None:
                for_weight.append((part.float().T @ x.float()).to(weight.dtype))
        return for_x.to(weight.dtype), torch.cat(for_weight) if for_weight else None

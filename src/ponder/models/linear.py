"""Linear layers on the CPU, where PyTorch's default is slow for few rows and for bfloat16 that it emulates."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ponder.models import stacks
from ponder.models.compiled import products
from ponder.models.device import arithmetic, emulates
from ponder.models.fused import Join, Product
from ponder.models.shortcuts import Forwards, has_plain_adapter

WIDE = 2**15  # outputs from which oneDNN beats BLAS: the size of a vocabulary
PIECE = 2**20  # weights widened at a time


def tuned(model: nn.Module) -> Forwards:
    narrow = {layer: partial(_widened, _in_pieces, layer) for layer in _layers(model) if emulates(layer.weight)}
    return narrow | {layer: partial(_single, layer) for layer in _layers(model) if layer.weight.dtype == torch.float32}


def compiled(model: nn.Module) -> Forwards:
    return {
        layer: partial(_widened, products.OPERATOR, layer)
        if emulates(layer.weight)
        else partial(products.linear, layer)
        for layer in _layers(model)
        if products.beats_blas(layer.weight)
    }


def packed_bytes(model: nn.Module) -> int:
    """From above, since layers that are packed as one are halved only together."""
    layers, adapters = _layers(model), {each for name, each in model.named_modules() if "lora_" in name}
    whole = {layer: layer.weight.numel() * arithmetic(layer.weight).itemsize for layer in layers}
    suited = [layer for layer in layers if layer not in adapters and products.suits(layer.weight)]
    halved = suited if all(products.halves(layer.weight) for layer in suited) else []
    padding = sum(stacks.most_padding(layer) for layer in model.modules() if has_plain_adapter(layer)) if layers else 0
    return sum(whole.values()) - sum(whole[layer] for layer in halved) // 2 + padding


def packed(model: nn.Module, fuse: Callable[[Join], Forwards] = lambda join: {}) -> Forwards:
    """For sampling: a copy of the weights as they are now, laid out in the order in which they are read.

    `fuse` gives modules whose layers with one input are packed as one, with their adapters.
    """
    plain, joined = dict.fromkeys(_layers(model)), set[Any]()

    @cache
    def join(*siblings: Any) -> Product | None:
        if all(layer in plain for layer in siblings):
            product = _joined(siblings)
        elif stacks.suits(siblings):
            product = _rounded(stacks.copied(siblings, _pack), siblings[0].weight)
        else:
            return None
        joined.update(part for layer in siblings for part in layer.modules())
        return product

    return {**fuse(join), **{layer: _joined([layer]) for layer in plain if layer not in joined}}


def _joined(layers: Sequence[nn.Linear]) -> Product:
    weights = [layer.weight.detach() for layer in layers]
    biases = [layer.bias.detach() for layer in layers if layer.bias is not None]
    product = _pack(torch.cat(weights) if weights[1:] else weights[0], torch.cat(biases) if biases else None)
    return _rounded(product, weights[0])


def _rounded(product: Product, weight: Tensor) -> Product:
    return (lambda x: product(x.float()).to(x.dtype)) if emulates(weight) else product


def _pack(weight: Tensor, bias: Tensor | None) -> Product:
    bias = None if bias is None else bias.to(arithmetic(weight), copy=True)  # a view would keep a whole stack
    if products.suits(weight):
        return products.Packed(weight, bias)
    return partial(_packed, torch.ops.mkldnn._reorder_linear_weight(weight.to(arithmetic(weight)), 32), bias)


def _layers(model: nn.Module) -> list[nn.Linear]:
    return [module for module in model.modules() if type(module) is nn.Linear and module.weight.is_cpu]


def _packed(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return y


def _single(layer: nn.Linear, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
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


def _widened(product: Callable[..., Tensor], layer: nn.Linear, x: Tensor) -> Tensor:
    flat = x.reshape(-1, x.shape[-1])
    y: Tensor = _Widened.apply(product, flat, layer.weight, layer.bias)  # type: ignore[no-untyped-call]
    return y.view(*x.shape[:-1], -1)


def _in_pieces(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    wide, out = x.float(), x.new_empty(len(x), len(weight))
    for rows, piece in _pieces(weight):
        out[:, rows] = wide @ piece.T if bias is None else wide @ piece.T + bias[rows]
    return out


def _pieces(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Rows in float32. Each piece takes the place of the last."""
    count = max(1, PIECE // weight.shape[1])
    room = torch.empty_like(weight[:count], dtype=torch.float32)
    for start in range(0, len(weight), count):
        rows = slice(start, start + count)
        yield rows, room[: len(weight) - start].copy_(weight[rows])


class _Widened(torch.autograd.Function):
    """A linear layer in float32, with no whole copy of its weight. All that is kept stays in bfloat16."""

    @staticmethod
    def forward(ctx: Any, product: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x = weight.new_zeros(len(gradient), weight.shape[1], dtype=torch.float32)
        x, for_weight = (None, None) if x is None else (x.float(), torch.empty_like(weight))
        for rows, piece in _pieces(weight):
            for_x.addmm_(part := gradient[:, rows].float(), piece)
            if x is not None and for_weight is not None:
                for_weight[rows] = part.T @ x
        return None, for_x.to(weight.dtype), for_weight, gradient.sum(0) if ctx.needs_input_grad[3] else None

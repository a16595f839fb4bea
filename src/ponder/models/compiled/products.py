"""Linear layers, by the kernels of products.c."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ponder.models.compiled import library
from ponder.models.compiled.library import Call, bind, call
from ponder.models.device import arithmetic, emulates, has_bfloat16

PANEL = 64
PACKED, DEPTH_LAST, DEPTH_FIRST = range(3)


def suits(weight: Tensor) -> bool:
    """Where there is AMX, oneDNN has far more arithmetic to use."""
    like = weight.new_empty(0, dtype=arithmetic(weight))
    best = torch.cpu._is_avx2_supported() and not (like.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported())
    return best and not any(side % PANEL for side in weight.shape) and library.suits(like, "products")


def beats_blas(weight: Tensor) -> bool:
    """For many rows too. In float32 that is so on AMD's AVX-512, which MKL leaves unused."""
    amd = has_bfloat16(weight.device) and not torch.cpu._is_amx_tile_supported()
    return (amd or weight.dtype == torch.bfloat16) and suits(weight)


def halves(weight: Tensor) -> bool:
    """Whether it is packed in half the room of its `arithmetic`. Training changes all rows or none, so a few tell."""
    return emulates(weight) or _exact_rows(weight[:PANEL]) > 0


class Packed:
    """A layer with a copy of its weights as they are now, and no gradient. It takes and gives their `arithmetic` type.

    Float32 weights that were read from bfloat16 are packed as that, which loses nothing and halves what a step reads.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.columns, depth = weight.shape
        if emulates(weight):
            panels, halved = _pack(_cells(weight), DEPTH_LAST), self.columns
        else:
            panels = _pack(weight, DEPTH_LAST, halved := _exact_rows(weight))
        self.weight, self.bias = _Weight(panels, PACKED, self.columns, depth, halved), bias

    def __call__(self, x: Tensor) -> Tensor:
        return _product(x, self.weight, self.bias)

    def bind(self, out: Tensor, x: Tensor) -> Call:
        return _bind(out, x, self.weight, self.bias)


def linear(layer: nn.Linear, x: Tensor) -> Tensor:
    y: Tensor = _Linear.apply(x, layer.weight, layer.bias)  # type: ignore[no-untyped-call]
    return y


class _Weight(NamedTuple):
    numbers: Tensor
    layout: int
    columns: int
    depth: int
    halved: int = 0


def _cells(weight: Tensor) -> Tensor:
    """Pairs of bfloat16 numbers, under the name of float32."""
    return (weight.clone() if weight.storage_offset() % 2 else weight).contiguous().view(torch.float32)


def _exact_rows(weight: Tensor) -> int:
    count = torch.zeros((), dtype=torch.int64)
    if weight.dtype == torch.float32:
        call("products.count_exact", weight.dtype, count, weight.contiguous(), *weight.shape)
    return int(count) // PANEL * PANEL


def _pack(matrix: Tensor, layout: int, halved: int = 0) -> Tensor:
    columns, depth = matrix.shape if layout == DEPTH_LAST else reversed(matrix.shape)
    panels = matrix.new_empty((columns - halved // 2) * (depth + depth % 2))
    call("products.pack", matrix.dtype, panels, matrix.contiguous(), layout, columns, depth, halved)
    return panels


def _unpacked(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    columns, depth = weight.shape
    if not emulates(weight):
        return _product(x, _Weight(weight.contiguous(), DEPTH_LAST, columns, depth), bias)
    pairs = _Weight(_cells(weight), DEPTH_LAST, columns, depth, halved=columns)
    return _product(x.float(), pairs, None if bias is None else bias.float()).to(x.dtype)


def _product(x: Tensor, weight: _Weight, bias: Tensor | None) -> Tensor:
    assert x.shape[-1] == weight.depth
    out = x.new_empty(*x.shape[:-1], weight.columns)
    _bind(out, x.contiguous(), weight, bias)()
    return out


def _bind(out: Tensor, x: Tensor, weight: _Weight, bias: Tensor | None) -> Call:
    rows = x.numel() // weight.depth
    assert (x.dtype, out.numel()) == (weight.numbers.dtype, rows * weight.columns)
    assert bias is None or (bias.dtype, bias.shape) == (x.dtype, (weight.columns,))
    return bind("products.product", x.dtype, out, x, 0 if bias is None else bias, rows, *weight)


# An operator, so that `--recompute cheap` can keep its results.
torch.library.define("ponder::linear", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl("ponder::linear", "cpu", _unpacked)
OPERATOR = torch.ops.ponder.linear.default


def _master(weight: Tensor) -> Tensor | None:
    """A float32 weight is its own, once autograd has given it a gradient."""
    own = weight.dtype == torch.float32 and weight.is_leaf and weight.grad is not None and weight.grad.is_contiguous()
    return weight if own else getattr(weight, "master", None)


class _Linear(torch.autograd.Function):
    """If the weight has a float32 master, the product itself adds the gradient to that one's, never rounded."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.weight = weight  # as it is: the saved one may be a copy
        y: Tensor = OPERATOR(x, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, above: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        outputs, inputs = weight.shape
        flat = above.reshape(-1, outputs)
        turned = _Weight(weight.contiguous(), DEPTH_FIRST, inputs, outputs)
        for_x = _product(above, turned, None) if ctx.needs_input_grad[0] else None
        total = None
        if x is not None:
            master = _master(ctx.weight)
            if (total := getattr(master, "grad", None)) is None:
                total = torch.zeros(outputs, inputs, dtype=torch.float32)
            factors = _pack(flat, DEPTH_FIRST), _pack(x.reshape(-1, inputs), DEPTH_FIRST)
            call("products.add_outer", x.dtype, total, *factors, outputs, inputs, len(flat))
            if master is not None:
                master.grad, total = total, None
        return for_x, total, flat.sum(0) if ctx.needs_input_grad[2] else None

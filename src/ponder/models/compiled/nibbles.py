"""bitsandbytes' 4-bit layers on a CPU, by the kernels of products.c. Its own widen a whole matrix for every product."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ponder.models.compiled import products
from ponder.models.compiled.library import call
from ponder.models.compiled.products import DEPTH_FIRST, DEPTH_LAST
from ponder.models.device import arithmetic
from ponder.models.shortcuts import Forwards

BLOCK = 64


def forwards(model: Any) -> Forwards:
    kind = getattr(sys.modules.get("bitsandbytes.nn"), "Linear4bit", None)  # which may not be installed
    layers = [module for module in model.modules() if type(module) is kind]
    return {layer: partial(_linear, layer) for layer in layers if _suits(layer, model.dtype)}


def quantising() -> AbstractContextManager[object]:
    """Meanwhile bitsandbytes gets the same codes and scales from a kernel, in place of ten passes over the weights."""
    operator = torch.ops.bitsandbytes.quantize_4bit.default  # which must stay: the dispatcher remembers its address
    return mock.patch.object(operator, "_op", partial(_quantise, operator._op))


def _quantise(plain: Callable[..., Any], weight: Tensor, *format_: Any) -> Any:
    from bitsandbytes.functional import get_4bit_type

    if format_ != (BLOCK, "nf4", torch.uint8) or not products.suits(weight):
        return plain(weight, *format_)
    levels, weight = get_4bit_type("nf4", device="cpu"), weight.to(arithmetic(weight)).contiguous()
    codes = weight.new_empty(weight.numel() // 2, 1, dtype=torch.uint8)
    scales = levels.new_empty(weight.numel() // BLOCK)
    call("products.quantise", weight.dtype, codes, scales, weight, (levels[1:] + levels[:-1]) / 2, len(scales))
    return codes, scales


def _suits(layer: Any, dtype: torch.dtype) -> bool:
    state = getattr(layer.weight, "quant_state", None)
    if not (layer.weight.is_cpu and state and state.nested):
        return False
    like = torch.empty((), dtype=dtype).expand(layer.out_features, layer.in_features)
    blocks, (codes, *tables) = like.numel() // BLOCK, _tables(layer)  # a file may hold any sizes, and C trusts them
    expected = [(torch.uint8, blocks), *((torch.float32, count) for count in (16, 256, -(-blocks // 256), 1))]
    whole = codes.nbytes * 2 == like.numel() and [(table.dtype, table.numel()) for table in tables] == expected
    return whole and (state.blocksize, state.state2.blocksize) == (BLOCK, 256) and products.suits(like)


def _tables(layer: Any) -> list[Tensor]:
    """In the order of nibbles.h."""
    state = layer.weight.quant_state
    return [layer.weight.data, state.absmax, state.code, state.state2.code, state.state2.absmax, state.offset]


def _linear(layer: Any, x: Tensor) -> Tensor:
    y: Tensor = _Linear.apply(x, layer.bias, layer)  # type: ignore[no-untyped-call]
    return y


def _product(x: Tensor, tables: list[Tensor], bias: Tensor | None, layout: int, columns: int) -> Tensor:
    dtype, depth = arithmetic(x), x.shape[-1]
    assert tables[0].nbytes * 2 == columns * depth
    out, added = x.new_empty(*x.shape[:-1], columns, dtype=dtype), 0 if bias is None else bias.to(dtype)
    sizes = x.numel() // depth, layout, columns, depth
    call("products.nibble_product", dtype, out, x.to(dtype).contiguous(), added, *sizes, *tables)
    return out.to(x.dtype)


# An operator, so that `--recompute cheap` can keep its results.
torch.library.define("ponder::nibbles", "(Tensor x, Tensor[] tables, Tensor? bias, int layout, int columns) -> Tensor")
torch.library.impl("ponder::nibbles", "cpu", _product)
OPERATOR = torch.ops.ponder.nibbles.default


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: Any) -> Tensor:
        ctx.layer = layer
        y: Tensor = OPERATOR(x, _tables(layer), bias, DEPTH_LAST, layer.out_features)
        return y

    @staticmethod
    def backward(ctx: Any, above: Tensor) -> tuple[Tensor | None, ...]:
        layer, (wants_x, wants_bias, _) = ctx.layer, ctx.needs_input_grad
        for_x = _product(above, _tables(layer), None, DEPTH_FIRST, layer.in_features) if wants_x else None
        return for_x, above.flatten(0, -2).sum(0) if wants_bias else None, None

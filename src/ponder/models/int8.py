"""bitsandbytes' 8-bit layers, on inputs that are not rounded.

Its own round them by what else is in the batch, so a reply would depend on its neighbours, and the trainer would
give it other log-probabilities than the sampler did.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ponder.models.device import arithmetic
from ponder.models.shortcuts import Forwards

LARGEST_CODE = 127


def forwards(model: nn.Module) -> Forwards:
    kind = sys.modules["bitsandbytes.nn"].Linear8bitLt
    return {layer: partial(_linear, layer) for layer in model.modules() if type(layer) is kind}


def _linear(layer: Any, x: Tensor) -> Tensor:
    y: Tensor = _Linear.apply(x, layer.weight.data, layer.weight.SCB / LARGEST_CODE)  # type: ignore[no-untyped-call]
    return y if layer.bias is None else y + layer.bias


class _Linear(torch.autograd.Function):
    """Only the codes are kept, and they are widened again for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        ctx.codes, ctx.scales, wide = codes, scales, arithmetic(x)
        return (x.to(wide) @ codes.to(wide).T * scales).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, above: Tensor) -> tuple[Tensor | None, ...]:
        wide = arithmetic(above)
        return ((above * ctx.scales).to(wide) @ ctx.codes.to(wide)).to(above.dtype), None, None

"""The kernels of rows.c and triton_rows.py, with their gradients. Each keeps only its inputs for the backward pass."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from ponder.core.events import log
from ponder.models import probe
from ponder.models.compiled import library
from ponder.models.compiled.library import call

PARTS = 16  # sums of a norm's weight's gradient, which is also how many threads can make it
TOLERANCES = {torch.bfloat16: 1e-2, torch.float32: 1e-4}


def suits(like: Tensor) -> bool:
    """Whether `rotate`, `gated` and `chosen_log_probs` can take this tensor. The other two are for a CPU alone."""
    return _triton_is_right(like.device, like.dtype) if _for_triton(like) else library.suits(like)


def norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _Norm.run(x.contiguous(), weight, float(epsilon))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """[batch, tokens, heads, width], by angles as [batch, tokens, 1, width] whose first sines are negated."""
    return _Rotate.run(x, cos.contiguous(), sin.contiguous())


def gated(gate: Tensor, up: Tensor) -> Tensor:
    return _Gated.run(gate, up)


def chosen_log_probs(logits: Tensor, tokens: Tensor, scale: float) -> Tensor:
    """log softmax(scale * logits) at one token in each row, in float32."""
    values: Tensor = _Chosen.apply(logits.contiguous(), tokens.contiguous(), float(scale))  # type: ignore[no-untyped-call]
    return values


def accumulate(total: Tensor, part: Tensor) -> None:
    assert (total.dtype, total.shape, total.is_contiguous()) == (torch.float32, part.shape, True)
    call("rows.accumulate", part.dtype, total, part.contiguous(), part.numel())


class _Kernel(Function):
    @classmethod
    def run(cls, *inputs: Any) -> Tensor:
        # In decoding, autograd's bookkeeping would take longer than the kernel.
        function: Callable[..., Tensor] = cls.apply if torch.is_grad_enabled() else cls.forward
        return function(*inputs)


class _Norm(_Kernel):
    @staticmethod
    def forward(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        assert (weight.dtype, weight.shape) == (x.dtype, x.shape[-1:])
        out, width = torch.empty_like(x), x.shape[-1]
        call("rows.norm", x.dtype, out, x, weight, x.numel() // width, width, epsilon)
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, ctx.epsilon = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, above: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight = torch.empty_like(x), torch.zeros(PARTS, len(weight), dtype=torch.float32)
        sizes = PARTS, x.numel() // len(weight), len(weight)
        call("rows.norm_back", x.dtype, for_x, for_weight, above.contiguous(), x, weight, *sizes, ctx.epsilon)
        return for_x, for_weight.sum(0), None


class _Rotate(_Kernel):
    @staticmethod
    def forward(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        batch, tokens, heads, width = x.shape
        assert (cos.dtype, cos.shape) == (x.dtype, (batch, tokens, 1, width))
        out = x.new_empty(x.shape)
        _launch("rotate", x, out, *spaced(x, heads * width), cos, sin, batch * tokens, heads, width)
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, above: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _Rotate.forward(above, cos, -sin), None, None


class _Gated(_Kernel):
    @staticmethod
    def forward(gate: Tensor, up: Tensor) -> Tensor:
        assert (gate.dtype, gate.shape) == (up.dtype, up.shape)
        out, width = gate.new_empty(gate.shape), gate.shape[-1]
        _launch("gated", gate, out, *spaced(gate, width), *spaced(up, width), gate.numel() // width, width)
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, above: Tensor) -> tuple[Tensor, ...]:
        results = above.new_empty(above.shape), above.new_empty(above.shape)
        inputs = (each.contiguous() for each in (above, *ctx.saved_tensors))
        _launch("gated_back", above, *results, *inputs, above.numel())
        return results


class _Chosen(Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, scale: float) -> Tensor:
        chosen = logits.gather(1, tokens[:, None])[:, 0]  # which also refuses a token that C would write out of bounds
        tops, sums = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
        _launch("normalisers", logits, tops, sums, logits, *logits.shape, scale)
        ctx.save_for_backward(logits, tokens.long(), tops, sums)
        ctx.scale = scale
        values: Tensor = (chosen - tops) * scale - sums.log()
        return values

    @staticmethod
    def backward(ctx: Any, above: Tensor) -> tuple[Tensor | None, ...]:
        logits, *rest = ctx.saved_tensors
        out = torch.empty_like(logits)
        _launch("chosen_back", logits, out, above.contiguous(), logits, *rest, *logits.shape, ctx.scale)
        return out, None, None


def spaced(x: Tensor, width: int) -> tuple[Tensor, int]:
    """Rows of this width, and their stride. A slice of a joined product needs no copy."""
    rows = x.reshape(-1, width)
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    return rows, rows.stride(0)


def _for_triton(like: Tensor) -> bool:
    return like.is_cuda and like.dtype in library.DTYPES


def _launch(name: str, like: Tensor, *arguments: Tensor | int | float) -> None:
    if _for_triton(like):
        from ponder.models.compiled import triton_rows  # only PyTorch's CUDA builds for Linux bring Triton

        getattr(triton_rows, name)(*arguments)
    else:
        call(f"rows.{name}", like.dtype, *arguments)


@cache
@torch.inference_mode(False)
@torch.enable_grad()
def _triton_is_right(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether its kernels build, and give the values and gradients of the formulas."""
    generator, tokens = torch.Generator().manual_seed(0), torch.tensor([0, 2000, 4799], device=device)
    x, y = (torch.randn(1, 3, 75, 64, generator=generator).to(device, dtype).requires_grad_() for _ in range(2))
    cos, sin, logits = y.detach()[:, :, :1].cos(), y.detach()[:, :, :1].sin(), x.view(3, -1)
    sin = torch.cat([-sin[..., :32], sin[..., :32]], -1)

    def errors() -> Iterator[float]:
        for got, want, inputs in [
            (rotate(x, cos, sin), x.float() * cos + x.float().roll(32, -1) * sin, [x]),
            (gated(x, y), functional.silu(x.float()) * y, [x, y]),
            (chosen_log_probs(logits, tokens, 2), (2 * logits.float()).log_softmax(-1)[range(3), tokens], [x]),
        ]:
            above = want.detach().to(got.dtype)
            ours, plain = ([out.detach(), *torch.autograd.grad(out, inputs, above)] for out in (got, want))
            yield from (float((a.float() - b).norm() / b.float().norm()) for a, b in zip(ours, plain, strict=True))

    if reason := probe.fault("Triton", "results differ from the formulas'", errors, TOLERANCES[dtype]):
        log.warning("Rotations, gates and log-probabilities run unfused, which is slower: %s.", reason)
    return not reason

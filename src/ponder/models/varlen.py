"""A tree's attention on a GPU, as one call of PyTorch's variable-length FlashAttention.

Each run is a sequence of queries whose keys are its whole path. The kernel's causal mask lines up the two's ends.
"""

from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from ponder.core.events import log
from ponder.models import probe
from ponder.models.attention import Layer, Plan
from ponder.models.blocks import Blocks
from ponder.models.device import has_bfloat16
from ponder.models.tree import Run, merge

MOST_COPIES = 4  # of a node's key, on average. Many short runs on a long prefix are left to `Blocks`.
TOLERANCE = 0.03


def has_kernel(like: Tensor) -> bool:
    return like.is_cuda and like.dtype.itemsize == 2 and has_bfloat16(like.device)


def suits(runs: list[Run], query: Tensor, key: Tensor) -> bool:
    if not has_kernel(query) or sum(len(path) for path, _ in runs) > MOST_COPIES * key.shape[2]:
        return False
    return _is_right(query.device, query.dtype, query.shape[1], key.shape[1], query.shape[3])


class Varlen:
    def __init__(self, runs: list[Run], device: torch.device) -> None:
        sizes = [count for _, count in runs], [len(path) for path, _ in runs]
        starts = [torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=device) for each in sizes]
        self.bounds = (*starts, *map(max, sizes))
        self.keys = torch.tensor([node for path, _ in runs for node in path], device=device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
        out: Tensor = torch.ops.aten._flash_attention_forward.default(
            query.contiguous(),
            key.index_select(0, self.keys),
            value.index_select(0, self.keys),
            *self.bounds,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            scale=layer.scale,
            window_size_left=layer.window - 1 if layer.window else -1,
            window_size_right=0,
        )[0]
        return out.transpose(0, 1)[None]


@cache
def _is_right(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int) -> bool:
    """Whether the kernel gives the plain way's values and gradients, for heads of this shape."""
    tree = merge([[0] * 150 + [1] * 140, [0] * 150 + [2], [3] * 20])
    generator = torch.Generator().manual_seed(0)
    *inputs, above = (
        torch.randn(1, count, len(tree.tokens), width, generator=generator).to(device, dtype)
        for count in (heads, key_heads, key_heads, heads)
    )

    @torch.enable_grad()
    def results(plan: Plan) -> list[Tensor]:
        leaves, found = [each.clone().requires_grad_() for each in inputs], []
        for window in (None, 5):
            out = plan.attend(Layer(0, 0.5 * width**-0.5, window, None), *leaves)
            found += [out.detach(), *torch.autograd.grad(out, leaves, above)]
        return [each.float() for each in found]

    def errors() -> list[float]:
        got, want = (results(way(tree.runs, device)) for way in (Varlen, Blocks))
        return [float((a - b).norm() / b.norm()) for a, b in zip(got, want, strict=True)]

    if reason := probe.fault("variable-length", "results differ from plain attention's", errors, TOLERANCE):
        log.warning("Attention runs a block at a time, which is slower: %s.", reason)
    return not reason

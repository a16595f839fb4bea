"""CPU kernels for PyTorch's variable-length FlashAttention, so that its real schema and autograd rule can run."""

from contextlib import contextmanager
from itertools import pairwise

import torch


def attention(query, key, value, query_starts, key_starts, causal, scale, left, right):
    """As FlashAttention 2 defines it: query i of m, among n keys, sits at place i + n - m."""
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    outputs = []
    for (a, b), (c, d) in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        ahead = torch.arange(d - c) - (torch.arange(b - a)[:, None] + (d - c) - (b - a))
        hidden = ((ahead > 0) & causal) | ((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0))
        scores = torch.einsum("qhw,khw->hqk", query[a:b].double(), key[c:d].double())
        scores = (scores * (scale or query.shape[-1] ** -0.5)).masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khw->qhw", scores.softmax(-1), value[c:d].double()))
    return torch.cat(outputs).to(query.dtype)


@contextmanager
def kernels(gradient_factor=1):
    """Yields the calls of the forward kernel."""
    calls = []

    def options(scale=None, window_size_left=-1, window_size_right=-1):
        return scale, window_size_left, window_size_right

    def forward(query, key, value, query_starts, key_starts, most_queries, most_keys, dropout, causal, _, **given):
        assert query_starts.dtype == key_starts.dtype == torch.int32
        assert (most_queries, most_keys, dropout) == (query_starts.diff().max(), key_starts.diff().max(), 0)
        assert (len(query), len(key)) == (query_starts[-1], key_starts[-1])
        calls.append(len(query))
        out = attention(query, key, value, query_starts, key_starts, causal, *options(**given))
        return out, *(torch.empty(0) for _ in range(4))

    def backward(above, query, key, value, out, lse, query_starts, key_starts, *rest, **given):
        inputs = [each.detach().requires_grad_() for each in (query, key, value)]
        with (
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
            torch.enable_grad(),
        ):
            out = attention(*inputs, query_starts, key_starts, rest[3], *options(**given))
            return torch.autograd.grad(out, inputs, gradient_factor * above)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls

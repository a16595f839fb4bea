"""Decoding on a CPU with a compiled kernel, which reads the pool in place and at the model's own precision."""

from collections.abc import Sequence
from itertools import accumulate, count

import torch
from torch import Tensor

from ponder.engine.pooled import PooledDecoder
from ponder.models.attention import Layer
from ponder.models.compiled.library import NO_WINDOW, Call, bind
from ponder.models.policy import Policy


class CompiledDecoder(PooledDecoder):
    extra_tokens = 256

    def __init__(self, policy: Policy, slots: int, length: int) -> None:
        super().__init__(policy, slots, length)
        self.origins: list[tuple[int, int]] = []  # for each row, which prompt it came from and how much of that it has
        self.seated = count()
        self._plan: _Step | None = None

    def advance(self, parents: list[int], runs: Sequence[Sequence[int]], undo: Sequence[int] = ()) -> Tensor:
        self.origins = [self.origins[parent] for parent in parents]
        return super().advance(parents, runs, undo)

    def _seat(self, prompt: list[int]) -> None:
        self.origins[len(self.lengths) :] = [(next(self.seated), len(prompt))]
        super()._seat(prompt)

    def _new_pool(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return like.new_empty(shape)  # the kernel reads no place that has not been written

    def _step(self, tokens: list[int], positions: list[int]) -> Tensor:
        if min(positions) < 0 or max(self.lengths) > self.length:
            raise IndexError("a row lies outside the pool")
        self.origins = [(origin, min(kept, at)) for (origin, kept), at in zip(self.origins, positions, strict=True)]
        # Every slot has a copy of its prompt. Replies all read the same copy, which so stays in the processor's cache.
        lenders = {origin: (row, kept) for row, (origin, kept) in enumerate(self.origins)}
        loans = [(lenders[origin][0], min(kept, lenders[origin][1])) for origin, kept in self.origins]
        # The kernel can read any slot, so each token of a run goes in as a row of its own.
        spans = list(map(range, positions, self.lengths))
        rows = self.policy.tensor([(row, place, *loans[row]) for row, span in enumerate(spans) for place in span])
        if self._plan is None or len(self._plan.rows) != len(rows):
            self._plan = _Step(self.pool, rows)
        self._plan.rows.copy_(rows)  # in place, so that calls which are bound to it hold
        states = self._forward(tokens, rows[:, 1], self._plan)
        return states if len(tokens) == len(spans) else states[[end - 1 for end in accumulate(map(len, spans))]]


class _Step:
    """Each row is a slot, a position, and the slot from which it reads its first so many tokens."""

    def __init__(self, pool: Tensor, rows: Tensor) -> None:
        self.pool, self.rows = pool, rows

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        inputs = [each.to(self.pool.dtype).contiguous() for each in (query, key, value)]
        self.bind(layer, out := torch.empty_like(inputs[0]), *inputs)()
        return out.to(query.dtype)

    def bind(self, layer: Layer, out: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Call:
        count, (heads, length, width) = len(self.rows), self.pool.shape[3:]
        group = query.shape[1] // heads
        assert query.shape == (count, heads * group, 1, width) and key.shape == value.shape == (count, heads, 1, width)
        tensors = out, query, key, value, *self.pool[layer.index]
        assert out.shape == query.shape and all(x.dtype == self.pool.dtype and x.is_contiguous() for x in tensors)
        sizes = count, heads, length, min(layer.window or NO_WINDOW, NO_WINDOW)
        scales = layer.scale, float(layer.softcap or 0)
        return bind("step.step", out.dtype, *tensors, self.rows, *sizes, *scales, width=width, group=group)

"""Decoding attention on x86, as weighted sums of a table's rows.

With a few queries for each key, matrix kernels spend their time on setting up. `embedding_bag` reads the pool
in place, at nearly the speed of memory: an output is the values' rows weighted by probabilities, and a page of
scores is the transposed keys' rows weighted by a query.
"""

from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from ponder.engine.pooled import PooledDecoder, StepPlan
from ponder.models.attention import Layer
from ponder.models.policy import Policy

PAGE = 64  # tokens whose keys are stored together, transposed


def is_available(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def whole_pages(tokens: int) -> int:
    return -(-tokens // PAGE) * PAGE


class LookupDecoder(PooledDecoder):
    extra_tokens = 256

    def __init__(self, policy: Policy, slots: int, length: int) -> None:
        super().__init__(policy, slots, whole_pages(length))

    def _span(self, tokens: int) -> int:
        return whole_pages(tokens)

    def _seat(self, prompt: list[int], keys_values: Tensor, state: Tensor) -> Tensor:
        padded = functional.pad(keys_values, (0, 0, 0, whole_pages(len(prompt)) - len(prompt)))
        padded[:, 0] = padded[:, 0].unflatten(2, (-1, PAGE)).mT.clone().reshape(padded[:, 0].shape)
        return super()._seat(prompt, padded, state)

    def _step(self, tokens: list[int], positions: list[int]) -> Tensor:
        # A lookup can read any slot, so each token of a run goes in as a row of its own.
        spans = list(map(range, positions, self.lengths))
        rows, places = self.policy.tensor([(row, place) for row, span in enumerate(spans) for place in span]).T
        states = self._forward(tokens, _LookupPlan(self.pool, rows, places, whole_pages(max(self.lengths))))
        return states if len(tokens) == len(spans) else states[[end - 1 for end in accumulate(map(len, spans))]]


class _LookupPlan(StepPlan):
    def __init__(self, pool: Tensor, rows: Tensor, positions: Tensor, span: int) -> None:
        super().__init__(pool, positions, span)
        self.rows = rows
        _, _, slots, heads, length, width = pool.shape
        self.paged = pool.view(-1, 2, slots, heads, length // PAGE, width, PAGE)
        self.page, self.place = positions // PAGE, positions % PAGE
        self.bags: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values, width = self.paged[layer.index, 0], self.pool[layer.index, 1], query.shape[-1]
        keys[self.rows, :, self.page, :, self.place] = key[:, :, 0].to(keys.dtype)
        values[self.rows, :, self.positions] = value[:, :, 0].to(keys.dtype)
        if query.shape[1] not in self.bags:
            self.bags[query.shape[1]] = self._bags(query.shape[1])
        of_keys, of_values = self.bags[query.shape[1]]
        scaled = query.to(keys.dtype) * (layer.scale or width**-0.5)
        scores = _sums(keys.view(-1, PAGE), of_keys, scaled.expand(-1, -1, self.span // PAGE, -1))
        scores = scores.view(len(query), -1, 1, self.span)
        if layer.softcap:
            scores = torch.tanh(scores / layer.softcap) * layer.softcap
        weights = scores.add_(self.bias(layer.window)).softmax(-1)
        return _sums(values.view(-1, width), of_values, weights).view(query.shape).to(query.dtype)

    def _bags(self, queries: int) -> tuple[Tensor, Tensor]:
        """For each query head of each row, the rows of both tables to read."""
        heads, length, width = self.pool.shape[3:]
        firsts = (self.rows[:, None] * heads + torch.arange(queries) // (queries // heads))[:, :, None] * length
        # Past a row's end, its last place is read again: that is already in the cache, and it is masked anyway.
        places = firsts + torch.arange(self.span).minimum(self.positions[:, None, None])
        return (places[:, :, ::PAGE, None] // PAGE * width + torch.arange(width)).flatten(0, 2), places.flatten(0, 1)


def _sums(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return functional.embedding_bag(rows, table, mode="sum", per_sample_weights=weights.reshape(rows.shape))

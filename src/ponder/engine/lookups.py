"""Decoding attention on x86, as weighted sums of a table's rows.

With a few queries for each key, matrix kernels spend their time on setting up. `embedding_bag` reads the pool
in place, at nearly the speed of memory: an output is the values' rows weighted by probabilities, and a page of
scores is the transposed keys' rows weighted by a query.
"""

from collections.abc import Sequence
from itertools import accumulate, count

import torch
from torch import Tensor
from torch.nn import functional

from ponder.engine.pooled import PooledDecoder, StepPlan
from ponder.models.attention import Layer
from ponder.models.policy import Policy

PAGE = 64  # tokens whose keys are stored together, transposed

_Bags = tuple[Tensor, Tensor]  # rows of a table, and where among them each sum starts


def is_available(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def whole_pages(tokens: int) -> int:
    return -(-tokens // PAGE) * PAGE


class LookupDecoder(PooledDecoder):
    extra_tokens = 256

    def __init__(self, policy: Policy, slots: int, length: int) -> None:
        super().__init__(policy, slots, whole_pages(length))
        self.origins: list[tuple[int, int]] = []  # for each row, which prompt it came from and how much of that it has
        self.seated = count()

    def advance(self, parents: list[int], runs: Sequence[Sequence[int]], undo: Sequence[int] = ()) -> Tensor:
        self.origins = [self.origins[parent] for parent in parents]
        return super().advance(parents, runs, undo)

    def _span(self, tokens: int) -> int:
        return whole_pages(tokens)

    def _seat(self, prompt: list[int], keys_values: Tensor, state: Tensor) -> Tensor:
        padded = functional.pad(keys_values, (0, 0, 0, whole_pages(len(prompt)) - len(prompt)))
        padded[:, 0] = padded[:, 0].unflatten(2, (-1, PAGE)).mT.clone().reshape(padded[:, 0].shape)
        self.origins[len(self.lengths) :] = [(next(self.seated), len(prompt))]
        return super()._seat(prompt, padded, state)

    def _step(self, tokens: list[int], positions: list[int]) -> Tensor:
        self.origins = [(origin, min(kept, at)) for (origin, kept), at in zip(self.origins, positions, strict=True)]
        # Every slot has a copy of its prompt. Replies all read the same copy, which so stays in the processor's cache.
        lenders = {origin: (row, kept) for row, (origin, kept) in enumerate(self.origins)}
        loans = [(lenders[origin][0], min(kept, lenders[origin][1])) for origin, kept in self.origins]
        # A lookup can read any slot, so each token of a run goes in as a row of its own.
        spans = list(map(range, positions, self.lengths))
        rows = self.policy.tensor([(row, place, *loans[row]) for row, span in enumerate(spans) for place in span])
        states = self._forward(tokens, _LookupPlan(self.pool, rows, whole_pages(max(self.lengths))))
        return states if len(tokens) == len(spans) else states[[end - 1 for end in accumulate(map(len, spans))]]


class _LookupPlan(StepPlan):
    """Each row is a slot, a position, and the slot from which it reads its first so many tokens."""

    def __init__(self, pool: Tensor, rows: Tensor, span: int) -> None:
        super().__init__(pool, rows[:, 1], span)
        self.heads, self.length, self.width = pool.shape[3:]
        self.slots, self.last, self.lenders, self.lent = rows.T[:, :, None, None]
        self.columns = torch.arange(self.width)
        self.bags: dict[int, tuple[_Bags, _Bags]] = {}
        new = self._places(self.slots, torch.arange(self.heads), self.last)
        self.new_values, self.new_keys = new.flatten(), self._pages(new) * PAGE + new[..., None] % PAGE

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.pool[layer.index, 0].view(-1, PAGE), self.pool[layer.index, 1].view(-1, self.width)
        keys.put_(self.new_keys, key.to(keys.dtype))
        values.index_copy_(0, self.new_values, value.to(keys.dtype).reshape(-1, self.width))
        rows, heads, _, width = query.shape
        if heads not in self.bags:
            self.bags[heads] = self._bags(heads)
        of_keys, of_values = self.bags[heads]
        repeated = keys.new_empty(rows, heads, self.span // PAGE, width).copy_(query)
        scores, scale = _sums(keys, of_keys, repeated).view(rows, heads, 1, -1), layer.scale or width**-0.5
        if layer.softcap:
            scores, scale = torch.tanh(scores * (scale / layer.softcap)), layer.softcap
        weights = torch.add(self.bias(layer.window), scores, alpha=scale).softmax(-1)
        return _sums(values, of_values, weights).view(query.shape).to(query.dtype)

    def _bags(self, queries: int) -> tuple[_Bags, _Bags]:
        """For each query head of each row, the rows of both tables to read."""
        heads = torch.arange(queries) // (queries // self.heads)
        # Past a row's end, its last place is read again: that is already in the cache, and it is masked anyway.
        tokens = torch.arange(self.span).minimum(self.last)
        firsts = tokens[:, :, ::PAGE] // PAGE * PAGE
        pages = self._pages(self._places(self.lenders.where(firsts + PAGE <= self.lent, self.slots), heads, firsts))
        return _bag(pages), _bag(self._places(self.lenders.where(tokens < self.lent, self.slots), heads, tokens))

    def _places(self, slots: Tensor, heads: Tensor, tokens: Tensor) -> Tensor:
        """Rows of the values' table, as [rows, heads, tokens]."""
        return (slots * self.heads * self.length + tokens) + heads[:, None] * self.length

    def _pages(self, places: Tensor) -> Tensor:
        """The rows of the keys' table that hold each of these places."""
        return places[..., None] // PAGE * self.width + self.columns


def _bag(rows: Tensor) -> _Bags:
    return rows.flatten(), torch.arange(0, rows.numel(), rows.shape[-1])


def _sums(table: Tensor, bags: _Bags, weights: Tensor) -> Tensor:
    return torch.embedding_bag(table, *bags, per_sample_weights=weights.view(-1))[0]

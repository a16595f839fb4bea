"""The decoders for models that the pool cannot run: transformers' own cache, or no cache at all."""

import inspect
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ponder.engine.decoder import Decoder
from ponder.models import positions
from ponder.models.policy import Policy

MOST_ROWS = 64  # a batch's prompts are all computed in one pass


class StockDecoder(Decoder):
    """Left-padded rows on the stock cache. Rows fork and leave, but new ones wait until all have left."""

    can_undo, extra_tokens = False, 0  # a recurrent state cannot forget

    def __init__(self, policy: Policy, slots: int, length: int) -> None:
        self.policy, self.slots = policy, min(slots, MOST_ROWS)
        accepted = inspect.signature(policy.backbone.forward).parameters
        self.cache_name = next((name for name in ("cache", "cache_params") if name in accepted), "past_key_values")
        self.widest = positions.widest_padded(policy.config)
        self.cache: Any = None
        self.mask = torch.empty(0)

    def seats(self, running: int) -> int:
        return 0 if running else self.slots

    def kind(self, length: int) -> Hashable:
        # A row that expires in such a batch has come over half way to `widest`, so it is seldom read again.
        left = int(min(self.widest, 2**62)) - length
        return length > self.policy.switch, left if left < 0 else left.bit_length()

    def expired(self) -> Collection[int]:
        width, switch = self.mask.shape[-1], self.policy.switch
        lengths = self.mask.sum(1).tolist() if width >= min(switch, self.widest) else []
        return {row for row, length in enumerate(lengths) if length == switch or self.widest <= width > length}

    def start(self, prompts: list[list[int]]) -> Tensor:
        width = max(map(len, prompts))
        self.mask = self.policy.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        return self._feed([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts])

    def advance(self, parents: list[int], runs: Sequence[Sequence[int]], undo: Sequence[int] = ()) -> Tensor:
        if parents != list(range(len(self.mask))):
            self.cache.reorder_cache(self.policy.tensor(parents))
        self.mask = functional.pad(self.mask[parents], (0, 1), value=1)
        return self._feed([list(run) for run in runs])

    def clear(self) -> None:
        self.cache = None

    def _feed(self, tokens: list[list[int]]) -> Tensor:
        places = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -len(tokens[0]) :]
        output = self.policy.backbone(
            input_ids=self.policy.tensor(tokens),
            attention_mask=self.mask,
            position_ids=places,
            use_cache=True,
            **{self.cache_name: self.cache},
        )
        self.cache = output[self.cache_name]
        states: Tensor = output[0][:, -1]
        return states


class UncachedDecoder(Decoder):
    """The last resort: every step runs each whole sequence again."""

    can_undo, extra_tokens = False, 0

    def __init__(self, policy: Policy, slots: int, length: int) -> None:
        self.policy, self.slots = policy, slots
        self.rows: list[list[int]] = []

    def seats(self, running: int) -> int:
        return self.slots - running

    def start(self, prompts: list[list[int]]) -> Tensor:
        self.rows += prompts
        return self._last_states(prompts)

    def advance(self, parents: list[int], runs: Sequence[Sequence[int]], undo: Sequence[int] = ()) -> Tensor:
        self.rows = [[*self.rows[parent], *run] for parent, run in zip(parents, runs, strict=True)]
        return self._last_states(self.rows)

    def clear(self) -> None:
        self.rows = []

    def _last_states(self, rows: list[list[int]]) -> Tensor:
        return torch.stack([self.policy.run(self.policy.tensor([row]))[0, -1].clone() for row in rows])

"""How sampling divides its memory: a slot for each running trace, packed weights, and room for a prefill."""

import math
from collections.abc import Sequence
from functools import cache, partial
from itertools import groupby

import torch

from ponder.core.errors import PonderError
from ponder.engine.stock import MOST_ROWS, StockDecoder
from ponder.models import linear, memory, pairs, sizes
from ponder.models.device import arithmetic
from ponder.models.policy import Policy

KV_SHARE = 0.7  # of the memory for sampling; the rest is for a prefill
MAX_ROWS = 256
ENOUGH_ROWS = 32  # with fewer, decoding mostly waits for the weights
LOGIT_BYTES = 16  # a logit in float32, and what a draw makes of it
SMALLEST_PIECE, LARGEST_PIECE = 64, 2048  # tokens in one pass of a prefill
CHUNK = 256  # recurrent layers pad to whole chunks, of up to this many tokens
PROBE = 37  # tokens: no model's width, and within any window, so a tensor's shape tells if it grows with them


class Room:
    """Sizes are in bytes. `limit` is for the slots and the packed weights, and `width` is that of a key's numbers."""

    def __init__(self, policy: Policy, limit: int, width: int, free: float) -> None:
        """`free` is all the memory that sampling could have."""
        self.policy, self.limit, self.free, self.logits = policy, limit, free, policy.vocabulary * LOGIT_BYTES
        self._keys = sizes.keys_and_values(policy.config) * width
        self.packed = linear.packed_bytes(policy.core)
        self._most = limit  # for one sequence: lowering `limit` only makes fewer run at once

    @property
    def spare(self) -> int:
        return int(self.limit * (1 / KV_SHARE - 1))

    @property
    def piece(self) -> int:
        """How many tokens the pool's prefill takes at a time."""
        like = self.policy.core.get_input_embeddings().weight
        each = self._keys + sizes.activations(self.policy.config) * arithmetic(like).itemsize
        return min(max(self.spare // each, SMALLEST_PIECE), LARGEST_PIECE)

    def slot(self, length: int) -> int:
        return length * self._keys + self.logits

    def require(self, length: int) -> None:
        if (needed := length * self._keys) > self._most:
            raise PonderError(
                f"One sequence of {length:,} tokens needs {needed / 1e9:.2g} GB for its keys and values, and the "
                f"limit is {self._most / 1e9:.2g} GB. Lower --max-tokens, the thinking budget or a server's "
                f"--context, or allow {_more(2 * (needed - self._most))} with --memory or --kv-gb."
            )

    def slots(self, length: int) -> int:
        """How many sequences of this length run at once. Packed weights are worth up to a third of them."""
        self.require(length)
        slot = self.slot(length)
        slots, packing = max(self.limit // slot, 1), -(-self.packed // slot)
        return min(slots - packing * (3 * packing <= slots), MAX_ROWS)

    def steps(self, prompts: Sequence[list[int]], reply: int, length: int) -> float:
        """About how long a reply to each of these takes in slots of this length, in steps of decoding."""
        rows = self.slots(length)
        return reply * math.ceil(len(prompts) / (min(rows, ENOUGH_ROWS) if self.policy.device.type == "cpu" else rows))

    def together(self, prompts: int, width: int) -> bool:
        """Whether so many prompts, of up to `width` tokens, may start in one step."""
        return True

    def require_prefill(self, width: int) -> None:
        """Refuse a prompt that cannot be read in the memory that is free."""


class StockRoom(Room):
    """The stock cache takes a batch's prompts whole, in one pass. What that costs is measured on the model."""

    def __init__(self, policy: Policy, limit: int, width: int, free: float) -> None:
        super().__init__(policy, limit, width, free)
        self._measured = cache(self._measure)
        self._pair = cache(torch.no_grad()(partial(pairs.at_peak, policy)))
        self._state, self._keys, self._passing = _cached(policy)

    def slot(self, length: int) -> int:
        return super().slot(length) + self._state + length * self._passing

    def steps(self, prompts: Sequence[list[int]], reply: int, length: int) -> float:
        """A CPU also pays for padding. The prompts come longest first."""
        rows = min(self.slots(length), MOST_ROWS)
        batches = [prompts[start : start + rows] for start in range(0, len(prompts), rows)]
        padding = sum(len(batch[0]) - len(prompt) for batch in batches for prompt, _ in groupby(batch))
        return reply * len(batches) + (padding / ENOUGH_ROWS if self.policy.device.type == "cpu" else 0)

    def together(self, prompts: int, width: int) -> bool:
        each = self._prefill(width) + 5 * width * width  # padding takes a mask, and then its copy in float32
        return prompts * each <= self.limit + self.spare - self.packed * (self.packed < self.limit)

    def require_prefill(self, width: int) -> None:
        if width > CHUNK and (needed := self._prefill(width)) > self.free:
            raise PonderError(
                f"This model reads a prompt whole, and one of {width:,} tokens takes about {needed / 1e9:.2g} GB. "
                "Lower --max-prompt-tokens or a server's --context, or allow "
                f"{_more(needed - self.free)} with --memory."
            )

    def _prefill(self, width: int) -> int:
        rounded = 1 << (width - 1).bit_length()
        part = min(rounded, CHUNK, self.policy.context or CHUNK)
        apart = int(width * (width - part) * self._pair(rounded)) if width > part else 0  # pairs from different parts
        return -(-width // part) * self._measured(part) + width * self._keys + self._state + apart

    @torch.no_grad()
    def _measure(self, count: int) -> int:
        return memory.peak_of(lambda: self.policy.run(self.policy.tensor([[0] * count])))


@torch.no_grad()
def _cached(policy: Policy) -> tuple[int, int, int]:
    """What a row holds however short it is, what each token adds, and what more it takes during a step."""
    short, long = (StockDecoder(policy, 1, 1) for _ in range(2))
    state = memory.kept_by(lambda: short.start([[0]]))
    keys = (memory.kept_by(lambda: long.start([[0] * PROBE, [0]]).clone()) // 2 - state) // (PROBE - 1)
    # A step copies the cache, and under padding's mask it repeats a layer's keys for each head.
    step = memory.peak_of(lambda: long.advance([0, 1], [[0], [0]]), lambda each: PROBE + 1 in each.shape)
    return state, max(keys, 0), max(step // (2 * PROBE + 2) - keys, 0)


def _more(size: float) -> str:
    return f"{memory.gigabytes(max(size, 1e8))} more"

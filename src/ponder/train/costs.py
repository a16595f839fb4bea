"""The memory that a backward pass takes, measured on the model itself."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ponder.core.fields import Recompute
from ponder.models import memory, pairs, sizes
from ponder.models.policy import Policy
from ponder.models.recompute import recomputing
from ponder.models.tree_plan import most_extra_bytes
from ponder.train.passes import HEAD_SHARE

LOGIT_BYTES = 12  # a logit, its copy at the temperature, and its log-probability


class Cost(NamedTuple):
    """Bytes for a batch of any size, for each of its tokens, and for each pair of tokens in one sequence."""

    fixed: float
    each: float
    pair: float

    def of(self, length: int) -> float:
        """One sequence."""
        return self.fixed + length * (self.each + length * self.pair)

    def tokens_in(self, room: float, longest: int) -> int:
        return int((room - self.fixed) / (self.each + longest * self.pair))

    def longest_in(self, room: float) -> int:
        left = max(room - self.fixed, 0)
        return int(2 * left / (self.each + math.sqrt(self.each**2 + 4 * self.pair * left)))


class Costs:
    def __init__(self, policy: Policy, longest: int = 0, carried: int = 0) -> None:
        """`longest` is the longest sequence, and `carried` the longest prefix that may be carried across batches."""
        self.policy, self.longest = policy, longest
        fixed, each = self._kept("none")
        like = policy.core.get_input_embeddings().weight
        extra = 0 if policy.fallback else most_extra_bytes(policy.config, like)
        self.whole = fixed, each + extra
        # It keeps its keys and values, a batch's copy of them, and their gradient in float32.
        self.prefix = 0 if policy.fallback else carried * sizes.keys_and_values(policy.config) * (2 * like.itemsize + 4)
        with self._recomputing("layers"):
            self.passing_pair = pairs.at_peak(policy, longest) if policy.fallback else 0

    def at(self, level: Recompute) -> Cost:
        fixed, each = self.whole if level == "none" else self._kept(level)
        # First a chunk of logits passes through memory, and then each layer's activations with their gradients.
        share = 2 / max(len(sizes.layers(self.policy.model)), 1)
        passing = max(self.policy.vocabulary * LOGIT_BYTES / HEAD_SHARE, share * self.whole[1])
        with self._recomputing(level):
            pair = self.passing_pair and self.passing_pair + pairs.kept(self.policy, self.longest)
        return Cost(fixed + share * self.whole[0] + (self.prefix if level == "none" else 0), each + passing, pair)

    def _kept(self, level: Recompute) -> tuple[float, float]:
        # Half of a context would be a model's width, and be taken for a length.
        length = min(pairs.TOKENS, (self.policy.context or 1024) * 3 // 7) if self.policy.fallback else 8
        with self._recomputing(level):
            once, twice = (_kept_for_tokens(self.policy, count * length) for count in (1, 2))
        return max(2 * once - twice, 0), max(twice - once, 0) / length

    @contextmanager
    def _recomputing(self, level: Recompute) -> Iterator[None]:
        with recomputing(self.policy.model, level), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A saved_tensors_hooks")  # `kept_by` counts what passes them by too
            yield


def can_recompute_cheaply(policy: Policy) -> bool:
    """Not if the model changes a product in place, as peft does for the router of a mixture of experts."""
    try:
        with recomputing(policy.model, "cheap"):
            policy.reached([0, 1, 2, 3])
    except RuntimeError as error:
        if memory.is_exhausted(error):
            raise
        return False
    return True


def _kept_for_tokens(policy: Policy, length: int) -> int:
    tokens = [place % policy.sample.vocabulary for place in range(length)]
    return memory.kept_by(
        lambda: policy.states([tokens])[0], lambda each: not (policy.fallback and pairs.is_for_pairs(length, each))
    )

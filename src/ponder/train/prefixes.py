"""A long prefix that several batches share is computed once, forwards before them and backwards after them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import groupby

import torch
from torch import Tensor

from ponder.core.fields import Recompute
from ponder.models.policy import Policy
from ponder.models.tree import shared_length
from ponder.train.batch import Example

SHARE = 16  # a prefix of one in this many of a batch's tokens is worth a pass of its own
FEWEST_ON_A_GPU = 512  # where a shorter pass takes less time than launching it


def shortest(policy: Policy, limit: int, recompute: Recompute) -> float:
    """The length from which a prefix is carried across batches of `limit` tokens."""
    if policy.fallback or policy.sharded or recompute != "none":  # then memory is short for more keys and values
        return math.inf
    return max(limit / SHARE, FEWEST_ON_A_GPU if policy.device.type == "cuda" else 1)


def find(batches: Sequence[Sequence[Example]], least: float) -> list[tuple[list[int], int]]:
    """Runs of batches, as a prefix of all their prompts (or none) and their number. Runs join where that saves more."""
    runs: list[tuple[list[int], int]] = []
    # A prompt's last token stays in the batch, which needs its state.
    for own, alike in groupby(reduce(_common, (example.prompt[:-1] for example in batch)) for batch in batches):
        (before, count), more = runs[-1] if runs else ([], 0), len(list(alike))
        shared, apart = _common(before, own), (count - 1) * len(before) + (more - 1) * len(own)
        if len(shared) >= least and (count + more - 1) * len(shared) >= apart:
            runs[-1] = shared, count + more
        else:
            runs.append((own, more))
    return [(prefix if count > 1 and len(prefix) >= least else [], count) for prefix, count in runs]


@contextmanager
def carried(policy: Policy, tokens: list[int]) -> Iterator[Sequence[Tensor]]:
    """Each layer's keys and values. The gradient that they gather meanwhile goes on to the weights at the end."""
    made = policy.keys_and_values(tokens) if tokens else []
    past = [each.detach().requires_grad_(each.requires_grad) for each in made]
    for each in past:
        each.grad_dtype = torch.promote_types(each.dtype, torch.float32)  # it may be a sum of hundreds
    yield past
    if reached := [index for index, each in enumerate(past) if each.grad is not None]:
        torch.autograd.backward([made[index] for index in reached], [past[index].grad for index in reached])


def _common(a: list[int], b: list[int]) -> list[int]:
    return a[: shared_length(a, b)]

"""Dealing sequences to ranks, and packing them into batches, by their token count."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from ponder.models.policy import Policy
from ponder.models.tree import shared_length


@dataclass(frozen=True)
class Example:
    """A reply to learn from. Every token of it has a loss, unless it was forced."""

    prompt: list[int]
    completion: list[int]
    forced: Sequence[bool] = ()

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.completion

    @property
    def scored(self) -> list[int]:
        """The places in the completion that have a loss."""
        return [place for place in range(len(self.completion)) if not (self.forced and self.forced[place])]

    def cut(self, length: float) -> list["Example"]:
        """As two, if it predicts some tokens from at most `length` and some from more."""
        if not len(self.prompt) <= length < len(self.prompt) + len(self.completion) - 1:
            return [self]
        count = int(length) + 1 - len(self.prompt)
        first = Example(self.prompt, self.completion[:count], self.forced[:count])
        return [first, Example(first.tokens, self.completion[count:], self.forced[count:])]


def deal(examples: Sequence[Example], ranks: int) -> list[list[int]]:
    """Each rank's indices. Replies to a prompt stay together while that is fair, since a rank computes it once."""
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, example in enumerate(examples):
        groups[tuple(example.prompt)].append(index)

    def cost(indices: list[int]) -> int:
        return len(examples[indices[0]].prompt) + sum(len(examples[index].completion) for index in indices)

    fair, loads, left = sum(map(cost, groups.values())) / ranks, [0] * ranks, []
    hands: list[list[int]] = [[] for _ in range(ranks)]
    for group in sorted(groups.values(), key=cost, reverse=True):
        least = loads.index(min(loads))
        if len(group) == 1 or loads[least] + cost(group) <= fair:
            hands[least] += group
            loads[least] += cost(group)
        else:
            left.append(group)
    for group in left:
        unseen = [len(examples[group[0]].prompt)] * ranks
        for index in sorted(group, key=lambda index: -len(examples[index].completion)):
            least = min(range(ranks), key=lambda rank: loads[rank] + unseen[rank])
            hands[least].append(index)
            loads[least] += unseen[least] + len(examples[index].completion)
            unseen[least] = 0
    return [sorted(hand) for hand in hands]


def pack(examples: Sequence[Example], limit: int, policy: Policy, long: float = math.inf) -> list[list[int]]:
    """The examples' indices, in batches that compute at most `limit` tokens. A longer example goes alone.

    A group that must be split has its batches to itself if its prompt is over `long`, so that it can be carried.
    """
    if not policy.splits:
        return [[index] for index in range(len(examples))]
    return _pack_padded(examples, limit, policy.switch) if policy.fallback else _pack_trees(examples, limit, long)


def _pack_trees(examples: Sequence[Example], limit: int, long: float) -> list[list[int]]:
    """A shared prefix counts once, and replies to one prompt stay together if any batch can hold them."""
    batches: list[list[int]] = [[]]
    used = 0

    def growth(before: list[int], indices: list[int]) -> int:
        total, previous = 0, examples[before[-1]].tokens if before else []
        for tokens in (examples[index].tokens for index in indices):
            total += len(tokens) - shared_length(previous, tokens)
            previous = tokens
        return total

    order = sorted(range(len(examples)), key=lambda index: (examples[index].prompt, examples[index].completion))
    for prompt, members in groupby(order, key=lambda index: examples[index].prompt):
        group = list(members)
        split = growth([], group) > limit
        alone = split and len(prompt) > long
        used = limit + 1 if alone else used
        for unit in [[index] for index in group] if split else [group]:
            if used + growth(batches[-1], unit) > limit:
                batches.append([])
                used = 0
            used += growth(batches[-1], unit)
            batches[-1] += unit
        used = limit + 1 if alone else used
    return [batch for batch in batches if batch]


def _pack_padded(examples: Sequence[Example], limit: int, switch: float) -> list[list[int]]:
    batches: list[list[int]] = []
    lengths = [len(example.tokens) for example in examples]
    for index in sorted(range(len(examples)), key=lambda index: -lengths[index]):
        width = lengths[batches[-1][0]] if batches else math.inf
        if not batches or (len(batches[-1]) + 1) * width > limit or lengths[index] - 1 <= switch < width - 1:
            batches.append([])
        batches[-1].append(index)
    return batches

"""Choosing one answer from several samples. No rule sees the gold, and ties go to the earliest sample."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

CERTAINTY = 0.95
CONFIDENCE_WINDOW = 2048


@dataclass(frozen=True)
class Ballot:
    answer: str | None
    party: str | None  # the first spelling of the same answer; None abstains
    confidence: float | None = None
    score: float | None = None


def parties(answers: Sequence[str | None], equivalent: Callable[[str, str], bool]) -> list[str | None]:
    """For each answer, the first that is equivalent to it. An empty one has none."""
    found: dict[str, str] = {}
    for answer in answers:
        if answer and answer.strip() and answer not in found:
            firsts = dict.fromkeys(found.values())
            found[answer] = next((first for first in firsts if equivalent(answer, first)), answer)
    return [found.get(answer or "") for answer in answers]


def tally(ballots: Sequence[Ballot]) -> Counter[str]:
    return Counter(ballot.party for ballot in ballots if ballot.party)


def majority(ballots: Sequence[Ballot], weights: Sequence[float] | None = None) -> int:
    """The index of a ballot with the winning answer, in its commonest spelling. If all abstain, the first."""
    totals: dict[str, float] = {}
    for ballot, weight in zip(ballots, weights or [1] * len(ballots), strict=True):
        if ballot.party:
            totals[ballot.party] = totals.get(ballot.party, 0) + weight
    if not totals:
        return 0
    party = max(totals, key=totals.__getitem__)
    [(spelling, _)] = Counter(ballot.answer for ballot in ballots if ballot.party == party).most_common(1)
    return [ballot.answer for ballot in ballots].index(spelling)


def weighted(ballots: Sequence[Ballot]) -> int:
    """DeepConf's offline vote. A ballot of unknown confidence weighs as much as the others do on average."""
    known = [ballot.confidence for ballot in ballots if ballot.confidence is not None]
    usual = sum(known) / len(known) if known else 1
    return majority(ballots, [usual if ballot.confidence is None else ballot.confidence for ballot in ballots])


def best(ballots: Sequence[Ballot]) -> int:
    """The highest score among those that give an answer."""
    ranks = [(bool(each.party), -math.inf if each.score is None else each.score) for each in ballots]
    return ranks.index(max(ranks))


def still_needed(votes: Counter[str], left: int) -> int:
    """The fewest of the `left` further samples that could settle the outcome. Zero means that it is settled."""
    lead, second, *_ = [count for _, count in votes.most_common(2)] + [0, 0]
    return next((n for n in range(left) if lead + n > second + left - n or _is_sure(lead + n, second)), left)


def until_settled(ballots: Sequence[Ballot]) -> int:
    """How many of the ballots are cast, if voting stops once the outcome is settled."""
    votes: Counter[str] = Counter()
    cast = 0
    while more := still_needed(votes, len(ballots) - cast):
        votes += tally(ballots[cast : cast + more])
        cast += more
    return cast


@cache
def _is_sure(lead: int, second: int) -> bool:
    """P(Beta(lead + 1, second + 1) > 1/2) ≥ CERTAINTY, as in Adaptive-Consistency. That chance is a binomial tail."""
    trials = lead + second + 1
    return bool(sum(math.comb(trials, wins) for wins in range(second + 1)) / 2**trials <= 1 - CERTAINTY)


def confidence(of_tokens: Sequence[float | None]) -> float | None:
    """A reply's confidence: the mean over its least confident stretch, or over all of a short reply."""
    sums = [0.0, *accumulate(value for value in of_tokens if value is not None)]
    width = min(CONFIDENCE_WINDOW, len(sums) - 1)
    return min(end - start for start, end in zip(sums, sums[width:], strict=False)) / width if width else None

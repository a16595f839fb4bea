"""What each way of spending compute earns on each problem, worked out from stored samples."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from ponder.core.estimates import pass_at
from ponder.core.run import Row
from ponder.thinking import voting
from ponder.verify import equivalent

Method = Literal["single", "pass", "majority", "settled", "weighted", "best"]
Key = tuple[str, str]  # a problem's set and id
DRAWS = 16  # of k samples from a problem's, over which a vote is averaged
_BULKY = ("response", "token_ids", "forced", "rewards")


class Setting(NamedTuple):
    budget: int | None
    method: Method = "single"
    samples: int = 1


@dataclass(frozen=True, slots=True)
class Outcome:
    score: float  # the chance of a right answer
    tokens: float | None  # over all the samples that it takes


Samples = dict[int | None, dict[Key, list[Row]]]  # by budget
Outcomes = dict[Setting, dict[Key, Outcome]]


def gather(rows: Iterable[Row]) -> Samples:
    """Each problem's samples in order, without their text."""
    samples: Samples = defaultdict(lambda: defaultdict(list))
    for row in rows:
        light = [{name: value for name, value in each.items() if name not in _BULKY} for each in row["samples"]]
        samples[row["budget"]][row.get("set", ""), row["id"]] += light
    for group in (group for problems in samples.values() for group in problems.values()):
        group.sort(key=lambda each: each.get("sample", 0))
    return {budget: dict(sorted(samples[budget].items())) for budget in sorted(samples, key=lambda each: each or 0)}


def outcomes(samples: Samples, votes: bool = True) -> Outcomes:
    """A sample that the checker failed on is left out, as if it had never been drawn."""
    found: Outcomes = defaultdict(dict)
    for budget, problems in samples.items():
        most = min(map(len, problems.values()))
        counts = sorted({most, *(2**power for power in range(most.bit_length()))} - {1}) if votes else []
        everything = [each for group in problems.values() for each in group]
        methods: list[Method] = ["majority", "settled"]
        methods += ["weighted"] if any(each.get("confidence") is not None for each in everything) else []
        methods += ["best"] if any(each.get("score") is not None for each in everything) else []
        for key, group in problems.items():
            if graded := [each for each in group if each["correct"] is not None]:
                for method, count, outcome in _of_problem(graded, counts, methods):
                    found[Setting(budget, method, count)][key] = outcome
    return dict(found)


def _of_problem(
    samples: list[Row], counts: Sequence[int], methods: Sequence[Method]
) -> Iterator[tuple[Method, int, Outcome]]:
    size, right = len(samples), sum(each["correct"] for each in samples)
    tokens = [each.get("completion_tokens") for each in samples]

    def cost(draws: Sequence[Sequence[int]]) -> float | None:
        return None if None in tokens else fmean(sum(tokens[place] or 0 for place in draw) for draw in draws)

    each_one = cost([[place] for place in range(size)])
    yield "single", 1, Outcome(right / size, each_one)
    if not counts:
        return
    parties = voting.parties([each["answer"] for each in samples], equivalent)
    ballots = [
        voting.Ballot(each["answer"], party, each.get("confidence"), each.get("score"))
        for each, party in zip(samples, parties, strict=True)
    ]
    for count in counts:
        k = min(count, size)
        yield "pass", count, Outcome(pass_at(k, size, right), each_one and k * each_one)
        # Samples are independent, so any k in a row are a fair draw.
        starts = {size * n // DRAWS for n in range(DRAWS)} if k < size else {0}
        draws = [[(start + n) % size for n in range(k)] for start in sorted(starts)]
        for method in methods:
            used = [d[: voting.until_settled([ballots[p] for p in d])] for d in draws] if method == "settled" else draws
            choose = {"weighted": voting.weighted, "best": voting.best}.get(method, voting.majority)
            wins = (samples[draw[choose([ballots[place] for place in draw])]]["correct"] for draw in used)
            yield method, count, Outcome(fmean(wins), cost(used) if method == "settled" else each_one and k * each_one)

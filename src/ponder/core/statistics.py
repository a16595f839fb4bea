"""Figures over groups of graded replies."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from ponder.core.records import Group


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are known."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def wilson(share: float, count: int, z: float = 1.959964) -> tuple[float, float]:
    """The 95% interval of a share of `count` trials. Unlike the normal one, it holds on small sets."""
    centre = share + z * z / (2 * count)
    spread = z * math.sqrt(share * (1 - share) / count + z * z / (4 * count * count))
    scale = 1 + z * z / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def describe(groups: Sequence[Group]) -> dict[str, float | None]:
    scores = [score for group in groups for score in group.scores]
    traces = [trace for group in groups for trace in group.traces]
    return {
        "accuracy": mean(score.correct for score in scores),
        "reward": mean(score.reward for score in scores),
        **{f"reward/{name}": mean(score.parts[name] for score in scores) for name in scores[0].parts},
        "unscored": sum(score.reward is None for score in scores),
        "completion_tokens": mean(len(trace.tokens) for trace in traces),
        "truncated": mean(trace.stop == "length" for trace in traces),
    }

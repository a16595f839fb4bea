"""Accuracies with 95% intervals. The unit is the problem: its samples are averaged first, never pooled."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

Z = 1.959964
DOUBT = 0.5  # problems' worth of the largest possible spread, added because a small set's own is often too low


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def stated(estimate: Estimate | None, name: str = "accuracy") -> dict[str, float | None]:
    return dict(zip((name, "ci_low", "ci_high"), estimate or (None, None, None), strict=True))


def wilson(share: float, count: float) -> Estimate:
    """Unlike the normal interval, it holds on small sets and near 0 and 1."""
    centre = share + Z * Z / (2 * count)
    spread = Z * math.sqrt(share * (1 - share) / count + Z * Z / (4 * count * count))
    scale = 1 + Z * Z / count
    return Estimate(
        share, max(0.0, min((centre - spread) / scale, share)), min(1.0, max((centre + spread) / scale, share))
    )


def accuracy(scores: Sequence[float], weights: Sequence[float] | None = None) -> Estimate:
    """The mean of each problem's share of right replies.

    Its interval is Wilson's for as many coin flips as would vary equally. With one reply each, that is the problems.
    """
    count, share = len(scores), fmean(scores, weights)
    weights = weights or [1] * count
    flip = share * (1 - share)
    if flip < 1e-12:
        return wilson(float(round(share)), count)
    spread = sum((weight * (score - share)) ** 2 for score, weight in zip(scores, weights, strict=True))
    return wilson(share, count * (count + DOUBT) * flip / (spread / fmean(weights) ** 2 + DOUBT * flip))


def difference(gains: Sequence[float]) -> Estimate:
    """The mean of paired differences.

    The interval adds half a problem won and half a one lost, by the widest margin seen, so that ties prove no tie.
    """
    count, mean = len(gains) + 1, fmean(gains)
    centre, widest = sum(gains) / count, max(map(abs, gains)) or 1
    error = Z * math.sqrt(((sum(gain * gain for gain in gains) + widest**2) / count - centre**2) / count)
    return Estimate(mean, max(-1.0, centre - error), min(1.0, centre + error))


def average(parts: Sequence[Estimate]) -> Estimate:
    """The mean of independent estimates, each with equal weight. Errors add in squares, each side by itself."""
    mean = fmean(part.value for part in parts)
    below = math.hypot(*(part.value - part.low for part in parts)) / len(parts)
    above = math.hypot(*(part.high - part.value for part in parts)) / len(parts)
    return Estimate(mean, mean - below, mean + above) if len(parts) > 1 else parts[0]


def pass_at(k: int, samples: int, correct: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)

"""Simulates evaluations whose true accuracy is known, and counts how often the 95% interval covers it.

python benchmarks/coverage.py
"""

import numpy as np

from ponder.core import estimates

# Each problem's chance of a right reply is drawn from Beta(a, b).
POPULATIONS = {
    "even": (1, 1),
    "easy or hard": (0.3, 0.3),
    "mostly hard": (0.5, 2),
    "mostly easy": (3, 0.6),
    "alike": (12, 8),
}
SIZES = [(problems, samples) for problems in (30, 500) for samples in (1, 16)]


def coverage(shape: tuple[float, float], problems: int, samples: int, trials: int) -> float:
    rng, truth = np.random.default_rng(0), shape[0] / sum(shape)
    scores = rng.binomial(samples, rng.beta(*shape, (trials, problems))) / samples
    return sum(each.low <= truth <= each.high for each in map(estimates.accuracy, scores.tolist())) / trials


if __name__ == "__main__":
    print(f"{'problems x samples':<20}", *(f"{problems:>4} x {samples:<2}" for problems, samples in SIZES))
    for name, shape in POPULATIONS.items():
        print(f"{name:<20}", *(f"{coverage(shape, *size, trials=10_000):9.1%}" for size in SIZES))

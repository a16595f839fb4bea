from itertools import combinations
from statistics import fmean

import numpy as np
import pytest

from benchmarks.coverage import POPULATIONS, SIZES, coverage
from ponder.core import estimates


@pytest.mark.parametrize("population", POPULATIONS)
@pytest.mark.parametrize(("problems", "samples"), SIZES)
def test_intervals_cover_the_truth(population, problems, samples):
    assert 0.93 <= coverage(POPULATIONS[population], problems, samples, trials=2000) <= 0.98


def test_one_sample_each_gives_wilsons_interval():
    assert estimates.accuracy([0, 1] * 15) == pytest.approx((0.5, 0.332, 0.668), abs=5e-4)
    assert estimates.accuracy([0] * 30) == pytest.approx((0, 0, 0.1135), abs=5e-4)


def test_repeating_a_reply_does_not_narrow_the_interval():
    assert estimates.accuracy([0, 1] * 15, [16] * 30) == pytest.approx(estimates.accuracy([0, 1] * 15))


@pytest.mark.parametrize("problems", [30, 500])
@pytest.mark.parametrize("samples", [1, 16])
def test_paired_intervals_cover_the_true_gain(problems, samples):
    rng = np.random.default_rng(0)
    before = rng.random((2000, problems))
    gains = (rng.binomial(samples, 0.2 + 0.8 * before) - rng.binomial(samples, before)) / samples
    assert 0.93 <= fmean(each.low <= 0.1 <= each.high for each in map(estimates.difference, gains.tolist())) <= 0.98


def test_the_interval_of_a_mean_of_sets_covers_the_truth():
    rng, sets = np.random.default_rng(0), [(30, 0.15), (40, 0.5), (500, 0.85)]
    means = (estimates.average([estimates.wilson(rng.binomial(n, p) / n, n) for n, p in sets]) for _ in range(2000))
    assert 0.93 <= fmean(each.low <= 0.5 <= each.high for each in means) <= 0.98


def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample():
    assert estimates.pass_at(5, 10, 3) == pytest.approx(0.9167, abs=5e-5)
    for k, right in [(1, 2), (3, 0), (4, 2), (7, 1)]:
        subsets = combinations([True] * right + [False] * (7 - right), k)
        assert estimates.pass_at(k, 7, right) == pytest.approx(fmean(map(any, subsets)))

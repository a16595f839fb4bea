import math
import random

import pytest

from ponder.evaluate.figures import summarise
from ponder.evaluate.outcomes import gather


def row(problem, answers, budget=None, set_name="a", **extra):
    used = 10 if budget is None else budget
    counts = {"thinking_tokens": used, "completion_tokens": used + 5, "stop": "eos", "closed": None}
    samples = [{"answer": each, "correct": each == "1", **counts, **extra} for each in answers]
    return {"set": set_name, "id": str(problem), "budget": budget, "samples": samples}


def summary(rows):
    return summarise(gather(rows))


def test_votes_at_k_estimate_the_binomial_chance():
    rng = random.Random(0)
    [result] = summary(row(n, rng.choices("12", [0.7, 0.3], k=16)) for n in range(600))["results"]
    votes = {each["samples"]: each for each in result["votes"] if each["method"] == "majority"}
    for k in (2, 4, 8, 16):
        wins = sum(math.comb(k, n) * 0.7**n * 0.3 ** (k - n) * ((2 * n > k) + (2 * n == k) / 2) for n in range(k + 1))
        assert votes[k]["accuracy"] == pytest.approx(wins, abs=0.025)
        assert votes[k]["total_tokens"] == 15 * k
    assert [each["accuracy"] for each in result["pass_at"][:2]] == pytest.approx([1 - 0.3**2, 1 - 0.3**4], abs=0.01)


def test_the_mean_of_sets_weighs_each_set_alike():
    figures = summary([*(row(n, "1") for n in range(90)), *(row(n, "2", set_name="b") for n in range(10))])
    assert figures["results"][0]["accuracy"] == 0.5
    assert {name: each["accuracy"] for name, [each] in figures["sets"].items()} == {"a": 1, "b": 0}


def test_s1s_control_and_scaling():
    rows = [
        row(n, "1" if n < right else "2", budget) for budget, right in [(0, 1), (10, 5), (40, 7)] for n in range(10)
    ]
    assert summary(rows)["scaling"] == pytest.approx((0.4 / 10 + 0.6 / 40 + 0.2 / 30) / 3)
    assert summary(rows)["control"] == 1
    assert summary([row(0, "1", 8, thinking_tokens=9), row(1, "1", 8)])["control"] == 0.5


def test_the_cheapest_setting_that_is_not_measurably_worse():
    rights = [(8, 60), (16, 98), (32, 100), (64, 100)]
    figures = summary(row(n, "1" if n < right else "2", budget) for budget, right in rights for n in range(200))
    assert (figures["best"]["budget"], figures["cheapest"]["budget"]) == (32, 16)
    assert figures["cheapest"]["behind_best"]["difference"] == pytest.approx(0.01)


def test_a_failure_of_the_checker_is_not_a_wrong_answer():
    [result] = summary([row(0, "11"), row(1, "2"), row(1, "1", correct=None), row(2, "22", correct=None)])["results"]
    assert (result["accuracy"], result["ungraded"]) == (0.5, 3)

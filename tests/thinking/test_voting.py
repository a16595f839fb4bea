from collections import Counter

import mpmath
import pytest
from hypothesis import given
from hypothesis import strategies as st
from shared_data import DATA, needs_data

from benchmarks.votes import measure
from ponder.thinking import voting
from ponder.verify import equivalent


def ballots(answers, confidences=None, scores=None):
    blank = [None] * len(answers)
    return list(map(voting.Ballot, answers, voting.parties(answers, equivalent), confidences or blank, scores or blank))


@pytest.mark.parametrize(
    ("answers", "winner"),
    [
        (["3", "3", "1/2", "0.5", r"\frac{1}{2}"], "1/2"),
        (["", None, " ", "7"], "7"),
        (["4", "5", "5", "4"], "4"),
        (["x+1", "2", "1+x", "1+x", "2"], "1+x"),
        ([None, None], None),
    ],
)
def test_the_majority_is_over_equivalent_answers(answers, winner):
    assert answers[voting.majority(ballots(answers))] == winner


def test_confidence_and_scores_can_outweigh_numbers():
    answers = ["1", "1", "2", None]
    assert voting.weighted(ballots(answers, [3, 3, 7, 99])) == 2
    assert voting.weighted(ballots(answers, [3, None, 4, None])) == 0
    assert voting.best(ballots(answers, scores=[-3, None, -1, 99])) == 2


@given(st.integers(0, 40), st.integers(0, 40))
def test_voting_stops_by_the_beta_rule(one, other):
    lead, second = max(one, other), min(one, other)
    sure = mpmath.betainc(lead + 1, second + 1, 0.5, 1, regularized=True) >= 0.95
    assert (voting.still_needed(Counter(a=one, b=other), 100) == 0) == sure


@given(st.lists(st.sampled_from(["1", "1", "2", "3", None]), min_size=1, max_size=30))
def test_asking_in_rounds_stops_where_asking_one_by_one_would(answers):
    cast = ballots(answers)
    first = next(n for n in range(len(cast) + 1) if not voting.still_needed(voting.tally(cast[:n]), len(cast) - n))
    assert voting.until_settled(cast) == first


def test_voting_stops_when_the_rest_cannot_change_it():
    assert voting.until_settled(ballots(["1", "1", "2"])) == 2


def test_confidence_is_that_of_the_least_sure_stretch(monkeypatch):
    assert voting.confidence([4, None, 2]) == 3
    assert voting.confidence([None]) is None
    monkeypatch.setattr(voting, "CONFIDENCE_WINDOW", 2)
    assert voting.confidence([9, 1, 3, 9]) == 2


@needs_data
@pytest.mark.parametrize(
    ("name", "single", "majority"),
    [("aime24_limo_v2", 1488, 21), ("aime25_limo_v2", 1265, 20), ("math500_nemotron_nano_9b", 37527, 478)],
)
def test_published_votes(name, single, majority):
    figures = measure(DATA / "graded" / f"votes_{name}.jsonl")
    assert (figures["single by string"], figures["majority by string"]) == (single, majority)
    assert figures["majority"] >= majority
    if "math500" in name:
        assert figures["majority"] - figures["settled"] <= 5
        assert figures["settled tokens"] <= 0.15


@given(st.from_regex(r"[-+]?0{0,2}[0-9]{1,40}", fullmatch=True), st.integers(-2, 2), st.booleans())
def test_whole_numbers_are_one_answer_exactly_if_they_are_equal(written, step, negated):
    other = (int(written) + step) * (-1 if negated else 1)
    assert equivalent(written, str(other)) == (int(written) == other)

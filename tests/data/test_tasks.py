import re
from fractions import Fraction
from itertools import combinations

import pytest

from ponder import check_answer
from ponder.data.tasks import TASKS


def questions(name, split, seed):
    return [problem.messages[0]["content"] for problem in TASKS[name].problems(split, seed)]


@pytest.mark.parametrize("name", TASKS)
def test_splits_are_seeded_distinct_and_disjoint_under_any_seeds(name):
    train, test = questions(name, "train", 0), questions(name, "test", 1)
    assert test == questions(name, "test", 1) != questions(name, "test", 2)
    assert len({*train, *test}) == len(train) + len(test)


@pytest.mark.parametrize("name", ["arithmetic", "word-problems", "letter-count"])
def test_worked_traces_are_right_at_every_step(name):
    for problem in TASKS[name].problems("test", 0):
        assert check_answer(problem.response, problem.gold)
        assert all(eval(left) == int(right) for left, right in re.findall(r"(.+)=(.+)", problem.response))


def test_gold_answers_follow_from_the_questions():
    for problem in TASKS["arithmetic"].problems("test", 0):
        assert eval(problem.columns["question"].removeprefix("What is ").rstrip("?")) == int(problem.gold)
    for problem in TASKS["letter-count"].problems("test", 0):
        letter, words = re.findall(r'"(.+?)"', problem.columns["question"])
        assert words.count(letter) == int(problem.gold)
    for problem in TASKS["word-problems"].problems("test", 0):
        question = problem.columns["question"]
        a, b = map(int, re.findall(r"\d+", question))
        cues = {"more": a + b, "gives away": a - b, "boxes": a * b, "shares": a / b}
        assert [value for cue, value in cues.items() if cue in question] == [int(problem.gold)]


def test_countdown_puzzles_can_be_solved():
    def solvable(numbers, target):
        for i, j in combinations(range(len(numbers)), 2):
            a, b, rest = numbers[i], numbers[j], [n for k, n in enumerate(numbers) if k not in (i, j)]
            if any(solvable([*rest, c], target) for c in (a + b, a - b, b - a, a * b, b and a / b, a and b / a)):
                return True
        return numbers == [target]

    for problem in TASKS["countdown"].problems("test", 0)[:40]:
        assert solvable([Fraction(n) for n in problem.columns["numbers"]], int(problem.gold))

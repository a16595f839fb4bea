from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ponder.core.records import Problem
from ponder.data import fingerprint, hold_out, without


def ask(question, name=None):
    return Problem(name or question, [{"role": "user", "content": question}], gold="1")


def numbered(count):
    return [ask(f"What is {n} + 1?") for n in range(count)]


@pytest.mark.parametrize(("size", "count", "held"), [(100, 7, 7), (100, 200, 20), (4, 200, 0), (9, 0, 0)])
def test_at_most_a_fifth_is_held_out(size, count, held):
    train, held_out = hold_out(numbered(size), count)
    assert (len(train), len(held_out)) == (size - held, held)


def test_holding_out_more_keeps_the_earlier_ones():
    assert hold_out(numbered(100), 20)[1][:5] == hold_out(numbered(100), 5)[1]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 30), min_size=5), st.integers(0, 12), st.randoms(use_true_random=False))
def test_copies_stay_together_whatever_the_order(numbers, count, random):
    styles = ["What is {}?", "WHAT  IS {} ?", "what\u00a0is\n{}?"]
    problems = [ask(random.choice(styles).format(n), f"{n}-{row}") for row, n in enumerate(numbers)]
    train, held_out = hold_out(problems, count)
    assert len(train) + len(held_out) == len(problems)
    assert not {p.id.split("-")[0] for p in train} & {p.id.split("-")[0] for p in held_out}
    assert {p.id for p in hold_out(problems[::-1], count)[1]} == {p.id for p in held_out}


def test_without_looks_past_the_system_message():
    first, second = numbered(2)
    instructed = replace(first, id="other", messages=[{"role": "system", "content": "Hi."}, *first.messages])
    assert without([first, second], [instructed]) == [second]


def test_the_fingerprint_notices_every_change():
    first, second = numbered(2)
    changes = [{}, {"gold": "2"}, {"response": "1"}, {"columns": {"level": 1}}, {"messages": second.messages}]
    sets = [[replace(first, **change), second] for change in changes] + [[second, first], [first]]
    assert len(set(map(fingerprint, sets))) == len(sets)
    assert fingerprint(numbered(2)) == fingerprint([first, second])

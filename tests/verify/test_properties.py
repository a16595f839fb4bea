"""What must hold for every reply."""

import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st

from ponder.core.records import Problem, Reply
from ponder.verify import check_answer, judge, read_gold

repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=150)

PIECES = (
    r"\boxed{ } { ( ) [ ] \{ \} \frac \sqrt \text{ \log _ ^ ! | , . : = < ≥ ≈ \pm \cup \infty \pi $ \% ° + - * / & \\"
    r" \begin{pmatrix} \end{pmatrix} 0 1 25 0.5 x e i cm or and A <answer> </answer> #### </think> answer: ٣ ²"
)
soup = st.lists(st.sampled_from([*PIECES.split(), " ", "\n"]), max_size=12).map("".join)
golds = st.sampled_from(["7", r"25\%", "x+1", "y=2x", "(1,2]", "1, 2", "B", "yes", "5 cm", "x>1", "3:4", r"\pi"])
endings = st.sampled_from([r"$\boxed{%s}$", "<answer>%s</answer>", "#### %s", "The answer is %s.", "Ann has %s left."])
integers = st.integers(-(10**30), 10**30)


@repeatable
@given(soup | st.text(), golds)
def test_no_reply_breaks_the_checker(text, gold):
    for reply in (text, rf"\boxed{{{text}}}", f"The answer is {text}"):
        assert judge(Reply(Problem("p", [], gold), reply)).correct is not None


@repeatable
@given(soup | st.text())
def test_reading_a_gold_twice_changes_nothing(raw):
    gold = "1"
    with contextlib.suppress(ValueError):
        gold = read_gold(raw)
    assert read_gold(gold) == gold


@repeatable
@given(integers, endings, st.booleans())
def test_an_integer_equals_only_itself(n, ending, grouped):
    reply = ending % (f"{n:,}" if grouped else n)
    assert check_answer(reply, n) and not check_answer(reply, n + 1)


@repeatable
@given(st.fractions(max_denominator=10**6), st.integers(1, 99))
def test_a_fraction_equals_its_unreduced_forms(x, k):
    assert check_answer(rf"\boxed{{\frac{{{x.numerator * k}}}{{{x.denominator * k}}}}}", str(x))


@repeatable
@given(st.lists(st.integers(0, 99), min_size=2, max_size=4, unique=True), endings, st.sampled_from([" or ", ", "]))
def test_no_list_of_candidates_is_right(candidates, ending, separator):
    for reply in (ending % separator.join(map(str, candidates)), separator.join(rf"\boxed{{{n}}}" for n in candidates)):
        assert not any(check_answer(reply, n) for n in candidates)


@repeatable
@given(soup, endings)
def test_thinking_never_changes_the_verdict(thought, ending):
    reply = f"<think>{thought}</think>{ending % 7}"
    assert check_answer(reply, 7) and not check_answer(reply, 25)

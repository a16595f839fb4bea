"""The checker on labelled cases. The labels in the case files are model-labelled."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from shared_data import DATA, needs_data

from ponder.core.records import Problem, Reply
from ponder.verify import Verdict, check_answer, judge, read_gold


def rows(path):
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [json.loads(line) for line in data.splitlines()]


def verdict(text, gold="12", question=None, **state):
    messages = [{"role": "user", "content": question}] if question else []
    return judge(Reply(Problem("p", messages, gold), text, **state))


CASES = [case for path in sorted(Path(__file__).parent.glob("*.jsonl")) for case in rows(path)]


@pytest.mark.parametrize("kind", sorted({case["kind"] for case in CASES}))
def test_every_case_of_a_kind(kind):
    cases = [case for case in CASES if case["kind"] == kind]
    assert [case for case in cases if verdict(case["response"], case["gold"]).correct is not case["correct"]] == []


@pytest.mark.parametrize(
    ("raw", "gold"),
    [
        ("She has 9 * 60 = <<9*60=540>>540.\n#### 540", "540"),
        ("She makes 9 * 2 = $18\nA: 18", "18"),
        (r"First $\boxed{2}$ is wrong. We get $\boxed{\frac{1}{\sqrt{2}}}$.", r"\frac{1}{\sqrt{2}}"),
        (r"The roots are $\boxed{1}$ and $\boxed{-2}$.", "1, -2"),
        ("<think>3?</think><answer> 4 </answer>", "4"),
        ("Add them up. The answer is 42.", "42"),
        (r"$5\sqrt{6}$", r"5\sqrt{6}"),
        (r"\(x + 1\)", "x + 1"),
        ("$69$,$84$", "$69$,$84$"),
        (" 025\n", "025"),
        (r"\$18.90", r"\$18.90"),
        ("None of the above", "None of the above"),
        ("All real numbers except 3", "All real numbers except 3"),
        ("3 hours and 20 minutes", "3 hours and 20 minutes"),
        ("x + y = 3\nx - y = 1", "x + y = 3\nx - y = 1"),
    ],
)
def test_the_whole_gold_is_read(raw, gold):
    assert read_gold(raw) == gold == read_gold(gold)


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (" ", "empty"),
        ("Working.\n####", "empty"),
        ("$$", "empty"),
        (r"So $\boxed{}$", "empty"),
        (r"\boxed{\frac{1}{2}", "never closed"),
        (r"\frac{1}{2", "braces"),
        ("First add the two numbers together.\nThen halve what you get and round down.", "no final answer"),
        ("Add 3 and 4 to get 7, then double it to get 14.", "no final answer"),
        ("Tom buys 7 more pens. That makes 12 in all.", "no final answer"),
        ("5 + 7 = 12\n12 * 2 = 24", "no final answer"),
        ("The answer is found by adding 5 and 7 to get 12. Then halve it.", "no final answer"),
        ("小明有5个苹果。所以一共有12个。", "no final answer"),
        ("#DIV/0!", "missing value"),
        ("NaN", "missing value"),
    ],
)
def test_an_unreadable_gold_is_refused_with_its_cause(raw, cause):
    with pytest.raises(ValueError, match=cause):
        read_gold(raw)
    assert verdict(r"\boxed{1}", raw).correct is None


def test_a_gold_may_be_a_number():
    assert check_answer("#### 27", 27) and check_answer("#### 27", 27.0) and check_answer("0.0000001", 1e-7)


def test_without_a_gold_the_answer_is_still_found():
    assert verdict("5 + 7 = 12", gold=None) == Verdict(None, "12")


@pytest.mark.parametrize("ending", [r"\boxed{12}", "So it is 12.", r"\boxed{11}", ""])
def test_pre_opened_and_self_opened_replies_are_judged_alike(ending):
    assert verdict(f"12?</think>{ending}", opened=True) == verdict(f"<think>12?</think>{ending}")


def test_a_guess_inside_pre_opened_thinking_is_no_answer():
    assert verdict(r"It is \boxed{12}", opened=True) == Verdict(False, None)


@pytest.mark.parametrize(
    ("text", "correct"),
    [
        (r"\boxed{12}. To check this, we", True),
        ("<answer>12</answer> and so", True),
        ("<answer>12", False),
        (r"\boxed{12", False),
        ("The answer is 12", False),
        ("#### 12", False),
        ("5 + 7 = 12", False),
    ],
)
def test_a_cut_off_reply_counts_only_what_it_closed(text, correct):
    assert verdict(text, finished=False).correct is correct


@pytest.mark.parametrize("times", [" x ", "X", " * "])
def test_the_result_of_a_product_is_the_answer(times):
    assert verdict(f"So he has 3{times}4 = 12 pens.") == Verdict(True, "12")


@pytest.mark.parametrize(
    ("question", "gold", "undone", "done"),
    [
        ("Add 1,500 and 2,500.", "4000", "2,500 + 1500", "4,000"),
        ("Ada has five books and gets seven.", "12", "5 + 7", "12.0"),
        ("Add 5 and 7.", "12", "5.0 + 07", "5.0 + 07 = 12"),
        ("Add $5 and $7.", r"\$12", "5 + 7", "12"),
        ("Add 1/2 and 1/3.", r"\frac{5}{6}", "1/2 + 1/3", "5/6"),
        ("Divide 1 by 3.", r"\frac{1}{3}", "1/2 - 1/6", r"0.\overline{3}"),
        ("Compute $7!$.", "5040", "7!", "7! = 5040"),
        (r"Simplify $\dfrac{6}{8}$.", r"\frac{3}{4}", r"\frac{6}{8}", "0.75"),
        (r"Simplify $\sqrt{18}$.", r"3\sqrt{2}", r"\sqrt{18}", r"\sqrt2 \cdot 3"),
        ("Expand $(x + 1)^2$.", "x^2+2x+1", "(x+1)^{2}", "1 + 2x + x^2"),
        ("Which is larger, 1/2 or 0.2 + 0.1?", "0.5", "0.2 + 0.3", "1/2"),
    ],
)
def test_work_left_undone_is_wrong_however_it_is_spelt(question, gold, undone, done):
    assert verdict(rf"\boxed{{{undone}}}", gold, question).correct is False
    assert verdict(rf"\boxed{{{done}}}", gold, question).correct is True


def test_restating_the_question_is_not_answering_it():
    assert not verdict(r"\boxed{5 + 7}", question="What is 5 + 7?").correct
    assert not verdict("The answer is 24 / 2.", question="Two boys share 24 pens. How many each?").correct
    assert not verdict(r"\boxed{\{5 + 7\}}", question="What is 5 + 7?").correct
    assert not verdict(r"\boxed{5 + 7 \approx 12.1}", question="What is 5 + 7?").correct
    assert verdict(r"\boxed{5 + 7 = 12}", question="What is 5 + 7?").correct
    assert verdict(r"\boxed{\frac{1}{2}}", "0.5", question="Divide 1 by 2.").correct
    assert verdict(r"\boxed{1.2 \times 10^3}", "1200", question="Each of 10 crates holds 120. How many?").correct
    assert verdict(r"\boxed{12 \text{ million}}", "12000000", question="Write 12 times a million.").correct


@pytest.mark.parametrize(
    ("text", "correct"),
    [
        (r"\boxed{(3 + 5) * 2}", True),
        (r"\boxed{2 \times \left(5 + 3\right) = 16}", True),
        (r"\boxed{16 = 2(3 + 5)}", True),
        ("<answer>(3+5) x 2</answer>", True),
        ("The answer is (3 + 5) * 2.", True),
        ("So we get (3 + 5) × 2 = 16.", True),
        (r"\boxed{16}", False),
        (r"\boxed{3 * 5 + 2 = 16}", False),
        (r"\boxed{(3 + 5) * 2 = 17}", False),
        (r"\boxed{3 + 5 + 3 + 5}", False),
        (r"\boxed{(3 + 5) * 2 * 1}", False),
        (r"\boxed{(3 + 5) * |2|}", False),
        (r"\boxed{(3 + 5) * 2, 3 * 5 + 2}", False),
        (r"\boxed{3 / (5 - 5)}", False),
    ],
)
def test_countdown_uses_each_number_once_and_hits_the_target(text, correct):
    problem = Problem("p", [], "16", checker="countdown", columns={"numbers": [2, 3, 5]})
    assert judge(Reply(problem, text)).correct is correct


def test_countdown_divides_exactly():
    problem = Problem("p", [], "24", checker="countdown", columns={"numbers": [3, 3, 8, 8]})
    assert judge(Reply(problem, r"\boxed{\frac{8}{3 - 8 \div 3}}")).correct


def test_towers_are_wrong_from_any_thread():
    towers = [case for case in CASES if case["kind"] == "expensive" and not case["correct"]]
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda case: verdict(case["response"], case["gold"]).correct, towers)) == {False}


@pytest.mark.parametrize("piece", [r"\boxed{", "(", "{", "<answer>", "9", "-", "2^", "$", "answer is ", "\ud800", "x="])
def test_degenerate_replies_are_wrong_and_not_failures(piece):
    for text in (piece * 100_000, rf"\boxed{{{piece * 250}}}"):
        assert verdict(text).correct is False


@needs_data
def test_published_gsm8k_labels():
    agree = [
        check_answer(output["solution"], row["ground_truth"]) == output["is_correct"]
        for row in rows(DATA / "graded/gsm8k_example_model_solutions.jsonl.gz")
        for output in row.values()
        if isinstance(output, dict)
    ]
    assert len(agree) == 5276 and sum(agree) >= 0.998 * len(agree)


@needs_data
def test_every_worked_solution_of_math500_is_accepted():
    table = rows(DATA / "benchmarks/math500.jsonl")
    assert [row["answer"] for row in table if not check_answer(row["solution"], row["answer"])] == []
    assert [row["answer"] for row in table if not check_answer(rf"\boxed{{{row['answer']}}}", row["solution"])] == []

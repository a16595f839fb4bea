"""Which column plays which role, and what becomes of a bad row."""

import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ponder.core.errors import PonderError
from ponder.data import fingerprint, load_problems

SFT = ("question", "response")
GRADE = ("gold", "response")
WORKED = "3 * 3 = 9\n#### 9"


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def test_the_row_is_kept_under_its_own_names(write):
    row = {"Problem": "q", "Ground Truth": 4, "level": [1, 2]}
    [problem] = load_problems(write([row]))
    assert (problem.messages, problem.gold, problem.columns) == ([turn("user", "q")], "4", row)


def test_columns_override_the_usual_names(write):
    source = write([{"Q": "q", "question": "other", "A": "4", "model": {"text": "It is 4."}}])
    [problem] = load_problems(source, columns={"question": "q", "answer": "A", "response": "model.text"})
    assert (problem.messages, problem.gold, problem.response) == ([turn("user", "q")], "4", "It is 4.")


def test_named_columns_mark_the_header(write):
    source = write("Aufgaben, leicht\nFrage;Antwort\nZwei?;2\n", "a.csv")
    assert load_problems(source, columns={"question": "Frage", "answer": "Antwort"})[0].gold == "2"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"qestion": "text"}, "no role 'qestion'. Did you mean 'question'"),
        ({"question": "txt"}, "no column 'txt'.* Did you mean 'text'"),
        ({}, "no column holds the question. The columns are 'text', 'answers'"),
        ({"question": "text"}, "--columns answer=answers"),
    ],
)
def test_a_wrong_name_gets_the_nearest(write, columns, message):
    with pytest.raises(PonderError, match=message):
        load_problems(write([{"text": "q", "answers": "4"}]), columns=columns)


def test_only_what_is_needed_is_required(write):
    source = write([{"question": "q", "answer": None, "response": {"odd": 1}}, {"question": "r", "answer": 1}])
    assert [problem.gold for problem in load_problems(source, need=["question"])] == [None, "1"]


def test_an_instruction_keeps_its_input(write):
    [problem] = load_problems(write([{"instruction": "Add.", "input": "2, 2", "output": "It is 4."}]), need=SFT)
    assert (problem.messages, problem.response) == ([turn("user", "Add.\n\n2, 2")], "It is 4.")
    assert problem.gold is None


def test_a_system_column_becomes_a_message(write):
    [problem] = load_problems(write([{"system": "Be brief.", "question": "q", "answer": 1}]))
    assert problem.messages == [turn("system", "Be brief."), turn("user", "q")]


CHAT = [turn("system", "s"), turn("user", "q"), turn("assistant", "\\boxed{4}")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"messages": json.dumps(CHAT)},
        {"messages": CHAT, "problem": "q", "solution": "\\boxed{4}, by hand"},
        {"messages": [CHAT[0], turn("user", [{"type": "text", "text": "q"}]), CHAT[2]], "system": "unused"},
        {"prompt": CHAT[:2], "completion": CHAT[2:]},
        {"prompt": CHAT[:2], "response": "\\boxed{4}", "reward_model": {"ground_truth": "4"}},
        {
            "system": "s",
            "conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "\\boxed{4}"}],
        },
    ],
)
@pytest.mark.parametrize("need", [SFT, ("question", "gold")])
def test_the_final_turn_is_the_response_and_never_the_prompt(write, row, need):
    [problem] = load_problems(write([row]), need=need)
    assert (problem.messages, problem.response, problem.gold) == (CHAT[:2], "\\boxed{4}", "4")


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_stored_apart_is_kept(write, field):
    in_turn = {"messages": [turn("user", "q"), turn("assistant", "4", **{field: "MARKER"})]}
    in_row = {"question": "q", "answer": "4", field: "<think>MARKER</think>"}
    for row in in_turn, in_row:
        assert load_problems(write([row]), need=SFT)[0].response == "<think>\nMARKER\n</think>\n4"


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([turn("assistant", "4")], "does not end with the user's turn"),
        ([turn("user", "q"), turn("assistant", "3"), turn("assistant", "4")], "does not end with the user's"),
        ([turn("robot", "q")], "message 1 has the role 'robot'"),
        ([turn("user", [{"type": "image"}])], "not text"),
        ([turn("user", "q"), "4"], "message 2 is not an object"),
        ("[{'role': 'user', 'content': 'q'}]", "not valid JSON"),
    ],
)
def test_a_bad_conversation_is_a_bad_row(write, messages, cause):
    with pytest.raises(PonderError, match=f"line 1: column 'messages': .*{cause}"):
        load_problems(write([{"messages": messages, "answer": 4}]))


def test_a_gold_from_a_reply_must_be_marked_and_is_announced(write, caplog):
    assert load_problems(write([{"question": "q", "response": WORKED}]))[0].gold == "9"
    assert "no answer column" in caplog.text
    with pytest.raises(PonderError, match="marks no answer"):
        load_problems(write([{"question": "q", "response": "<think>\\boxed{3}</think> I cannot say."}]))


@pytest.mark.parametrize("answer", [1, 1.0, "1", "B", "(b)", "blue"])
@pytest.mark.parametrize(
    "choices",
    [
        ["red", "blue"],
        '["red", "blue"]',
        ["A) red", "B) blue"],
        {"A": "red", "B": "blue"},
        {"text": ["red", "blue"]},
    ],
)
def test_choices_become_letters(write, choices, answer):
    [problem] = load_problems(write([{"question": "Sky?", "choices": choices, "answer": answer}]), need=SFT)
    assert problem.messages == [turn("user", "Sky?\n\nA. red\nB. blue")]
    assert problem.gold == problem.response == "B"


@pytest.mark.parametrize(("other", "gold"), [(0, "C"), (9, "B")])
def test_the_column_settles_whether_a_number_is_an_index(write, other, gold):
    rows = [{"choices": [1, 2, 3], "answer": 2}, {"choices": [8, 9], "answer": other}]
    assert load_problems(write([{"question": "q"} | row for row in rows]))[0].gold == gold


def test_an_index_past_the_choices_is_a_bad_row(write):
    with pytest.raises(PonderError, match="'2' is not an index from 0"):
        load_problems(write([{"question": "q", "choices": ["x", "y"], "answer": 2}]))


@pytest.mark.parametrize("row", [{"answer": WORKED}, {"solution": WORKED}, {"solution": WORKED, "answer": 9}])
def test_a_worked_solution_is_learnt_but_never_graded_unasked(write, row):
    source = write([{"question": "q"} | row])
    [problem] = load_problems(source, need=SFT)
    assert (problem.response, problem.gold) == (WORKED, "9")
    with pytest.raises(PonderError, match="no column holds the response"):
        load_problems(source, need=GRADE)


def test_a_column_is_graded_against_itself_only_if_named_twice(write):
    source = write([{"solution": WORKED, "output": WORKED}])
    with pytest.raises(PonderError, match="no column holds the answer"):
        load_problems(source, need=GRADE, columns={"response": "solution"})
    with pytest.raises(PonderError, match="no column holds the response"):
        load_problems(source, need=GRADE, columns={"answer": "output"})
    assert load_problems(source, need=GRADE, columns={"response": "solution", "answer": "solution"})


def test_a_doubtful_response_column_is_announced(write, caplog):
    load_problems(write([{"question": "q", "answer": WORKED}]), need=SFT)
    assert not caplog.text
    load_problems(write([{"question": "q", "answer": 9}]), need=SFT)
    assert "bare answers" in caplog.text
    load_problems(write([{"question": "q", "answer": WORKED, "my r1": "Wait. " * 99}]), need=SFT)
    assert "--columns 'response=my r1'" in caplog.text


def test_every_reply_is_graded_even_an_empty_one(write):
    source = write([{"answer": 1, "response": reply} for reply in (["1", "", "2"], "", None, [], 1)])
    problems = load_problems(source, need=GRADE)
    assert [problem.response for problem in problems] == ["1", "", "2", "", "", "", "1"]
    assert len({problem.id for problem in problems}) == 7


def test_a_list_of_replies_does_not_repeat_a_training_problem(write):
    assert len(load_problems(write([{"question": "q", "answer": 1, "response": ["1", "2"]}]))) == 1


def test_bad_rows_are_listed_or_skipped_aloud(write, caplog):
    good = {"question": "q", "answer": 1}
    bad = [{"question": "q", "answer": blank} for blank in ("", " ", None, [], float("nan"), "\\boxed{}")]
    source = write([good, {"answer": 1}, *bad])
    with pytest.raises(PonderError) as refusal:
        load_problems(source)
    for part in (
        "set.jsonl: 7 of 8 rows",
        "line 2: the question",
        "line 3: the answer",
        "2 more",
        "--skip-bad-rows",
    ):
        assert part in str(refusal.value)
    assert len(load_problems(source, skip_bad_rows=True)) == 1
    assert "7 of 8 rows" in caplog.text
    with pytest.raises(PonderError, match="6 of 6 rows"):
        load_problems(write(bad), skip_bad_rows=True)


NAMES = st.sampled_from(["question", "messages", "answer", "response", "choices", "system", "thinking"])
KEYS = st.sampled_from(["role", "content", "from", "value", "text", "A", "thinking"])
WORDS = st.sampled_from(["", "user", "assistant", "A", "[]", "null", "[1]", '[{"role":', "\\boxed{"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck))
@given(
    rows=st.lists(st.dictionaries(NAMES, VALUES, max_size=3), max_size=3),
    need=st.sampled_from([("question", "gold"), ("question",), SFT, GRADE]),
)
def test_any_rows_give_whole_problems_or_a_message(write, rows, need):
    source = write([{"question": "q", "answer": 0, "response": "r"} | row for row in rows])
    with suppress(PonderError):
        problems = load_problems(source, need=need, skip_bad_rows=True)
        assert fingerprint(problems)
        assert len({problem.id for problem in problems}) == len(problems)
        for problem in problems:
            assert "gold" not in need or problem.gold
            assert "response" not in need or problem.response is not None
            assert "question" not in need or problem.messages[-1]["role"] == "user"


def test_an_unreadable_conversation_is_not_graded_as_an_empty_reply(write):
    source = write([{"messages": messages, "answer": 4} for messages in (CHAT, [turn("robot", "q"), CHAT[2]])])
    with pytest.raises(PonderError, match="line 2"):
        load_problems(source, need=GRADE)


def test_a_solution_that_marks_no_answer_is_not_a_gold(write):
    source = write("problem,solution\nq1,Add them. #### 12\nq2,We add 5 and 7 to get 12.\nq3,#DIV/0!\n", "set.csv")
    with pytest.raises(PonderError, match=r"(?s)line 3: .*no final answer is marked.*line 4: .*missing value"):
        load_problems(source)
    assert [problem.gold for problem in load_problems(source, skip_bad_rows=True)] == ["12"]

"""Traces as they come, and as a student learns them."""

import pytest
import tiny
from files import write

from ponder import PonderError
from ponder.data import load_problems
from ponder.models.chat import ChatFormat
from ponder.models.policy import Policy
from ponder.train.traces import Traces

WORK, END = "Six sevens.\n\nThat is 42.", "So \\boxed{42}."
TAGGED = f"<think>\n{WORK}\n</think>\n{END}"
Q = {"question": "6*7?"}
FORMS = {
    "pair": Q | {"response": TAGGED},
    "closing tag": Q | {"any name": f"{WORK}\n</think>\n{END}", "solution": "42"},
    "s1": Q | {"model_answer": f"think\n{WORK}\nanswer\n{END}"},
    "s1 with markers": Q | {"response": f"<|im_start|>think\n{WORK}\n<|im_start|>answer\n{END}"},
    "OpenThoughts": Q | {"response": f"<|begin_of_thought|>\n{WORK}\n<|end_of_thought|>\n<|begin_of_solution|>{END}"},
    "columns": Q | {"reasoning": WORK, "answer": END},
    "messages": {"messages": [{"role": "user", "content": "6*7?"}, {"role": "assistant", "content": TAGGED}]},
    "ShareGPT": {"conversations": [{"from": "human", "value": "6*7?"}, {"from": "gpt", "value": f"{WORK}\n\n{END}"}]},
    "LIMO": Q | {"solution": f"{WORK}\n\n{END}", "answer": "42"},
    "s1K": Q | {"solution": "42", "thinking_trajectories": [WORK], "attempt": END, "cot": None, "cot_type": "math"},
    "s1K-1.1": Q
    | {"solution": "42", "deepseek_thinking_trajectory": WORK, "deepseek_attempt": END, "gemini_attempt": "7"},
    "Z1": Q | {"response": f"{WORK}\n\n{END}", "token_num_qwen": 14},
}


@pytest.fixture(scope="module")
def policies():
    formats = {
        "chat": ChatFormat(tiny.tokenizer()),
        "opening": ChatFormat(tiny.tokenizer(tiny.TEMPLATE.replace("<a>", "<a><think>\n"))),
        "plain": ChatFormat(tiny.tokenizer(), "plain"),
        "own tags": ChatFormat(tiny.tokenizer(), delimiters=("[T]", "[/T]")),
    }
    return {name: Policy(tiny.model(), chat) for name, chat in formats.items()}


@pytest.fixture
def learnt(policies, tmp_path):
    def run(rows, student="chat", form="auto"):
        problems = load_problems(write(tmp_path / "in.jsonl", rows), need=["question", "response"])
        traces = Traces(policies[student], problems, 1000, form)
        return [policies[student].chat.decode(traces[n].completion) for n in range(len(traces))]

    return run


def test_many_traces_keep_their_order_when_threads_share_them(learnt, monkeypatch):
    monkeypatch.setattr("ponder.train.traces.AT_ONCE", 16)
    monkeypatch.setattr("ponder.models.container.spare_threads", lambda: 4)
    replies = [f"{n} " + "x" * (2000 if n % 7 == 3 else 1 + n * 37 % 500) for n in range(100)]
    assert learnt([Q | {"response": each} for each in replies]) == [f"{x}<end>" for x in replies if len(x) < 1000]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_becomes_every_students(learnt, name):
    rows = [FORMS[name]]
    assert learnt(rows, form="tagged") == [f"{TAGGED}<end>"]
    assert learnt(rows, form="plain") == [f"{WORK}\n\n{END}<end>"]
    assert learnt(rows, "opening") == [f"{WORK}\n</think>\n{END}<end>"]
    assert learnt(rows, "plain") == [f" <think>\n{WORK}\n</think> <answer>{END}</answer><eos>"]
    assert learnt(rows, "own tags", "tagged") == [f"[T]\n{WORK}\n[/T]\n{END}<end>"]


def test_auto_keeps_plain_data_plain_and_makes_a_mix_uniform(learnt):
    essay, code = "One.\n\nTwo.", "Loop over it.\n```python\npass\n```"
    assert learnt([Q | {"response": essay}]) == [f"{essay}<end>"]
    assert learnt([Q | {"response": each} for each in (TAGGED, essay, code)])[1:] == [
        f"<think>\n</think>\n{essay}<end>",
        "<think>\nLoop over it.\n</think>\n```python\npass\n```<end>",
    ]
    with pytest.raises(PonderError, match="opens thinking"):
        learnt([FORMS["pair"]], "opening", "plain")


def test_a_trace_of_one_paragraph_thinks_until_its_last_sentence(learnt):
    rows = [Q | {"response": "First 6*7=42. So \\boxed{42}.<|im_end|>"}]
    assert learnt(rows, form="tagged") == ["<think>\nFirst 6*7=42.\n</think>\nSo \\boxed{42}.<end>"]


def test_a_truncated_trace_does_not_teach_stopping(learnt):
    assert learnt([Q | {"response": "Six sev", "truncated": True}]) == ["Six sev"]
    assert learnt([Q | {"response": "Six sev", "truncated": "TRUE"}], form="tagged") == ["<think>\nSix sev"]

"""The built-in rewards, and functions written for TRL."""

import asyncio
import functools
import re

import numpy as np
import pytest

from ponder.core.errors import PonderError
from ponder.core.records import Problem, Reply, Score
from ponder.verify import Rewards

MESSAGES = [{"role": "user", "content": "What is 5 + 7?"}]
RIGHT = r"<think>5 + 7</think>\boxed{12}"


def reply(text=RIGHT, gold="12", columns=None, **state):
    return Reply(Problem("p", MESSAGES, gold, columns=columns or {}), text, **state)


def called_with(replies, **options):
    seen = {}

    def spy(**kwargs):
        seen.update(kwargs)
        return [0] * len(replies)

    Rewards([spy]).score(replies, **options)
    return seen


def test_format_never_outranks_correctness_and_is_logged_apart():
    tidy_wrong, untidy_right, both = Rewards().score([reply(r"<think></think>\boxed{11}"), reply("12"), reply()])
    assert tidy_wrong.reward < untidy_right.reward < both.reward
    assert tidy_wrong == Score(0.1, False, "11", {"accuracy": 0.0, "format": 1.0})


@pytest.mark.parametrize(
    "text",
    [
        r"\boxed{11}",
        r"Well. <think>a</think>\boxed{11}",
        r"<think>a</think><think>b</think>\boxed{11}",
        r"<think>a</think></think>\boxed{11}",
        r"<think>\boxed{12}",
        r"<think>12</think>",
        r"<think>a</think>\boxed{}",
        r"<think>a</think>\boxed{11 \text{ or } 12}",
        r"<think>a</think>\boxed{11} \boxed{12}",
        "<think>a</think><answer>answer here</answer>",
        "<think>a</think>This is hard.",
    ],
)
def test_hedges_empty_answers_and_stray_tags_earn_nothing(text):
    assert Rewards().score([reply(text)])[0].reward == 0


def test_pre_opened_and_self_opened_replies_score_alike():
    def has_tag(completions, **kwargs):
        return [completion[0]["content"].startswith("<think>") for completion in completions]

    a, b = Rewards(["accuracy", "format", has_tag]).score([reply(), reply(RIGHT.removeprefix("<think>"), opened=True)])
    assert a == b and set(a.parts.values()) == {1.0}


def test_an_unscorable_reply_has_no_reward():
    assert Rewards().score([reply(gold=None)])[0].reward is None
    assert Rewards([lambda **_: [None]]).score([reply()])[0] == Score(None, True, "12", {"<lambda>": None})
    assert Rewards(["accuracy", lambda **_: [2]]).score([reply(gold=None)])[0].reward == 2


def test_given_rewards_replace_the_built_ins_and_are_weighted():
    rewards = Rewards([lambda **_: [2], lambda **_: [None], lambda **_: np.array([3.0])], [0.5, 9, -1])
    assert rewards.names == ["<lambda>", "<lambda>_2", "<lambda>_3"] and not rewards.needs_gold
    assert rewards.score([reply()])[0].reward == -2
    assert rewards.score([]) == []


def test_functions_are_called_as_trl_calls_them():
    replies = [reply(columns={"level": 3, "answer": "#### 12"}, tokens=[4, 5]), reply()]
    seen = called_with(replies, step=2, max_steps=9)
    assert seen["prompts"] == [MESSAGES] * 2
    assert seen["completions"] == [[{"role": "assistant", "content": RIGHT}]] * 2
    assert seen["completion_ids"] == [[4, 5], []]
    assert (seen["level"], seen["answer"], seen["solution"]) == ([3, None], ["#### 12", "12"], ["12", "12"])
    assert (seen["trainer_state"].global_step, seen["trainer_state"].max_steps) == (2, 9)


@pytest.mark.parametrize(
    ("columns", "chat", "prompt"),
    [({"prompt": "Add."}, True, "Add."), ({"prompt": MESSAGES}, False, MESSAGES), ({}, False, "What is 5 + 7?")],
)
def test_completions_take_the_form_of_the_prompt(columns, chat, prompt):
    seen = called_with([reply(columns=columns)], chat=chat)
    assert seen["prompts"] == [prompt] and "prompt" not in seen
    assert isinstance(seen["completions"][0], type(prompt))


def test_async_functions_run_side_by_side_and_may_log():
    barrier = asyncio.Barrier(2)

    async def meet(value, log_metric, log_extra, **kwargs):
        await asyncio.wait_for(barrier.wait(), 60)
        log_metric("value", value)
        log_extra(f"column {value}", [value])
        return [value]

    rewards = Rewards([functools.partial(meet, 1), functools.partial(meet, 3)])
    for _ in range(2):
        assert rewards.score([reply()])[0].parts == {"meet": 1, "meet_2": 3}
    assert rewards.metrics == {"value": 2} and rewards.extras == {"column 1": [1], "column 3": [3]}


def test_a_file_is_loaded_once_and_can_import_its_neighbours(tmp_path):
    (tmp_path / "reward_neighbour.py").write_text("STEP = 1")
    (tmp_path / "my.py").write_text(
        "from reward_neighbour import STEP\ncalls = []\n"
        "def a(**_):\n    calls.append(STEP)\n    return [len(calls)]\nb = a"
    )
    rewards = Rewards([f"{tmp_path}/my.py:a", f"{tmp_path}/my.py:b"])
    assert list(rewards.score([reply()])[0].parts.values()) == [1, 2]


def test_trls_own_rewards_work_unchanged():
    trl = pytest.importorskip("trl.rewards")
    import torch

    specs = ["trl.rewards:accuracy_reward", "trl.rewards:think_format_reward", trl.get_soft_overlong_punishment(4, 2)]
    replies = [
        reply(rf"a</think>$\boxed{{{x}}}$", r"5\sqrt{6}", opened=True, tokens=[1] * 3) for x in (r"\sqrt{150}", 5)
    ]
    scores = Rewards([*specs, lambda **_: torch.ones(2)]).score(replies)
    assert [list(score.parts.values()) for score in scores] == [[1, 1, -0.5, 1], [0, 1, -0.5, 1]]


@pytest.mark.parametrize(
    ("specs", "weights", "cause"),
    [
        (["acuracy"], [], "Did you mean 'accuracy'"),
        (["absent.py:f"], [], "does not exist"),
        (["no_such_package:f"], [], "No module named"),
        (["math:sqr"], [], "Did you mean 'sqrt'"),
        (["math:pi"], [], "float"),
        (["format", "format"], [], "twice"),
        (["format"], [1, 2], "one each"),
        (["format"], [float("nan")], "finite"),
    ],
)
def test_a_bad_spec_is_refused_at_once(specs, weights, cause):
    with pytest.raises(PonderError, match=cause):
        Rewards(specs, weights)


def test_a_file_that_fails_to_import_is_named_with_its_line(tmp_path):
    (tmp_path / "broken.py").write_text("\n1 / 0")
    with pytest.raises(PonderError, match=r"ZeroDivisionError.*broken\.py, line 2"):
        Rewards([f"{tmp_path}/broken.py:f"])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda **_: 1 / 0, "ZeroDivisionError"),
        (lambda completions: [1], r"Add \*\*kwargs"),
        (lambda level, **_: [1], "called with: .*solution"),
        (lambda **_: [1, 2], "2 values for 1"),
        (lambda **_: 1.0, "list of numbers"),
        (lambda **_: ["good"], "list of numbers"),
        (lambda **_: [float("nan")], "nan"),
        (lambda **_: [float("inf")], "inf"),
    ],
)
def test_a_function_that_misbehaves_is_named_with_the_cause(function, cause):
    with pytest.raises(PonderError, match=f"<lambda>.*{cause}"):
        Rewards([function]).score([reply()])


def test_a_function_that_wants_messages_is_told_why_it_got_strings():
    with pytest.raises(PonderError, match="Completions are strings"):
        Rewards([lambda completions, **_: [len(completions[0][0]["content"])]]).score([reply()], chat=False)


@pytest.mark.parametrize(
    "use", [lambda c: c.lower(), lambda c: c + "a", lambda c: c["content"], lambda c: re.search("a", c), str.split, set]
)
def test_a_function_that_wants_strings_is_told_where_the_text_is(use):
    with pytest.raises(PonderError, match=r"its text in \[0\]\['content'\]"):
        Rewards([lambda completions, **_: [len(use(each)) for each in completions]]).score([reply()])


def test_a_factory_is_told_from_a_reward():
    with pytest.raises(PonderError, match="call it in a file"):
        Rewards([lambda limit: lambda **_: [limit]]).score([reply()])

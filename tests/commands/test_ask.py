import json

import pytest
from runs import REWARDS

import ponder
from ponder import PonderError


@pytest.fixture
def model(reasoner):
    return {"model": reasoner[0], "temperature": 0, "max_tokens": 12, "dtype": "float32", "device": "cpu"}


@pytest.fixture
def ask(cli, reasoner):
    return lambda *arguments, **options: cli("ask", "--model", reasoner[0], "--temperature", "0", *arguments, **options)


def test_thinking_is_streamed_and_the_answer_stands_apart(model):
    shown = []
    with ponder.Chat(**model) as chat:
        result = chat.say("4+3?", lambda part, text: shown.append((part, text)))
    assert (result["thinking"], result["response"], result["answer"]) == ("4 5 6 7", "#### 7", "7")
    assert shown == [*(("thinking", each) for each in "4 5 6 7"), *(("answer", each) for each in "#### 7")]
    assert (result["thinking_tokens"], result["total_tokens"], result["closed"]) == (7, 29, None)


def test_a_pipe_gets_the_answer_alone(ask):
    result = ask("4+3?")
    assert result.stdout == "#### 7\n"
    assert result.stderr.endswith("4 5 6 7\n[29 tokens, 7 of them thinking]\n")


def test_a_terminal_gets_the_thinking_dimmed(ask):
    result = ask("4+3?", env={"FORCE_COLOR": "1", "TERM": "xterm"})
    assert "\x1b[2m5\x1b[0m" in result.stderr
    assert result.stdout == "#### 7"


def test_a_budget_and_a_floor(ask):
    assert json.loads(ask("4+3?", "--budget", "3", "--json").stdout)["thinking"] == "4 5"
    floored = json.loads(ask("4+3?", "--budget", "30", "--min-thinking", "9", "--json").stdout)
    assert floored["thinking"].startswith("4 5 6 7 Wait")


@pytest.mark.parametrize(
    ("rule", "samples"),
    [({}, 4), ({"vote": "majority"}, 9), ({"vote": "weighted"}, 9), ({"scorer": f"{REWARDS}:shortest"}, 9)],
)
def test_a_vote_stops_once_it_is_settled(model, rule, samples):
    result = ponder.ask(question="4+3?", votes=9, **model, **rule)
    assert (result["votes"], result["total_tokens"]) == ([{"answer": "7", "count": samples}], 29 * samples)


def test_with_no_question_it_is_a_chat(ask):
    assert ask("--max-tokens", "9", input="4+3?\n\n1+3?\n").stderr.count("of them thinking") == 2
    assert ask("--json").exit_code == 2


def test_a_chat_remembers_answers_but_not_thinking_and_forgets_its_start_when_full(model, caplog):
    with ponder.Chat(**model, max_prompt_tokens=30) as chat:
        chat.say("4+3?")
        chat.say("1+3?")
        assert [each["content"] for each in chat.messages[:3]] == ["4+3?", "#### 7", "1+3?"]
        chat.say("2+3?")
        assert "4+3?" not in str(chat.messages)
        assert "forgotten" in caplog.text
        with pytest.raises(PonderError, match="--max-prompt-tokens"):
            chat.say("9" * 40)

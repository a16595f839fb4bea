import random
import re
from itertools import accumulate

import pytest
from scripted import Spelling, rambling, reciting, write

from ponder import PonderError
from ponder.core.records import Problem, Reply
from ponder.core.settings import Thinking
from ponder.thinking.budget import Budget, budgets_of, longest_reply
from ponder.thinking.loops import is_looping
from ponder.thinking.reader import Reader, split

PAIRS = [
    ("<think>", "</think>"),
    ("<|im_start|>think", "<|im_start|>answer"),
    ("[THINK]", "[/THINK]"),
    ("◁思▷", "◁/思▷"),
]
OPEN, CLOSE = ["<", "think", ">"], ["</", "think", ">"]


def cases(count):
    for seed in range(count):
        rng = random.Random(seed)
        opened = rng.random() < 0.4
        spelling = Spelling(rng.choice(PAIRS), opened, longest=rng.choice([1, 2, 3, 6]))
        tagged = opened or rng.random() < 0.7
        yield rng, spelling, tagged, rambling(spelling, seed, tagged)


def thinking_in(spelling, trace, window):
    """The oracle: from the finished text, the tokens that start inside thinking, less the forced line ends."""
    opener, closer = (re.escape(each.encode()) for each in spelling.delimiters)
    tokens = trace.tokens[:-1] if trace.stop == "eos" else trace.tokens
    starts = [0, *accumulate(len(spelling.piece(token)) for token in tokens)]
    first = (len(tokens) if trace.closed is None else trace.closed_at) if window else 0
    skipped = starts[trace.answer_at or first]
    lead = spelling.delimiters[0].encode() * (spelling.opens_thinking and not window)
    text = lead + spelling.text(tokens)[skipped:]
    shift = skipped - len(lead)
    spans = [match.span(1) for match in re.finditer(b"(?s)%s(.*?)(?:%s|\\Z)" % (opener, closer), text)]
    inside = [n for n in range(len(tokens)) if any(a <= starts[n] - shift < b for a, b in spans)]
    return first + sum(not (trace.forced[n] and re.match(b"\n" + closer, text[starts[n] - shift :])) for n in inside)


@pytest.mark.parametrize("style", ["auto", "forcing", "window"])
def test_budgets_hold_over_delimiters_and_token_splits(style):
    cuts = 0
    for rng, spelling, tagged, model in cases(400):
        window = style == "window" or (style == "auto" and not tagged)
        for most in (0, 1, rng.randint(2, 60)):
            budget = Budget(most, rng.choice([0, 0, rng.randint(0, most)]), style)
            [trace] = write(spelling, model, [budget])
            assert trace.thinking == thinking_in(spelling, trace, window) <= most
            assert len(trace.tokens) <= longest_reply(spelling, 20, budget)
            if trace.closed == "budget":
                cuts += 1
                kept = spelling.text(trace.tokens[: trace.closed_at])
                if spelling.longest == 1 or kept.isascii():
                    kept.decode()  # no character is left in part
                assert trace.thinking == most or not is_plain(spelling, model, budget)
            else:
                assert trace.thinking >= budget.least
    assert cuts > 600


def is_plain(spelling, model, budget):
    """Whether the text has no character of several bytes where the budget falls."""
    [longer] = write(spelling, model, [Budget(budget.most + 20, budget.least, budget.style)])
    return spelling.text(longer.tokens).isascii()


@pytest.mark.parametrize("style", ["auto", "forcing", "window"])
def test_a_sweep_equals_separate_runs(style):
    for rng, spelling, _, model in cases(300):
        least = rng.choice([0, rng.randint(0, 60)])
        budgets = [Budget(most, least, style) for most in sorted({0, 1, *rng.sample(range(80), 3)}, reverse=True)]
        assert write(spelling, model, budgets) == [write(spelling, model, [each])[0] for each in budgets]


def test_what_is_streamed_is_what_the_reply_ends_as():
    for rng, spelling, _, model in cases(400):
        if spelling.delimiters == PAIRS[0]:
            shown, most = [], rng.randint(0, 50)
            budget = Budget(most, rng.choice([0, most // 2]), "forcing")
            [trace] = write(spelling, model, [budget], 99, lambda *piece, shown=shown: shown.append(piece))
            reply = Reply(
                Problem("", []), spelling.text(trace.tokens).decode(errors="replace"), [], spelling.opens_thinking
            )
            streamed = (
                "".join(text for part, text in shown if part == kind).strip() for kind in ("thinking", "answer")
            )
            assert tuple(streamed) == split(reply)


def test_the_parser_gives_one_result_at_every_chunk_boundary():
    text = "<think>a < b </thin é</think>\nIt is <b>7</b>.</think><think>more</th".encode()
    for size in range(1, len(text) + 1):
        reader = Reader(PAIRS[0], False)
        for start in range(0, len(text), size):
            reader.feed(text[start : start + size], final=start + size >= len(text))
        parts = [("thinking", "a < b </thin é"), ("answer", "\nIt is <b>7</b>."), ("thinking", "more</th")]
        assert reader.parts(0, len(text)) == parts


CUE, HINT = "\n</think>\n\nThe answer is", "\n\nI overthought it, the final answer should be:\n\n"


@pytest.mark.parametrize(
    ("budget", "scripts", "text", "thinking", "closed"),
    [
        (Budget(2), [[*OPEN, "a", "b", *CLOSE, "7"]], "<think>ab</think>7", 2, None),
        (Budget(1), [[*OPEN, "a", "b", *CLOSE, "7"], [" 8"]], f"<think>a{CUE} 8", 1, "budget"),
        (Budget(0), [[*OPEN, "a"], [" 8"]], f"<think>{CUE} 8", 0, "budget"),
        (Budget(0), [[*OPEN, *CLOSE, "7"]], "<think></think>7", 0, None),
        (Budget(1), [[*OPEN, "a", "</", "b>"], [" 8"]], f"<think>a{CUE} 8", 1, "budget"),
        (Budget(9), [[*OPEN, "a"], [" 8"]], f"<think>a{CUE} 8", 1, "eos"),
        (Budget(9, closing=" So:"), [[*OPEN, "a\n"], [" 8"]], "<think>a\n</think> So: 8", 1, "eos"),
        (Budget(9, 3), [[*OPEN, "a\n", *CLOSE], ["b", *CLOSE, "7"]], "<think>a\nWaitb</think>7", 6, None),
        (Budget(9, 3), [[*OPEN, "a", ".</", "think>"], [*CLOSE, "7"]], "<think>a. Wait</think>7", 7, None),
        (Budget(1), [[*OPEN, "a", *CLOSE, *OPEN, "b"], [" 8"]], f"<think>a</think><think>{CUE} 8", 1, "budget"),
        (Budget(2), [["a", "b"]], "ab", 2, None),
        (Budget(2), [["a", "b", "c"], ["8"]], f"ab{HINT}8", 2, "budget"),
        (Budget(0), [["a"], ["8"]], f"{HINT}8", 0, "budget"),
        (Budget(4, style="window"), [[*OPEN, "a", "b"], ["8"]], f"<think>a\n</think>{HINT}8", 4, "budget"),
        (Budget(1, style="forcing"), [[], ["a", "b"], [" 8"]], f"<think>a{CUE} 8", 1, "budget"),
    ],
)
def test_cases(budget, scripts, text, thinking, closed):
    spelling = Spelling(longest=1)
    [trace] = write(spelling, reciting(spelling, *scripts), [budget], max_tokens=40)
    assert (spelling.text(trace.tokens).decode(), trace.thinking, trace.closed, trace.stop) == (
        text,
        thinking,
        closed,
        "eos",
    )


@pytest.mark.parametrize(("most", "kept"), [(1, "a"), (2, "a"), (3, "a"), (4, "a数"), (5, "a数")])
def test_a_cut_inside_a_character_leaves_all_of_it_out(most, kept):
    spelling = Spelling(opens_thinking=True, longest=1)
    tokens = spelling.continuation("a数学学")
    [trace] = write(spelling, lambda trace: 0 if trace.closed else tokens[len(trace.tokens)], [Budget(most)])
    assert spelling.text(trace.tokens).decode() == kept + CUE


@pytest.mark.parametrize("most", [0, 3, 50])
def test_the_answer_has_its_whole_allowance(most):
    spelling = Spelling(opens_thinking=True)
    [trace] = write(spelling, lambda trace: spelling.token(b"%d " % len(trace.tokens)), [Budget(most)], max_tokens=7)
    assert (trace.thinking, trace.stop, trace.forced[-8:]) == (most, "length", [True] + [False] * 7)


def test_a_stop_string_does_not_get_under_the_floor():
    spelling = Spelling(stop_text="</answer>", longest=9)
    [trace] = write(spelling, reciting(spelling, ["4", "</answer>"], ["a", "b", "</answer>"]), [Budget(9, 4)])
    assert (spelling.text(trace.tokens), trace.stop) == (b"4</answer> Waitab</answer>", "stop")


def test_a_stop_string_ends_only_an_answer():
    spelling = Spelling(stop_text="</answer>")
    scripts = [[*OPEN, "</answer>", "a", "b"], ["7", "</ans", "wer>", "User:"]]
    [trace] = write(spelling, reciting(spelling, *scripts), [Budget(2)])
    assert (spelling.text(trace.tokens), trace.stop) == (b"<think></answer>a\n</think> <answer>7</answer>", "stop")


@pytest.mark.parametrize("opened", [False, True])
def test_a_loop_is_closed_early(opened):
    spelling = Spelling(opens_thinking=opened)
    [trace] = write(spelling, lambda trace: spelling.token(b"%d " % (len(trace.tokens) % 30)), [Budget(5000)])
    assert trace.closed == "loop"
    assert 120 <= trace.thinking < 150


def test_only_long_exact_repetition_is_a_loop():
    rng = random.Random(0)
    start, passage = rng.choices(range(70000), k=300), rng.choices(range(70000), k=200)
    assert is_looping(start + passage * 4)
    assert is_looping(start + [5] * 100)
    assert not is_looping(start + passage * 3)
    assert not is_looping(start + [5] * 60)
    assert not is_looping([token for row in range(200) for token in (1, 2, 3, row)])


@pytest.mark.parametrize(("settings", "ceilings"), [({"min_thinking": 9}, [4, 8]), ({"thinking": "window"}, [])])
def test_a_setting_that_would_do_nothing_is_refused(settings, ceilings):
    with pytest.raises(PonderError, match="budget"):
        budgets_of(Thinking(**settings), ceilings)

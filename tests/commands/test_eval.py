import json
import shutil
import signal
import tomllib
from functools import partial

import pytest
import tiny
from runs import REWARDS, flags, process, rows

import ponder
from ponder import PonderError
from ponder.core.records import Problem, Reply, Trace
from ponder.engine import Engine
from ponder.models.chat import ChatFormat
from ponder.verify import judge


@pytest.fixture
def settings(reasoner, tmp_path):
    model, data = reasoner
    return {
        "model": model,
        "data": data,
        "out": tmp_path / "eval",
        "max_tokens": 12,
        "device": "cpu",
        "dtype": "float32",
    }


def figures(summary):
    return {name: value for name, value in summary.items() if name != "report"}


def replies(out):
    return {
        (row["id"], row["budget"], each["sample"]): each["response"]
        for row in rows(out, "samples")
        for each in row["samples"]
    }


def test_a_sweep_keeps_its_budgets_and_equals_separate_runs(settings, tmp_path):
    settings |= {"temperature": 0}
    summary = ponder.eval(**settings, budgets="0,1,4,64")
    assert json.loads((tmp_path / "eval/summary.json").read_text()) == summary
    results = summary["results"]
    assert [(each["budget"], each["forced"]) for each in results] == [(0, 1), (1, 1), (4, 1), (64, 0)]
    assert [each["thinking_tokens"] for each in results] == pytest.approx([0, 1, 4, 7.6])
    assert (results[-1]["accuracy"], summary["control"], summary["cheapest"]["budget"]) == (1, 1, 64)
    for result in results:
        assert ponder.eval(**settings | {"out": tmp_path / str(result["budget"])}, budget=result["budget"])[
            "results"
        ] == [result]


def test_more_samples_and_budgets_extend_a_run_and_nothing_is_written_twice(settings, tmp_path):
    settings |= {"temperature": 1.5}
    whole = ponder.eval(**settings | {"out": tmp_path / "whole"}, budgets=[2, 5, 9], samples=3)
    ponder.eval(**settings, budgets=[5], samples=2)
    first = (tmp_path / "eval/samples.jsonl").read_text()
    extended = ponder.eval(**settings, budgets=[2, 5, 9], samples=3)
    assert (tmp_path / "eval/samples.jsonl").read_text().startswith(first)
    assert sum(len(row["samples"]) for row in rows(tmp_path / "eval", "samples")) == 90
    assert replies(tmp_path / "eval") == replies(tmp_path / "whole")
    assert figures(extended) == figures(whole)


@pytest.mark.parametrize(
    "change",
    [
        {"budgets": [4]},
        {"budgets": []},
        {"samples": 1},
        {"temperature": 0},
        {"seed": 1},
        {"closing": "x"},
        {"max_tokens": 9},
        {"instruction": "Box it."},
    ],
)
def test_replies_made_under_other_settings_are_never_reused(settings, change):
    settings |= {"budgets": [4, 8], "samples": 2, "limit": 2}
    ponder.eval(**settings)
    with pytest.raises(PonderError, match="other settings"):
        ponder.eval(**settings | change)


def test_replies_of_other_weights_are_never_reused(settings, tmp_path):
    settings |= {"model": tiny.save(tmp_path / "model")}
    ponder.eval(**settings)
    shutil.rmtree(tmp_path / "model")
    tiny.save(tmp_path / "model", seed=1)
    with pytest.raises(PonderError, match="contents of --model have changed"):
        ponder.eval(**settings, samples=2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_it_resumes_after_a_kill(settings, number, tmp_path, monkeypatch):
    settings |= {"samples": 3, "budgets": "3,20", "scorer": f"{REWARDS}:shortest"}
    whole = ponder.eval(**settings | {"out": tmp_path / "whole"})
    monkeypatch.setenv("SIGNAL_AT_CALL", f"9:{number}")
    assert process("eval", *flags(settings)).returncode in (-number, 128 + number)
    monkeypatch.delenv("SIGNAL_AT_CALL")
    kept = len(replies(tmp_path / "eval"))
    assert 0 < kept < 60
    with (tmp_path / "eval/samples.jsonl").open("a") as file:
        file.write('{"set": "sums.jsonl", "pha')
    asked, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda self, sweeps, *a, **k: asked.extend(sweeps) or run(self, sweeps, *a, **k))
    resumed = ponder.eval(**settings)
    assert len(asked) == (60 - kept) / 2
    assert replies(tmp_path / "eval") == replies(tmp_path / "whole")
    assert resumed["cheapest"] == whole["cheapest"]
    assert {each["method"] for each in resumed["results"][0]["votes"]} == {"majority", "settled", "weighted", "best"}


def test_several_sets_get_their_own_figures_and_a_mean(cli, settings):
    arguments = [
        *flags(settings),
        "--data",
        "arithmetic,letter-count",
        "--limit",
        "6",
        "--budget",
        "20",
        "--temperature",
        "0",
    ]
    summary = json.loads(cli("eval", *arguments, "--json").stdout)
    assert list(summary["sets"]) == ["arithmetic", "letter-count", "sums.jsonl"]
    assert summary["results"][0]["accuracy"] == pytest.approx(
        sum(each["accuracy"] for [each] in summary["sets"].values()) / 3
    )
    assert "Mean of 3 sets: 18 problems" in cli("eval", *arguments).stdout


def test_it_ends_by_naming_the_cheapest_good_setting(cli, settings):
    last = cli("eval", *flags(settings), "--budgets", "0,32", "--samples", "2").stdout.splitlines()[-1]
    assert last.startswith("Cheapest setting that is not measurably worse than the best: budget 32, one sample")


def test_only_what_follows_a_windows_hint_is_graded():
    chat = ChatFormat(tiny.tokenizer())
    before = chat.continuation("Maybe \\boxed{3}\n\nI overthought it, the final answer should be:\n\n")
    trace = Trace([], before + chat.continuation("4"), stop="stop", answer_at=len(before))
    assert judge(chat.reply(Problem("", [], "4"), trace)).correct


@pytest.mark.parametrize(
    ("ending", "finished", "answer"),
    [
        (" 4.\n\nTo see why, we first add the", False, "4"),
        (" \\boxed{4}.\n</think>", True, "4"),
        (" 4.5. Indeed 3", False, "4.5"),
        (":\n4\nbecause 3", False, "4"),
        (" 4", False, None),
        (" 4 or 5. Let me", False, None),
        (" found by first taking the 3 apples that Ada has and adding 4 more. Then", False, None),
        (" 3. No.\n</think>\nIt is 4.", True, "4"),
    ],
)
def test_a_forced_answer_stands_though_the_reply_runs_on(ending, finished, answer):
    text = f"<think>2 and\n</think>\n\nThe answer is{ending}"
    assert judge(Reply(Problem("", [], "4"), text, finished=finished, urged=True)).answer == answer


def test_a_mistyped_extension_can_be_taken_back(settings, monkeypatch):
    finished = ponder.eval(**settings, samples=2, budget=9)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "draw", lambda *_: signal.raise_signal(signal.SIGINT))
        ponder.eval(**settings, samples=80, budgets="9,90")
    assert ponder.eval(**settings, samples=2, budget=9) == finished


def test_a_new_scorer_scores_the_stored_replies(settings, tmp_path):
    ponder.eval(**settings, samples=2, scorer=lambda completions, **_: [1.0] * len(completions))
    before = replies(tmp_path / "eval")
    ponder.eval(**settings, samples=2, scorer=f"{REWARDS}:shortest")
    samples = [each for row in rows(tmp_path / "eval", "samples") for each in row["samples"]]
    assert [each["score"] for each in samples] == [-each["completion_tokens"] for each in samples]
    assert replies(tmp_path / "eval") == before


def test_stored_scores_follow_a_scorer_whose_code_is_the_same(settings, tmp_path):
    def constant(completions, value, **_):
        return [value] * len(completions)

    for value in (1.0, 2.0, None):
        ponder.eval(**settings, samples=2, scorer=value and partial(constant, value=value))
        assert {each["score"] for row in rows(tmp_path / "eval", "samples") for each in row["samples"]} == {value}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extension": "</think>", "budget": 9}, "cannot hold a delimiter"),
        ({"delimiters": "<a>"}, "OPEN,CLOSE"),
        ({"delimiters": "|,|"}, "OPEN,CLOSE"),
        ({"tokenizer": "x"}, "Give --url"),
        ({"budgets": "8,-1"}, "--budgets cannot be '-1'"),
        ({"budget": 5000}, "lower --max-tokens or the budget"),
    ],
)
def test_mistakes(settings, change, message):
    with pytest.raises(PonderError, match=message):
        ponder.eval(**settings, **change)


def test_grpo_draws_a_budget_for_each_group_and_grades_what_overruns(reasoner, tmp_path):
    model, data = reasoner
    settings = {"steps": 3, "prompts_per_step": 4, "max_tokens": 8, "reward": f"{REWARDS}:parity", "dtype": "float32"}
    summary = ponder.grpo(model=model, data=data, out=tmp_path, budgets="2,30", closing="#### ", **settings)
    groups = [row for row in rows(tmp_path, "samples") if row["phase"] == "train"]
    assert {row["budget"] for row in groups} == {2, 30}
    assert all(each["thinking_tokens"] <= row["budget"] for row in groups for each in row["samples"])
    cut = [each for row in groups if row["budget"] == 2 for each in row["samples"] if each["closed"]]
    assert sum(each["answer"] is not None for each in cut) > 0.6 * len(cut) > 0
    assert max(row["sampler_gap"] or 0 for row in rows(tmp_path, "metrics")) < 1e-4
    assert summary["evaluations"][0]["budget"] == 30
    with pytest.raises(PonderError, match="--budgets"):
        ponder.grpo(model=model, data=data, out=tmp_path, budgets="2,8,30", closing="#### ", **settings)


def test_grade_gives_the_same_statistics_as_eval(settings, tmp_path):
    [result] = ponder.eval(**settings, samples=4, temperature=1.5, budget=30, thinking="forcing")["results"]
    lines = [
        {
            "question": row["messages"][0]["content"],
            "answer": row["gold"],
            "response": each["response"] * (each["stop"] == "eos"),
        }
        for row in rows(tmp_path / "eval", "samples")
        for each in row["samples"]
    ]
    (tmp_path / "replies.json").write_text(json.dumps(lines))
    graded = ponder.grade(file=tmp_path / "replies.json")
    assert 0 < graded["accuracy"] < 1
    for name in ("accuracy", "ci_low", "ci_high", "problems", "samples"):
        assert graded[name] == pytest.approx(result[name])
    for name in ("pass_at", "votes"):
        ours = [each["accuracy"] for each in result[name] if each["method"] != "weighted"]
        assert [each["accuracy"] for each in graded[name]] == pytest.approx(ours)


def test_what_other_ranks_left_is_kept_once_and_guards_the_folder(reasoner, tmp_path, caplog):
    settings = {"model": reasoner[0], "data": reasoner[1], "out": tmp_path / "run", "device": "cpu", "max_tokens": 30}
    summary = ponder.eval(**settings)
    log = tmp_path / "run/samples.jsonl"
    lines = log.read_text().splitlines(keepends=True)
    (tmp_path / "run/summary.json").unlink()
    log.write_text("")
    log.with_name("samples.rank-1.jsonl").write_text("".join(lines[:4]) + lines[4][:9])
    with pytest.raises(ponder.PonderError, match="--seed: was 0"):
        ponder.eval(**settings, seed=1)
    log.with_name("samples.rank-2.jsonl").write_text("".join(lines[2:7]))  # as if a merge had been cut short
    with caplog.at_level("INFO", "ponder"):
        assert ponder.eval(**settings) == summary
    assert "Keeping 7 replies, and writing 3 more." in caplog.text
    assert len(log.read_text().splitlines()) == 10


@pytest.mark.parametrize(("context", "expected"), [(128, 64), (1024, 256)])
@pytest.mark.parametrize("command", ["eval", "grpo", "sft"])
def test_the_default_reply_leaves_half_of_a_short_context_to_the_prompt(command, context, expected, sums, tmp_path):
    model = tiny.save(tmp_path / "model", max_position_embeddings=context)
    small = {"eval": {"limit": 1}, "grpo": {"steps": 1, "group_size": 2, "no_eval": True}, "sft": {"steps": 1}}
    getattr(ponder, command)(model=model, data=sums, out=tmp_path / "run", device="cpu", **small[command])
    assert tomllib.loads((tmp_path / "run/config.toml").read_text())["max_tokens"] == expected

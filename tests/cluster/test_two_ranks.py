"""Two real processes over gloo, against one."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tiny
import torch
from runs import REWARDS, SMALL, assert_alike, rows, write_sums
from transformers import AutoModelForCausalLM

import ponder
from benchmarks.sharding import measured

CPU = {"device": "cpu", "dtype": "float32"}
GRPO = SMALL | {"steps": 3}  # 3 problems a step, of 9
SFT = CPU | {"steps": 3, "batch_size": 5, "lr": 1e-3, "max_tokens": 6, "schedule": "constant"}
TRAINING = {
    "grpo": ("grpo", GRPO | {"kl": 0.1, "refresh_every": 2, "batch_tokens": 24, "budgets": [0, 4], "max_tokens": 3}),
    "equal-rewards": ("grpo", GRPO | {"steps": 6, "prompts_per_step": 2, "reward": f"{REWARDS}:seldom"}),
    "one-problem": ("grpo", GRPO | {"prompts_per_step": 1, "model": "experts"}),
    "lora": ("grpo", GRPO | {"lora": 1, "kl": 0.1, "recompute": "layers", "model": "qwen2"}),  # some shards are empty
    # Its sequences have 59 to 63 tokens, so at times one rank recomputes and the other does not.
    "long-ones": ("grpo", GRPO | {"budgets": [0, 4], "max_tokens": 3, "recompute": "layers", "recompute_above": 60}),
    "ppo": ("grpo", GRPO | {"algorithm": "ppo", "minibatches": 2}),
    "gspo": (
        "grpo",
        GRPO | {"algorithm": "gspo", "resample": 1, "normaliser": "tokens", "clip": 0.2, "clip_high": 0.2},
    ),
    "sft": ("sft", SFT | {"model": "qwen2", "batch_tokens": 40, "recompute": "cheap"}),
    "sft-lora": ("sft", SFT | {"lora": 4}),
    "expert-lora": ("sft", SFT | {"lora": 4, "model": "experts"}),
    "one-trace": ("sft", SFT | {"batch_size": 1, "model": "hybrid", "freeze_embeddings": True}),
}
WAYS = ["replicated", "sharded"]
EVAL = CPU | {"samples": 3, "budgets": [0, 5], "max_tokens": 4}
LARGER = {"steps": 1, "no_eval": True, "model": "wide"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for name in ("llama", "qwen2", "experts", "hybrid"):
        tiny.save(folder / name, name)
    tiny.save(folder / "wide", hidden_size=128, intermediate_size=512, initializer_range=0.02)
    write_sums(folder / "sums.jsonl", 11)
    for rank in (0, 1):
        write_sums(folder / f"sums-{rank}.jsonl", 11 + rank)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("ponder.reports.page.draw", lambda chart, kind: b"<svg></svg>")
        yield folder


def filled(settings, out):
    return {"model": "llama", "data": "sums.jsonl", "out": out} | settings


def alone(command, settings, out):
    return getattr(ponder, command)(**filled(settings, out))


@pytest.fixture(scope="module")
def results(folder):
    """What each job gave on each rank."""
    jobs = {f"{name}-{way}": (job[0], job[1] | {"parallel": way}) for name, job in TRAINING.items() for way in WAYS}
    for way in WAYS:
        resumable = TRAINING["grpo"][1] | {"parallel": way}
        alone("grpo", resumable | {"steps": 1}, f"up-{way}")
        jobs |= {f"up-{way}": ("grpo", resumable), f"down-{way}": ("grpo", resumable | {"steps": 1})}
        jobs[f"broken-{way}"] = "grpo", GRPO | {"parallel": way, "reward": f"{REWARDS}:broken_on_rank_1"}
        jobs[f"half-{way}"] = "sft", SFT | {"parallel": way, "dtype": "bfloat16"}
    alone("eval", EVAL | {"samples": 1, "budgets": [5]}, "extended")
    jobs |= dict.fromkeys(("eval", "extended"), ("eval", EVAL))
    jobs["few"] = "eval", EVAL | {"limit": 1}
    jobs["traces.jsonl"] = "sample", CPU | {"samples": 2, "max_tokens": 6}
    jobs["memory"] = "grpo", GRPO | LARGER | {"parallel": "sharded"}
    jobs["memory-lora"] = "sft", SFT | LARGER | {"parallel": "sharded", "lora": 8}
    jobs["unshared-RANK"] = "grpo", GRPO
    jobs["other-data"] = "grpo", GRPO | {"data": "sums-RANK.jsonl"}
    jobs["other-pace"] = "grpo", GRPO | {"eval_every": "1RANK"}
    jobs["starved"] = "grpo", GRPO | {"reward": "accuracy", "patience": 1}
    listed = {name: (command, filled(settings, name)) for name, (command, settings) in jobs.items()}
    (folder / "jobs.json").write_text(json.dumps(listed))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    here = Path(__file__)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(here.parents[2]), *sys.path])}
    subprocess.run([*launcher, here.with_name("jobs.py"), "jobs.json"], env=environment, check=True, timeout=600)
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", TRAINING)
def test_training_gives_the_samples_and_the_weights_of_one_process(results, name, way):
    alone(*TRAINING[name], name)
    assert results[0][f"{name}-{way}"] == results[1][f"{name}-{way}"]
    assert tomllib.loads(Path(f"{name}-{way}/config.toml").read_text())["parallel"] == way
    assert_alike(f"{name}-{way}", name)


def test_those_steps_include_ones_in_which_one_group_teaches_and_ones_in_which_none_does(results):
    assert {0, 0.5} <= {row["teaching_groups"] for row in rows("equal-rewards-sharded", "metrics")}


@pytest.mark.parametrize("way", WAYS)
def test_a_run_moves_from_one_rank_to_two_and_from_two_to_one(results, way):
    settings = TRAINING["grpo"][1]
    alone("grpo", settings | {"steps": 1}, "in-two-goes")
    for out in (f"down-{way}", "in-two-goes"):
        alone("grpo", settings, out)
    assert_alike(f"up-{way}", "in-two-goes")
    assert_alike(f"down-{way}", "in-two-goes")
    shutil.rmtree("in-two-goes")


@pytest.mark.parametrize("way", WAYS)
def test_bfloat16_trains_as_it_does_alone_and_the_model_is_an_ordinary_one(results, way):
    alone("sft", SFT | {"dtype": "bfloat16"}, "half")
    for name in ("loss", "grad_norm"):
        got, want = ([row[name] for row in rows(out, "metrics")] for out in (f"half-{way}", "half"))
        assert got == pytest.approx(want, rel=0.02)
    assert AutoModelForCausalLM.from_pretrained(f"half-{way}/model").dtype == torch.bfloat16


@pytest.mark.parametrize(("name", "changes"), [("eval", {}), ("extended", {}), ("few", {"limit": 1})])
def test_an_evaluation_has_the_samples_of_one_process_once_each(results, name, changes):
    def samples(out):
        found = [(row, each) for row in rows(out, "samples") for each in row["samples"]]
        return sorted((row["id"], row["budget"], each["sample"], each["token_ids"]) for row, each in found)

    summary = alone("eval", EVAL | changes, f"{name}-alone")
    assert samples(name) == samples(f"{name}-alone")
    assert len(samples(name)) == changes.get("limit", 11) * 2 * 3
    assert [each["total_tokens"] for each in results[1][name]["results"]] == [
        each["total_tokens"] for each in summary["results"]
    ]
    assert not list(Path(name).glob("*rank*"))


def test_sampling_writes_the_file_of_one_process(results):
    summary = alone("sample", CPU | {"samples": 2, "max_tokens": 6}, "alone.jsonl")
    assert Path("traces.jsonl").read_bytes() == Path("alone.jsonl").read_bytes()
    assert results[0]["traces.jsonl"]["new_tokens"] == summary["new_tokens"]


@pytest.mark.parametrize(("name", "job"), [("memory", ("grpo", GRPO)), ("memory-lora", ("sft", SFT | {"lora": 8}))])
def test_a_shard_of_two_is_at_most_55_percent(results, name, job):
    with measured() as whole:
        alone(job[0], job[1] | LARGER, f"{name}-alone")
    assert 0.45 < results[0][name]["memory"]["learning"] / whole["learning"] <= 0.55


@pytest.mark.parametrize("way", WAYS)
def test_a_reward_that_fails_on_one_rank_stops_both_and_loses_no_step(results, way):
    assert all("ZeroDivisionError" in each[f"broken-{way}"] for each in results)
    assert [path.name for path in Path(f"broken-{way}/checkpoints").iterdir()] == ["step-2"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("unshared-RANK", "Rank 1 cannot see"),
        ("other-data", "Rank 1 has another --data than rank 0"),
        ("other-pace", "Rank 1 has another --eval-every than rank 0"),
        ("starved", "nothing to learn from"),
    ],
)
def test_every_rank_is_told_why_a_job_cannot_go_on(results, name, message):
    assert all(message in each[name] for each in results)

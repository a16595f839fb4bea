"""Whole commands on a GPU. Without one they run on the CPU, which keeps these tests themselves in order."""

import gc
import weakref
from statistics import fmean

import pytest
import tiny
import torch
from runs import REWARDS, SMALL, rows

import ponder
from ponder.commands import planning, setup
from ponder.core.run import read_toml

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Wide enough for every kernel."""
    shape = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "initializer_range": 0.1}
    return tiny.save(tmp_path_factory.mktemp("wide"), "qwen2", **shape)


@pytest.mark.parametrize(
    "changes",
    [{}, {"lora": 8}, {"lora": 8, "recompute": "layers"}, {"lora": 8, "quantize": True}],
    ids=str,
)
def test_grpo_learns_in_bfloat16_on_the_fast_paths(changes, model, sums, tmp_path, caplog):
    if "quantize" in changes:
        pytest.importorskip("bitsandbytes")
    settings = {"reward": f"{REWARDS}:low_tokens", "steps": 30, "group_size": 32, "lr": 1e-2, "dtype": "bfloat16"}
    ponder.grpo(model=model, data=sums, out=tmp_path / "run", **(SMALL | settings | changes | {"device": DEVICE}))
    metrics = rows(tmp_path / "run", "metrics")
    assert metrics[0]["reward"] < 0.6 < 0.75 < fmean(row["reward"] for row in metrics[-3:])
    assert max(row["sampler_gap"] or 0 for row in metrics) < 0.03
    assert "slower" not in caplog.text


@pytest.mark.parametrize("changes", [{}, {"lora": 4}], ids=str)
def test_a_run_that_moves_between_devices_has_the_losses_of_one_that_stays(changes, model, sums, tmp_path):
    settings = {"model": model, "data": sums, "lr": 1e-3, "schedule": "constant", "dtype": "float32", **changes}
    ponder.sft(**settings, out=tmp_path / "stays", steps=6, device="cpu")
    for steps, device in (2, DEVICE), (4, "cpu"), (6, DEVICE):
        ponder.sft(**settings, out=tmp_path / "moves", steps=steps, device=device)
    got, want = ([row["loss"] for row in rows(tmp_path / name, "metrics")] for name in ("moves", "stays"))
    assert got == pytest.approx(want, rel=1e-3)


def machine(monkeypatch, dtype, size):
    monkeypatch.setattr(setup, "choose_dtype", lambda device: dtype)
    monkeypatch.setattr(setup, "SIZES", dict.fromkeys(setup.SIZES, (size, size)))
    monkeypatch.setattr(setup, "MAX_TOKENS", (size, size))


@pytest.mark.parametrize(
    ("command", "out", "more"),
    [("grpo", "run", "steps"), ("sft", "run", "steps"), ("eval", "run", "samples"), ("sample", "a.jsonl", "samples")],
)
def test_a_run_keeps_the_defaults_of_its_first_machine(command, out, more, model, sums, tmp_path, monkeypatch):
    for count, (dtype, size) in enumerate([("bfloat16", 3), ("float32", 4), ("float32", 5)], 1):
        machine(monkeypatch, dtype, size)
        getattr(ponder, command)(model=model, data=sums, out=tmp_path / out, **{more: count})
    config = read_toml(*tmp_path.glob("*run/config.toml"))
    assert (config[more], config["dtype"]) == (3, "bfloat16")
    assert (config.get("eval_limit", 3), config.get("prompts_per_step", 3)) == (3, 3)


def test_repeating_a_default_does_not_lose_it(model, sums, tmp_path, monkeypatch):
    machine(monkeypatch, "bfloat16", 3)
    ponder.eval(model=model, data=sums, out=tmp_path / "run")
    ponder.eval(model=model, data=sums, out=tmp_path / "run", dtype="bfloat16", max_tokens=3)
    machine(monkeypatch, "float32", 4)
    ponder.eval(model=model, data=sums, out=tmp_path / "run", samples=2)
    assert read_toml(tmp_path / "run/config.toml")["max_tokens"] == 3


def test_a_comparison_names_the_defaults_that_differ(model, sums, tmp_path, monkeypatch, caplog):
    for name, size in ("a", 3), ("b", 4):
        machine(monkeypatch, "float32", size)
        ponder.eval(model=model, data=sums, out=tmp_path / name)
    caplog.clear()
    ponder.report(runs=[tmp_path / "a", tmp_path / "b"], out=tmp_path / "both.html")
    assert caplog.messages == ["By default b had --max-tokens 4, and a had 3."]


def test_memory_is_planned_anew_on_another_device(model, sums, tmp_path, monkeypatch):
    for steps, (device, largest, planned) in enumerate([("cpu", 600, 600), ("cpu", 700, 600), ("cpu:0", 800, 800)], 1):
        monkeypatch.setattr(planning, "LARGEST_BATCH", (largest, largest))
        ponder.sft(model=model, data=sums, out=tmp_path / "run", steps=steps, device=device)
        assert read_toml(tmp_path / "run/config.toml")["batch_tokens"] == planned


def test_a_job_leaves_no_weights_on_a_gpu(model, sums, tmp_path, monkeypatch, request):
    weights, load = [], setup.load_policy

    def noted(*arguments, **options):
        policy = load(*arguments, **options)
        weights.extend(map(weakref.ref, policy.model.parameters()))
        return policy

    monkeypatch.setattr(setup, "load_policy", noted)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(list(tmp_path.glob("run/summary.json"))))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    gc.disable()
    request.addfinalizer(gc.enable)
    ponder.sft(model=model, data=sums, out=tmp_path / "run", steps=1, device=DEVICE)
    assert weights
    assert not any(each() is not None for each in weights)


def test_a_setting_that_was_given_is_not_taken_for_a_default(model, sums, tmp_path, monkeypatch):
    machine(monkeypatch, "bfloat16", 3)
    ponder.eval(model=model, data=sums, out=tmp_path / "run", dtype="float32")
    with pytest.raises(ponder.PonderError, match="--dtype: was 'float32', now 'bfloat16'"):
        ponder.eval(model=model, data=sums, out=tmp_path / "run")


def test_a_run_that_never_took_a_step_takes_the_new_machines_defaults(model, sums, tmp_path, monkeypatch):
    machine(monkeypatch, "bfloat16", 3)
    with pytest.raises(ponder.PonderError, match="ZeroDivisionError"):
        ponder.grpo(model=model, data=sums, out=tmp_path / "run", no_eval=True, reward=lambda **_: 1 / 0)
    machine(monkeypatch, "float32", 4)
    ponder.grpo(model=model, data=sums, out=tmp_path / "run", no_eval=True, steps=1)
    config = read_toml(tmp_path / "run/config.toml")
    assert (config["dtype"], config["max_tokens"]) == ("float32", 4)


def test_a_sweep_of_budgets_has_the_replies_of_separate_runs_on_the_cpu(reasoner, tmp_path):
    def replies(name, **settings):
        ponder.eval(model=reasoner[0], data=reasoner[1], out=tmp_path / name, samples=3, dtype="float32", **settings)
        stored = rows(tmp_path / name, "samples")
        return {(row["id"], row["budget"], s["sample"]): s["response"] for row in stored for s in row["samples"]}

    apart = replies("short", budget=3, device="cpu") | replies("long", budget=20, device="cpu")
    assert len(apart) == 60
    assert replies("sweep", budgets="3,20", device=DEVICE) == apart

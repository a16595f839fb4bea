import json
import tomllib
from importlib.metadata import version

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM
from runs import REWARDS, SMALL, rows
from transformers import AutoModelForCausalLM, AutoTokenizer

import ponder
from ponder.train.optimiser import Optimiser
from ponder.train.passes import Passes


@pytest.fixture
def grpo(tiny_model, sums, tmp_path):
    def run(out="run", **changes):
        return ponder.grpo(**({"model": tiny_model, "data": sums, "out": tmp_path / out} | SMALL | changes))

    return run


@pytest.mark.parametrize(
    "changes",
    [{}, {"lora": 8, "lr": 2e-2}, {"dtype": "bfloat16"}, {"kl": 0.01, "updates": 2}, {"model": "hybrid"}],
    ids=str,
)
def test_a_random_model_learns_what_is_rewarded(grpo, changes, tmp_path):
    if "model" in changes:
        changes = {"model": tiny.save(tmp_path / "hybrid", "hybrid")}
    grpo(**({"reward": f"{REWARDS}:low_tokens", "steps": 25, "group_size": 16, "lr": 1e-2} | changes))
    rewards = [row["reward"] for row in rows(tmp_path / "run", "metrics")]
    assert rewards[0] < 0.6
    assert sum(rewards[-3:]) / 3 > 0.75


def test_the_run_folder_holds_the_whole_run(grpo, tmp_path):
    summary, out = grpo(eval_every=3), tmp_path / "run"
    assert json.loads((out / "summary.json").read_text()) == summary
    assert [result["step"] for result in summary["evaluations"]] == [0, 3, 4]
    config = tomllib.loads((out / "config.toml").read_text())
    assert (config["dtype"], config["group_size"], config["run"]["format"]) == ("float32", 4, 2)
    assert config["run"]["versions"]["torch"] == version("torch")

    samples = rows(out, "samples")
    for row in rows(out, "metrics"):
        step = [s for g in samples if (g["phase"], g["step"]) == ("train", row["step"]) for s in g["samples"]]
        assert len(step) == 12
        assert row["reward"] == pytest.approx(sum(sample["reward"] for sample in step) / 12)
        assert row["completion_tokens"] == pytest.approx(sum(len(sample["token_ids"]) for sample in step) / 12)
        assert row["seconds"] > 0
    ids = {phase: {group["id"] for group in samples if group["phase"] == phase} for phase in ("train", "eval")}
    assert (len(ids["train"]), len(ids["eval"]), len(ids["train"] | ids["eval"])) == (8, 2, 10)


@pytest.mark.parametrize("lora", [0, 4])
def test_transformers_or_peft_alone_load_the_trained_policy(grpo, lora, tmp_path, monkeypatch):
    from ponder.models.policy import Policy

    trained, save = [], Policy.save
    monkeypatch.setattr(Policy, "save", lambda self, folder: (trained.append(self), save(self, folder)))
    path = grpo(lora=lora, lr=1e-2, template="plain")["model"]
    model = (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained(path)
    [policy], messages = trained, [{"role": "user", "content": "1+1?"}]
    ids = AutoTokenizer.from_pretrained(path).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids == policy.chat.prompt(messages)
    logits = model(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(logits, policy.head(policy.states([ids])[0]), atol=1e-4, rtol=0)
    assert (logits - tiny.model()(torch.tensor([ids])).logits[0]).abs().max() > 0.1


@pytest.mark.parametrize("lora", [0, 4])
def test_kl_starts_at_zero_when_continuing_an_adapter_even_with_dropout(grpo, lora, tmp_path):
    grpo("first", model=tiny.save(tmp_path / "base", attention_dropout=0.5), lora=4, lr=1e-2)
    grpo(model=tmp_path / "first", lora=lora, kl=0.1)
    kl = [row["kl"] for row in rows(tmp_path / "run", "metrics")]
    assert kl[0] < 1e-9
    assert kl[-1] > 1e-5
    assert (tmp_path / "run/model/adapter_config.json").exists() == bool(lora)


@pytest.mark.parametrize(("changes", "passes"), [({}, 1), ({"updates": 3}, 3), ({"kl": 0.1}, 2)])
def test_no_pass_is_run_for_nothing(grpo, changes, passes, monkeypatch):
    calls, run = [], Passes.run
    monkeypatch.setattr(Passes, "run", lambda *args, **kwargs: calls.append(1) or run(*args, **kwargs))
    grpo(steps=1, **changes)
    assert len(calls) == passes


def test_the_longest_sequence_is_tried_before_any_step(grpo, monkeypatch, tmp_path):
    def run(self, examples, *_):
        raise torch.OutOfMemoryError("CUDA out of memory") if len(examples[0].tokens) >= 500 else AssertionError

    monkeypatch.setattr(Passes, "run", run)
    with pytest.raises(ponder.PonderError, match="ran out of memory"):
        grpo(max_tokens=500, batch_tokens=100)
    assert rows(tmp_path / "run", "samples") == []


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"reward": []}, "cut off at 6 tokens. Raise --max-tokens"),
        ({"reward": lambda completions, **_: [None] * len(completions)}, "No reply could be scored"),
        ({"mask_truncated": True, "max_tokens": 1, "top_k": 3}, "Raise --max-tokens"),
    ],
)
def test_a_run_that_cannot_learn_stops_early_and_says_why(grpo, changes, advice, tmp_path, caplog):
    with pytest.raises(ponder.PonderError, match=f"Stopped at step 3.*{advice}"):
        grpo(steps=50, patience=3, **changes)
    assert "hit the length cap" in caplog.text
    assert [row["grad_norm"] for row in rows(tmp_path / "run", "metrics")] == [None] * 3


def test_a_reward_that_has_risen_to_its_top_ends_the_run_well(grpo):
    def saturating(completions, trainer_state, **_):
        return [int(trainer_state.global_step > 1 or index % 2) for index in range(len(completions))]

    summary = grpo(reward=saturating, steps=50, patience=3)
    assert (summary["steps"], summary["updated_steps"], summary["evaluations"][-1]["step"]) == (5, 2, 5)
    assert "rose to 1" in summary["stopped"]


def test_columns_may_describe_the_training_data_alone(grpo, sums, tmp_path):
    (tmp_path / "odd.csv").write_text("Task,Key\n50+1?,51\n")
    summary = grpo(data=tmp_path / "odd.csv", columns="question=Task,answer=Key", eval_data=sums)
    assert summary["evaluations"][0]["problems"] == 10


def test_a_stale_sampler_stops_the_run(grpo, monkeypatch):
    from ponder.engine import Engine

    generate, stale = Engine.generate, Engine(tiny.policy(seed=1))
    monkeypatch.setattr(Engine, "generate", lambda self, *args, **kwargs: generate(stale, *args, **kwargs))
    with pytest.raises(ponder.PonderError, match="sampler and the trainer disagree"):
        grpo(steps=9)


def test_bad_updates_are_skipped_and_counted(grpo, monkeypatch, tmp_path):
    update = Optimiser.update

    def poisoned(self, lr):
        next(iter(self.masters.values())).grad.fill_(torch.nan)
        return update(self, lr)

    monkeypatch.setattr(Optimiser, "update", poisoned)
    with pytest.raises(ponder.PonderError, match="not finite"):
        grpo(steps=9)
    assert json.loads((tmp_path / "run/summary.json").read_text())["skipped_updates"] == 3
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    torch.testing.assert_close(saved.state_dict(), tiny.model().state_dict())


def test_resampling_replaces_idle_groups_within_its_bound(grpo, tmp_path):
    def one_problem(answer, **_):
        return [index % 2 if gold == "5" else 0 for index, gold in enumerate(answer)]

    grpo("plain", reward=one_problem, no_eval=True, steps=10)
    grpo("more", reward=one_problem, no_eval=True, steps=10, resample=2)
    taught = [sum(row["teaching_replies"] for row in rows(tmp_path / out, "metrics")) for out in ("plain", "more")]
    assert taught == [3 * 4, 9 * 4]
    assert len(rows(tmp_path / "more", "samples")) == 10 * 3 * 3


def test_held_out_problems_are_not_trained_on(grpo, sums, tmp_path):
    (tmp_path / "held.csv").write_text("question,answer\n3+1?,4\n99+1?,100\n")
    assert grpo(eval_data=tmp_path / "held.csv")["problems"] == 9
    trained = {group["gold"] for group in rows(tmp_path / "run", "samples") if group["phase"] == "train"}
    assert trained == {str(n) for n in range(1, 11)} - {"4"}


def test_metrics_reach_tensorboard_and_wandb(grpo, tmp_path, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logged, log = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda self, data: (logged.append(data), log(self, data)))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    grpo(track="tensorboard,wandb")
    expected = [row["reward"] for row in rows(tmp_path / "run", "metrics")]
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [event.value for event in events.Scalars("reward")] == pytest.approx(expected)
    assert [event.step for event in events.Scalars("eval/accuracy")] == [0, 4]
    assert [data["reward"] for data in logged if "reward" in data] == expected


def test_a_real_model_trains_on_a_built_in_task(tmp_path):
    settings = SMALL | {"steps": 1, "prompts_per_step": 2, "lora": 4, "eval_limit": 2}
    summary = ponder.grpo(model=tiny.REAL, data="word-problems", out=tmp_path, **settings)
    assert summary["last_step"]["grad_norm"] > 0
    assert summary["last_step"]["sampler_gap"] < 1e-3

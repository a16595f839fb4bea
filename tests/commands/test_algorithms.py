"""Each algorithm through the command, and rewards that depend on the source."""

import pytest
import tiny
import torch
from files import write
from mock_server import serving
from runs import SMALL, outcome, rows
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

import ponder
from ponder import PonderError
from ponder.core.algorithms import PRESETS
from ponder.core.records import Problem, Reply
from ponder.engine import Engine
from ponder.models.preference import load_reward_model
from ponder.verify import Rewards


@pytest.fixture
def grpo(tiny_model, sums, tmp_path):
    return lambda out="run", **changes: ponder.grpo(
        **SMALL | {"model": tiny_model, "data": sums, "out": tmp_path / out, "no_eval": True} | changes
    )


def low_ids(completion_ids, **_):
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]


@pytest.mark.parametrize("name", PRESETS)
def test_each_learns(grpo, name, tmp_path):
    grpo(algorithm=name, reward=low_ids, steps=30, lr=5e-3, group_size=8, resample_on="reward", soft_length=0)
    first, *_, last = rows(tmp_path / "run", "metrics")
    assert last["reward"] > first["reward"] + 0.25


@pytest.mark.parametrize("lora", [0, 4])
def test_the_value_model_and_a_refreshed_reference_survive_a_stop(grpo, lora, tmp_path):
    settings = {"algorithm": "ppo", "kl": 0.1, "refresh_every": 2, "minibatches": 2, "lora": lora}
    grpo("whole", steps=5, **settings)
    grpo(steps=3, **settings)
    grpo(steps=5, **settings)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("kl_in", ["loss", "reward"])
def test_rounding_in_kl_moves_no_weight_before_anything_is_learnt(grpo, tiny_model, kl_in, tmp_path):
    grpo(kl=0.1, kl_in=kl_in, reward=lambda completions, **_: [1] * len(completions), batch_tokens=8, steps=2)
    before, after = (load_file(f"{each}/model.safetensors") for each in (tiny_model, tmp_path / "run" / "model"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_kl_is_zero_after_each_refresh(grpo, tmp_path):
    grpo(kl=0.1, refresh_every=2)
    assert [row["kl"] < 1e-9 for row in rows(tmp_path / "run", "metrics")] == [True, False, True, False]


def test_dapo_resamples_by_accuracy_whatever_the_length_penalty(grpo, tmp_path):
    grpo(algorithm="dapo", reward="accuracy", steps=1)
    [row] = rows(tmp_path / "run", "metrics")
    assert (row["accuracy"], row["reward/soft_length"] < 0, row["grad_norm"]) == (0, True, None)
    assert len(rows(tmp_path / "run", "samples")) == 4 * SMALL["prompts_per_step"]


def test_rules_score_one_source_and_a_reward_model_or_a_judge_another(grpo, tmp_path):
    config = tiny.model(num_labels=1).config
    (scorer := AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained(tmp_path / "rm")
    tiny.tokenizer().save_pretrained(tmp_path / "rm")
    chat = write(tmp_path / "chat.jsonl", [{"prompt": "Hi"}, {"prompt": "Bye", "data_source": "farewells"}])
    with pytest.raises(PonderError, match="1 problems have no readable answer, such as 'Hi'"):
        grpo(mix=chat, reward="accuracy", reward_for="farewells=format")
    choice = {"message": {"content": "Not mark 3. Mark: 7"}, "finish_reason": "stop"}
    with serving(lambda *_: (200, {"choices": [choice], "usage": {"completion_tokens": 1}})) as server:
        routes = [f"{chat}=model:{tmp_path / 'rm'}", f"farewells=judge:{server.url}"]
        grpo(mix=chat, reward="accuracy", reward_for=routes)
    samples = {row["messages"][0]["content"]: row["samples"][0] for row in rows(tmp_path / "run", "samples")}
    assert (samples["1+1?"]["rewards"], samples["Bye"]["rewards"]) == ({"accuracy": 0}, {"judge": 0.7})
    ids = tiny.tokenizer()(f"<u>Hi<end><a>{samples['Hi']['response'].strip()}<end>").input_ids
    assert samples["Hi"]["rewards"]["model"] == pytest.approx(scorer(torch.tensor([ids])).logits.item(), abs=1e-5)


@pytest.mark.parametrize("kind", ["model", "judge"])
def test_a_local_reward_model_is_loaded_before_memory_is_planned(kind, grpo, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(PonderError, match=r"(?i)cannot load.*empty"):
        grpo(reward=f"{kind}:{tmp_path / 'empty'}")
    assert not (tmp_path / "run/config.toml").exists()  # which holds the plan


def test_a_local_judge_samples_in_the_memory_that_was_planned_for_the_policy(grpo, tiny_model, monkeypatch):
    limits, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda self, *a, **k: limits.append(self.room.limit) or run(self, *a, **k))
    with pytest.raises(PonderError, match="no reply a mark"):
        grpo(reward=f"judge:{tiny_model}", kv_gb=2e-5)  # less than one of the judge's sequences
    assert limits == [20_000, 20_000]


def test_a_reward_model_sees_the_end_of_a_conversation_that_is_too_long_for_it(tmp_path):
    config = tiny.model(num_labels=1, max_position_embeddings=16).config
    (scorer := AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    score = load_reward_model(str(tmp_path), torch.device("cpu"))
    for reply in ("Yes.", "No."):
        ids = tiny.tokenizer()(f"<u>{'Why? ' * 9}<end><a>{reply}<end>").input_ids
        del ids[1:-15]
        messages = [{"role": "user", "content": "Why? " * 9}, {"role": "assistant", "content": reply}]
        assert score(messages) == pytest.approx(scorer(torch.tensor([ids])).logits.item(), abs=1e-5)


def test_a_language_model_is_not_taken_for_a_reward_model(grpo, tiny_model):
    with pytest.raises(PonderError, match="not a reward model"):
        grpo(reward=f"model:{tiny_model}")


@pytest.mark.parametrize(
    ("question", "thinking", "share"),
    [("How many?", "One two three 所以", 0.75), ("有多少？", "One two three 所以", 0.25), ("How many?", "1+1=2", 1)],
)
def test_the_language_reward(question, thinking, share):
    reply = Reply(Problem("", [{"role": "user", "content": question}]), f"<think>{thinking}</think>答案")
    assert Rewards(["language"]).score([reply])[0].reward == share

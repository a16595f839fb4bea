"""Sampling stays within its memory, by the profiler's count of what is allocated."""

from itertools import accumulate

import pytest
import tiny
import torch
from torch.profiler import ProfilerActivity, profile

from ponder import PonderError
from ponder.core.records import Sampling
from ponder.engine import Engine, Request
from ponder.engine.room import KV_SHARE

LIMIT = 2_000_000


def peak(engine, requests, sampling):
    engine.generate(requests[:2], Sampling(1))  # with the last checks and measurements
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        engine.generate(requests, sampling)
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def prompts(count, length):
    return [Request([40 + (i + j) % 200 for j in range(length)], [i]) for i in range(count)]


@pytest.mark.parametrize("name", ["qwen3", "hybrid"])
@pytest.mark.parametrize("sampling", [Sampling(2), Sampling(2, 0.7, top_p=0.9, confidence=True)])
def test_logits_count_where_the_vocabulary_is_large(name, sampling):
    engine = Engine(tiny.policy(name, vocab_size=20_000), LIMIT)
    assert LIMIT / 2 < peak(engine, prompts(40, 3), sampling) < LIMIT / KV_SHARE


@pytest.mark.parametrize(
    ("name", "wide"),
    [
        ("qwen3", {"intermediate_size": 512}),
        ("qwen3", {"num_hidden_layers": 12}),
        ("experts", {"moe_intermediate_size": 128, "num_experts_per_tok": 4}),
        (
            "learned-positions",
            {"hidden_size": 96, "intermediate_size": None, "head_dim": None, "num_key_value_heads": None},
        ),
        ("dynamic-rope", {"intermediate_size": 512}),
    ],
)
def test_a_prefill_takes_what_the_slots_leave(name, wide):
    engine = Engine(tiny.policy(name, **wide), LIMIT)
    assert LIMIT / 3 < peak(engine, prompts(30, 100), Sampling(2)) < LIMIT / KV_SHARE


@pytest.mark.parametrize("name", tiny.STOCK)
@pytest.mark.parametrize("length", [5, 300])
def test_the_stock_cache_starts_only_the_prompts_that_fit(name, length):
    engine = Engine(tiny.policy(name), limit := 8 * LIMIT)
    assert peak(engine, prompts(64, length), Sampling(2)) < limit / KV_SHARE


@pytest.mark.parametrize("name", ["hybrid", "latent", "dynamic-rope"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_slots_on_the_stock_cache_are_as_large_as_it_grows(name, dtype):
    few = {"layer_types": ["conv", "conv", "full_attention", "conv"] * 2} if name == "hybrid" else {}
    policy = tiny.policy(name, dtype, num_hidden_layers=8, first_k_dense_replace=8, **few)
    policy.chat.stop_ids = []
    engine, requests = Engine(policy), prompts(3, 2) + prompts(1, 3)
    grown = peak(engine, requests, Sampling(150)) - peak(engine, requests, Sampling(50))
    assert 0.8 < grown / 4 / (engine.room.slot(150) - engine.room.slot(50)) < 1 / KV_SHARE


def test_a_recurrent_state_counts():
    wide = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "layer_types": ["linear_attention"] * 11}
    wide["layer_types"] += ["full_attention"]
    engine = Engine(tiny.policy("linear-hybrid", num_hidden_layers=12, **wide), limit := 8 * LIMIT)
    assert limit / 2 < peak(engine, [Request([40], range(64))], Sampling(4)) < limit / KV_SHARE


@pytest.mark.parametrize("name", ["linear-hybrid", "own-attention", "latent", "sinks"])
def test_a_prompt_that_the_stock_cache_cannot_read_is_refused(name):
    policy, requests = tiny.policy(name), prompts(1, 1000)
    taken = peak(Engine(policy), requests, Sampling(1))
    with pytest.raises(PonderError, match=r"one of 1,000 tokens .* --memory"):
        Engine(policy, free=0.9 * taken).generate(requests, Sampling(1))
    assert Engine(policy, free=2 * taken).generate(requests, Sampling(1))[0][0].tokens


@pytest.mark.parametrize("name", tiny.FAST | tiny.STOCK)
def test_a_sequence_runs_if_only_its_keys_and_values_fit(name):
    assert Engine(tiny.policy(name), 4000).room.slots(6) == 1

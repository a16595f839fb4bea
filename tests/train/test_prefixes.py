"""A prefix that is carried across batches, against stock transformers on each whole sequence."""

import random
from contextlib import nullcontext

import flash
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from parity import needs_compiler, tokens
from peft import LoraConfig, get_peft_model

from ponder.core.records import Sampling
from ponder.models import memory, varlen
from ponder.models.chat import ChatFormat
from ponder.models.compiled import library
from ponder.models.policy import Policy
from ponder.models.tree import merge
from ponder.train import prefixes
from ponder.train.batch import Example, pack
from ponder.train.batching import Batching
from ponder.train.costs import Costs
from ponder.train.passes import Passes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def groups(system, question, replies=(9, 1, 20, 14, 17, 6)):
    rng = random.Random(0)
    start, opening = tokens(rng, system), tokens(rng, 2)
    prompts = [start + tokens(rng, question) for _ in range(3)]
    return [Example(prompt, opening + tokens(rng, n)) for prompt in prompts for n in replies]


def fed(policy):
    counts = []
    policy.core.get_input_embeddings().register_forward_pre_hook(lambda _, given: counts.append(given[0].numel()))
    return counts


def assert_as_stock(policy, stock, examples, limit, recompute="none", above=0):
    counts, weights = fed(policy), torch.randn(sum(len(each.completion) for each in examples))
    passes = Passes(policy, Sampling(1), Batching(limit, recompute, above))
    got = passes.run(examples, lambda values, places: values @ weights.to(values.device)[places])
    computed = sum(counts)
    expected = torch.cat([tiny.stock_log_probs(stock, each.prompt, each.completion) for each in examples])
    (expected @ weights).backward()
    for values in got, passes.run(examples):
        torch.testing.assert_close(values.cpu(), expected.detach(), atol=2e-4, rtol=0)
    for ours, theirs in zip(policy.model.parameters(), stock.parameters(), strict=True):
        assert not theirs.requires_grad or (ours.grad.cpu() - theirs.grad).norm() <= 1e-3 * theirs.grad.norm() + 1e-4
    return computed


@pytest.mark.parametrize("name", tiny.FAST)
def test_a_prompt_is_computed_once_however_many_batches_its_replies_take(name, monkeypatch):
    monkeypatch.setattr(prefixes, "FEWEST_ON_A_GPU", 1)
    policy, examples = Policy(tiny.model(name).to(DEVICE), ChatFormat(tiny.tokenizer())), groups(0, 60)
    computed = assert_as_stock(policy, tiny.model(name), examples, 90)
    assert computed <= 3 * 60 + sum(len(each.completion) for each in examples)


@pytest.mark.parametrize("recompute", ["cheap", "layers"])
def test_nothing_is_carried_where_memory_is_short(recompute):
    assert assert_as_stock(tiny.policy(), tiny.model(), groups(0, 60, (20, 21)), 90, recompute) > 6 * 60


@pytest.mark.parametrize("name", ["qwen2", "sinks"])
@pytest.mark.parametrize("recompute", ["cheap", "layers"])
def test_only_long_sequences_are_recomputed_and_the_gradient_is_the_same(name, recompute):
    policy, examples, widths = tiny.policy(name), groups(0, 10, (9, 70, 1, 38, 39)), []
    policy.core.model.layers[0].input_layernorm.register_forward_hook(lambda *call: widths.append(call[2].numel()))
    assert_as_stock(policy, tiny.model(name), examples, 200, recompute, above=50)

    def work(some, *batching):
        widths.clear()
        Passes(policy, Sampling(1), Batching(*batching)).run(some, lambda values, _: values.sum())
        return sorted(widths)

    short, long = ([each for each in examples if (len(each.tokens) > 50) == side] for side in (False, True))
    assert work(examples, 200, recompute, 50) == sorted(work(short, 50) + work(long, 200, recompute))
    assert len(work(long, 200, recompute)) == 2 * len(work(long, 200))


@pytest.mark.parametrize(("replies", "whole"), [((5,) * 8, False), ((3, 60), False), ((3, 3), True)])
def test_replies_to_a_long_prompt_are_not_parted_or_squeezed_to_save_recomputing(replies, whole):
    examples, batching = groups(0, 40, replies), Batching(400, "layers", 50)
    indices = list(range(len(examples)))
    assert batching.parts(examples, indices, shared=True) == {Batching(50) if whole else batching: indices}
    assert batching.parts(examples, indices, shared=False)[Batching(50)] == [
        index for index in indices if len(examples[index].tokens) <= 50
    ]


@pytest.mark.parametrize("way", ["blocks", "varlen", pytest.param("tiles", marks=needs_compiler)])
@pytest.mark.parametrize("name", ["qwen2", "sliding"])
@pytest.mark.parametrize(("system", "question", "replies"), [(70, 3, (9, 20, 4)), (0, 300, (320, 1)), (30, 30, (25,))])
def test_every_way_of_attending_can_follow_a_prefix(way, name, system, question, replies, monkeypatch, request):
    monkeypatch.setattr(varlen, "has_kernel", lambda like: way == "varlen")
    monkeypatch.setattr(library, "is_available", lambda: way == "tiles")
    request.addfinalizer(varlen._is_right.cache_clear)
    examples = groups(system, question, replies)
    with flash.kernels() if way == "varlen" else nullcontext():
        computed = assert_as_stock(tiny.policy(name), tiny.model(name), examples, 100)
    assert computed < sum(len(each.tokens) for each in examples) - 2 * max(system, question)


def test_short_replies_to_a_long_prefix_still_take_flash_attention(monkeypatch):
    policy = tiny.policy()
    past = policy.keys_and_values([7] * 100)
    monkeypatch.setattr(varlen, "has_kernel", lambda like: True)
    monkeypatch.setattr(varlen, "_is_right", lambda *shape: True)
    with flash.kernels() as calls:
        policy.states([[8] * 5, [9] * 5], past)
    assert calls == [10, 10]


@pytest.mark.parametrize("targets", ["all-linear", ["down_proj"], r".*layers\.1\.mlp\.up_proj"], ids=str)
def test_an_adapter_may_reach_all_of_a_prefix_some_or_none(targets):
    ours, theirs = (tiny.adapted(get_peft_model(tiny.model(), LoraConfig(target_modules=targets))) for _ in range(2))
    assert_as_stock(Policy(ours, ChatFormat(tiny.tokenizer())), theirs, groups(40, 20), 80)


def test_a_prefixs_gradient_is_summed_in_float32():
    with prefixes.carried(tiny.policy(dtype=torch.bfloat16), [7, 8]) as past:
        for share in [1.0] + [2**-10] * 64:
            (past[0] * share).sum().backward()
    assert past[0].grad.unique().tolist() == [1 + 2**-4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_carried_prefix_keeps_no_more_than_was_planned(dtype):
    policy = tiny.policy(dtype=dtype, num_key_value_heads=4, num_hidden_layers=12)
    cost = Costs(policy, carried=450).at("none")

    def work():
        made = policy.keys_and_values([7] * 450)
        gradients = [torch.zeros_like(each, dtype=torch.float32) for each in made]
        return made, gradients, policy.states([[8] * 25, [9] * 25], made)

    assert memory.kept_by(work) <= cost.of(500)


ids = st.lists(st.integers(0, 1), min_size=1, max_size=6)


@given(st.lists(st.lists(st.builds(Example, ids, ids), min_size=1, max_size=3), max_size=9), st.integers(1, 4))
def test_a_prefix_starts_every_prompt_of_its_batches_and_leaves_each_a_token(batches, least):
    found = [prefix for prefix, count in prefixes.find(batches, least) for _ in range(count)]
    for prefix, batch in zip(found, batches, strict=True):
        assert all(example.prompt[:-1][: len(prefix)] == prefix for example in batch)


@pytest.mark.parametrize(
    ("system", "question", "expected"), [(80, 6, [(80, 8)]), (20, 66, [(85, 4)] * 2), (2, 3, [(0, 4)] * 2)]
)
def test_the_prefix_is_the_system_prompt_or_the_whole_prompt_whichever_saves_more(system, question, expected):
    batches = [[Example([0] * system + [group] * question, [9])] for group in (1, 2) for _ in range(4)]
    assert [(len(prefix), count) for prefix, count in prefixes.find(batches, 7)] == expected


@pytest.mark.parametrize("seed", range(8))
def test_with_a_system_prompt_and_questions_of_any_length_little_is_computed_twice(seed):
    rng = random.Random(seed)
    prompts = [[0] * 100 + [1 + group] * rng.choice([20, 300, 700]) for group in range(16)]
    examples = [Example(prompt, [reply] * rng.randrange(20, 200)) for prompt in prompts for reply in range(8)]
    batches = [[examples[index] for index in batch] for batch in pack(examples, 1024, tiny.policy(), 64)]
    saved = sum(len(prefix) * (count - 1) for prefix, count in prefixes.find(batches, 64))
    computed = sum(len(merge([each.tokens for each in batch]).tokens) for batch in batches) - saved
    assert computed <= sum(map(len, prompts)) + len(batches) + sum(len(each.completion) for each in examples)


def test_batches_are_not_parted_for_a_prefix_that_will_not_be_carried():
    policy, counts = tiny.policy(), []
    seen = fed(policy)
    for recompute in ("none", "cheap"):
        seen.clear()
        Passes(policy, Sampling(1), Batching(100, recompute)).run(groups(0, 10, [20] * 5))
        counts.append(len(seen))
    assert counts == [9, 5]

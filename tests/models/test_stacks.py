"""Adapters in stacked products, against peft's own layers."""

import copy

import pytest
import tiny
import torch
from parity import assert_samples_as_stock, assert_trains_as_stock
from peft import LoraConfig, get_peft_model

from ponder.engine import Engine
from ponder.models import adapters, exporting, fused, load, stacks
from ponder.models.chat import ChatFormat
from ponder.models.policy import Policy

CPU = torch.device("cpu")
KINDS = {
    "all": {"target_modules": "all-linear"},
    "some": {"target_modules": ["q_proj", "v_proj", "up_proj"], "rank_pattern": {"v_proj": 7}, "use_rslora": True},
    "wide": {"target_modules": "all-linear", "r": 70, "alpha_pattern": {"k_proj": 1}, "bias": "all"},
}


def model(name="qwen2", **options):
    made = tiny.model(name)
    for weight in made.parameters():
        weight.data += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
    return tiny.adapted(get_peft_model(made, LoraConfig(**{"r": 3} | options)))


def groups(model):
    return [group for layer in model.get_base_model().model.layers for group in fused.siblings(layer)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stack_is_its_layers_in_float64_before_and_after_an_update(kind):
    ours = model(**KINDS[kind]).double()
    theirs = copy.deepcopy(ours)
    stacks.lay_out(ours.get_base_model(), CPU)
    for _ in range(2):
        joined = [stacks.in_place(*group) for group in groups(ours)]
        assert sum(map(bool, joined)) == (4 if kind == "some" else 8)
        for product, group in zip(joined, groups(theirs), strict=True):
            x = torch.randn(5, 1, group[0].in_features, dtype=torch.float64)
            if product:
                torch.testing.assert_close(product(x), torch.cat([layer(x) for layer in group], -1).detach())
        ours.load_state_dict(tiny.adapted(theirs).state_dict())


def test_a_stack_holds_the_only_copy_of_its_weights():
    made = model(**KINDS["all"])
    stacks.lay_out(made.get_base_model(), CPU)
    group = groups(made)[0]
    product, x = stacks.in_place(*group), torch.randn(2, group[0].in_features)
    group[2].weight.zero_()
    torch.testing.assert_close(product(x), torch.cat([layer(x) for layer in group], -1).detach())


@pytest.mark.parametrize("moved", range(3))
def test_layers_with_a_weight_that_has_moved_are_not_stacked(moved):
    made = model(**KINDS["all"])
    assert not any(stacks.in_place(*group) for group in groups(made))
    stacks.lay_out(made.get_base_model(), CPU)
    weight = groups(made)[0][moved].weight
    weight.data = weight.data.clone()
    assert not stacks.in_place(*groups(made)[0])


def test_a_weight_that_trains_keeps_its_own_memory():
    made = model(**KINDS["all"])
    groups(made)[0][1].weight.requires_grad_()
    stacks.lay_out(made.get_base_model(), CPU)
    assert [bool(stacks.in_place(*group)) for group in groups(made)] == [False] + [True] * 7


OTHERS = [
    {"target_modules": "all-linear", "use_dora": True},
    {"target_modules": ["embed_tokens", "q_proj"]},
    {"target_modules": ["q_proj"], "trainable_token_indices": [7, 130]},
]


@pytest.mark.parametrize("options", [*KINDS.values(), *OTHERS], ids=str)
@pytest.mark.parametrize("name", ["qwen2", "qwen3", "soft-capped"])
def test_a_model_that_is_laid_out_samples_and_trains_as_pefts(name, options, caplog):
    ours, theirs = (model(name, **options) for _ in range(2))
    stacks.lay_out(ours.get_base_model(), CPU)
    policy = Policy(ours, ChatFormat(tiny.tokenizer(), eos=range(6, 26)))
    assert_samples_as_stock(Engine(policy), theirs)
    assert_trains_as_stock(policy, theirs)
    assert not caplog.text


@pytest.mark.parametrize("adapter", [False, True])
def test_it_is_saved_and_exported_as_any_other(tiny_model, tmp_path, adapter, monkeypatch):
    cast = adapters.cast
    monkeypatch.setattr(
        adapters, "cast", lambda made, dtype: (cast(made, dtype), stacks.lay_out(made.base_model.model, CPU))
    )
    policy = load.load_policy(tiny_model, CPU, lora=4)
    assert all(stacks.in_place(*group) for group in groups(tiny.adapted(policy.model)))
    policy.save(tmp_path / "run")
    config = {"eval_temperature": 0, "max_tokens": 9}
    gap = exporting.write_and_check(tmp_path / "run", tmp_path / "out", config, "float32", CPU, adapter=adapter)
    assert gap["largest_difference"] < 1e-4

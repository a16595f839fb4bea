"""The start-up checks: rounding must not fail a right path, nor a new adapter hide a wrong one."""

import copy

import pytest
import tiny
import torch
from parity import assert_samples_as_stock

from ponder.engine import Engine
from ponder.models import adapters, experts, shortcuts, stacks
from ponder.models.chat import ChatFormat
from ponder.models.device import emulates
from ponder.models.policy import Policy

in_both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def policy(name="qwen2", dtype=torch.float32):
    model = adapters.add(tiny.model(name, dtype), 4, 0)
    adapters.cast(model, dtype)
    return Policy(model, ChatFormat(tiny.tokenizer(), eos=range(6, 26)))


@pytest.mark.parametrize(
    ("errors", "passes"),
    [([0.5], True), ([2, 0.5], True), ([2, 1.2, 0.5], True), ([1.2] * 3, False), ([4], False), ([torch.nan], False)],
)
def test_only_a_near_miss_gets_another_draw(errors, passes):
    sample, left = tiny.policy().sample, iter(errors)

    def run(sequences):
        *right, last = next(logits for each, logits in sample.draws if each == sequences)
        return [*right, last * (1 + next(left) * sample.tolerance)]

    assert (sample.fault("any", run) is None) == passes
    assert not list(left)


@in_both_precisions
def test_a_fused_adapter_with_the_wrong_scale_is_not_used(dtype, monkeypatch, caplog):
    if emulates(torch.zeros(1, dtype=dtype)):
        pytest.skip("adapters are not fused on a processor without bfloat16")
    adapted = shortcuts._adapted
    monkeypatch.setattr(shortcuts, "_adapted", lambda base, down, up, scale, x: adapted(base, down, up, 1, x))
    policy(dtype=dtype)
    assert "The adapters run unfused, which is slower: fused logits differ" in caplog.text


@in_both_precisions
def test_experts_that_get_each_others_adapters_are_not_used(dtype, monkeypatch, caplog):
    def swapped(*arguments, factors=experts._factors):
        down, up, scale = factors(*arguments)
        return down, up.flip(0), scale

    monkeypatch.setattr(experts, "_factors", swapped)
    policy("experts", dtype)
    assert "The experts' adapters run unfused, which is slower: fused logits differ" in caplog.text


@in_both_precisions
def test_a_stack_that_drops_its_adapters_is_not_used(dtype, monkeypatch, caplog):
    monkeypatch.setattr(
        stacks.Stacked, "__call__", lambda self, x: self.parts(self.first(x.flatten(0, 1)))[0].view(*x.shape[:2], -1)
    )
    with Engine(policy(dtype=dtype)).decoding(1, 8):
        assert "without packed weights, which is slower: packed logits differ" in caplog.text


@pytest.mark.parametrize("name", ["qwen2", "experts", "learned-positions"])
def test_the_checks_leave_an_adapter_as_it_was(name, caplog):
    ours = tiny.adapted(adapters.add(tiny.model(name), 4, 0))
    theirs = copy.deepcopy(ours)
    assert_samples_as_stock(Engine(Policy(ours, ChatFormat(tiny.tokenizer(), eos=range(6, 26)))), theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert not caplog.text


def test_so_does_a_check_that_is_interrupted():
    def interrupted(sequences):
        raise KeyboardInterrupt

    ours = policy()
    with pytest.raises(KeyboardInterrupt):
        ours.sample.fault_beside("any", interrupted, interrupted)
    assert not any(weight.any() for name, weight in ours.trainable().items() if "lora_B" in name)

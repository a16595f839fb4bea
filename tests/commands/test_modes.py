"""What a calling program has set in PyTorch changes no result, and is left as it was."""

from contextlib import contextmanager
from functools import partial

import pytest
import tiny
import torch
from runs import SMALL, outcome
from torch.utils._python_dispatch import TorchDispatchMode

import ponder
from ponder.engine.sampler import draw, key
from ponder.models import probe


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "bfloat16": partial(default_dtype, torch.bfloat16),
    "float16": partial(default_dtype, torch.float16),
    "autocast": partial(torch.autocast, "cpu", torch.bfloat16),
    "inference": torch.inference_mode,
    "no gradients": torch.no_grad,
    "another device": partial(torch.device, "meta"),
}


def state():
    made = torch.ones(1)
    return made.dtype, made.device, made.is_inference(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("mode", MODES)
def test_training_and_chatting_give_the_same(mode, tiny_model, sums, tmp_path, caplog):
    def work(out):
        ponder.grpo(model=tiny_model, data=sums, out=tmp_path / out, no_eval=True, **SMALL | {"steps": 2})
        with ponder.Chat(model=tiny_model, device="cpu", dtype="float32", budget=8, max_tokens=8) as chat:
            return chat.say("1+1?")

    with MODES[mode]():
        before, reply = state(), work("run")
        assert state() == before
    assert reply == work("plain")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "plain")
    assert "slower" not in caplog.text


@pytest.mark.parametrize("mode", ["bfloat16", "float16"])
def test_a_draw_does_not_depend_on_the_default_precision(mode):
    given = torch.randn(1, 500).log_softmax(-1), torch.zeros(2000, dtype=torch.long)
    keys = torch.tensor([key(seed, 0) for seed in range(2000)])
    with MODES[mode]():
        drawn = draw(*given, keys)
    assert drawn.equal(draw(*given, keys))


@pytest.mark.parametrize(("bits", "tolerance"), [(23, 0.001), (10, 0.0125), (7, 0.1)], ids=["whole", "TF32", "bf16"])
def test_the_start_up_checks_allow_for_products_that_round_their_inputs(bits, tolerance):
    class Rounding(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.mm.default:
                args = [(each.view(torch.int32) & -(1 << 23 - bits)).view(torch.float32) for each in args]
            return func(*args, **(kwargs or {}))

    with Rounding():
        assert probe.Sample(tiny.model()).tolerance == pytest.approx(tolerance)

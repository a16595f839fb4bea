"""What a calling program has set in PyTorch changes no result, and is left as it was."""

from contextlib import contextmanager
from functools import partial

import pytest
import tiny
import torch
from runs import SMALL, outcome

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


def test_the_start_up_checks_allow_for_tf32_if_it_is_asked_for(request):
    assert probe.Sample(tiny.model()).tolerance == probe.FULL_TOLERANCE
    products = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, products, "fp32_precision", products.fp32_precision))
    products.fp32_precision = "tf32"
    assert probe.Sample(tiny.model()).tolerance == probe.LEAST_TOLERANCE

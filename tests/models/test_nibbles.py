"""The 4-bit kernels, against bitsandbytes' own quantising and widening."""

from functools import partial

import pytest
import tiny
import torch
from parity import assert_samples_as_stock, assert_trains_as_stock, needs_compiler
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM
from widths import KINDS, WIDE, assert_rounded, needs_avx2
from widths import each_width as each_width

from ponder.engine import Engine
from ponder.models import device, memory, quantized
from ponder.models.compiled import nibbles
from ponder.models.load import load_policy
from ponder.models.recompute import recomputing

bnb = pytest.importorskip("bitsandbytes")
pytestmark = [needs_compiler, needs_avx2]
CPU = torch.device("cpu")


def layer_of(outputs, inputs, dtype, bias=False, **format_):
    layer = bnb.nn.Linear4bit(inputs, outputs, bias)
    weight = torch.randn(outputs, inputs) * torch.rand(outputs, inputs // 8).pow(4).repeat_interleave(8, 1)
    layer.weight = bnb.nn.Params4bit(weight.to(dtype), module=layer, **({"quant_type": "nf4"} | format_))
    layer.to(CPU).dtype = dtype
    if bias:
        layer.bias.data = torch.randn(outputs).to(dtype)
    return layer


def assert_as_widened(layer, count, weights_dtype):
    state = layer.weight.quant_state
    state.dtype = weights_dtype
    weight = bnb.functional.dequantize_4bit(layer.weight.data, state).double()
    x, forward = torch.randn(1, layer.in_features, count).to(layer.dtype).mT, nibbles.forwards(layer)[layer]
    ours = [x.requires_grad_(), *([] if layer.bias is None else [layer.bias])]
    theirs = [each.detach().double().requires_grad_() for each in ours]
    got, want = forward(x), nn.functional.linear(theirs[0], weight, *theirs[1:])
    assert_rounded(got, want)
    above = torch.randn_like(got)
    for a, b in zip(torch.autograd.grad(got, ours, above), torch.autograd.grad(want, theirs, above), strict=True):
        assert_rounded(a, b)
    assert torch.equal(forward(x[:, -3:]), got[:, -3:])  # so sampling and training round alike


@pytest.mark.parametrize(("count", "outputs", "inputs"), [(1, 64, 64), (7, 128, 1664), (513, 1664, 192)])
@pytest.mark.parametrize(("bias", "kind"), [(False, "nf4"), (True, "fp4")])
@pytest.mark.parametrize("dtype", KINDS, indirect=True, ids=str)
def test_products_and_their_gradients(count, outputs, inputs, bias, kind, dtype):
    assert_as_widened(layer_of(outputs, inputs, dtype, bias, quant_type=kind), count, dtype)


def test_bfloat16_where_the_processor_has_none(monkeypatch):
    monkeypatch.setattr(device, "has_bfloat16", lambda _: False)
    assert_as_widened(layer_of(128, 192, torch.bfloat16, bias=True), 9, torch.float32)


@pytest.mark.parametrize(
    ("outputs", "format_"), [(96, {}), (64, {"blocksize": 128}), (64, {"compress_statistics": False})], ids=str
)
def test_other_formats_are_left_to_bitsandbytes(outputs, format_):
    assert not nibbles.forwards(layer_of(outputs, 128, torch.float32, **format_))


@pytest.mark.parametrize("table", range(5))
def test_so_is_a_table_that_is_too_short(table):
    layer = layer_of(256, 128, torch.float32)
    assert nibbles.forwards(layer)
    short = layer.weight if table == 0 else nibbles._tables(layer)[table]
    short.data = short.data[:-1]
    assert not nibbles.forwards(layer)


@pytest.mark.parametrize("dtype", KINDS, indirect=True, ids=str)
def test_quantising_gives_the_same_bits(dtype, monkeypatch):
    weight = torch.randn(192, 320) * torch.logspace(-30, 30, 192)[:, None]
    levels = bnb.functional.get_4bit_type("nf4", device="cpu")
    weight[0], weight[1, :64] = 0, torch.cat([(levels[1:] + levels[:-1]) / 2, torch.ones(49)])  # ties
    quantise = partial(bnb.functional.quantize_4bit, weight.to(dtype), quant_type="nf4")
    want, expected = quantise()
    monkeypatch.setattr(torch, "bucketize", None)  # which bitsandbytes would need
    with nibbles.quantising():
        got, state = quantise()
    assert torch.equal(got, want)
    assert torch.equal(state.absmax, expected.absmax)


def test_quantising_works_under_a_callers_dispatch_mode():
    weight = torch.randn(32, 48)  # which is left to bitsandbytes
    with FlopCounterMode(display=False), nibbles.quantising():
        got, _ = bnb.functional.quantize_4bit(weight, quant_type="nf4")
    assert torch.equal(got, bnb.functional.quantize_4bit(weight, quant_type="nf4")[0])


@pytest.fixture
def load(tmp_path):
    return partial(load_policy, tiny.save(tmp_path, "qwen2", **WIDE), CPU, lora=4, quantize=True)


@pytest.mark.parametrize("recompute", ["none", "cheap", "layers"])
def test_a_model_samples_and_trains_as_on_bitsandbytes_alone(load, recompute, tmp_path, caplog):
    from peft import PeftModel

    policy = load()
    engine = Engine(policy)
    for weight in policy.trainable().values():
        weight.data += 0.1 * torch.randn_like(weight)
    policy.model.save_pretrained(tmp_path / "adapter")
    base = AutoModelForCausalLM.from_pretrained(
        tmp_path, use_kernels=False, **quantized.loading_options(CPU, torch.float32)
    )
    quantized.keep_trainable(base)
    stock = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    assert_samples_as_stock(engine, stock)
    assert_trains_as_stock(policy, stock, recompute=recompute)
    assert len(nibbles.forwards(policy.core)) == 14
    assert "slower" not in caplog.text


def test_cheap_recomputing_keeps_the_products(load):
    policy, kept = load(), {}
    for level in ("cheap", "layers"):
        with recomputing(policy.model, level):
            kept[level] = memory.kept_by(lambda: policy.states([[7] * 100]))
    outputs = sum(layer.out_features + 4 for layer in nibbles.forwards(policy.core))  # with the adapter's rank
    assert kept["cheap"] - kept["layers"] == 100 * outputs * 4


def test_products_that_are_wrong_are_not_used(load, monkeypatch, caplog):
    monkeypatch.setattr(nibbles, "DEPTH_LAST", nibbles.DEPTH_FIRST)
    policy = load()
    assert "The products run unfused" in caplog.text
    assert not policy.sample.fault("any", policy._packed_logits)

"""Each faster forward function against the module's own."""

import copy
import subprocess
import sys
from collections import Counter

import pytest
import tiny
import torch
from parity import assert_samples_as_stock, assert_trains_as_stock
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ponder.engine import Engine
from ponder.models import adapters, device, fused, linear, memory, shortcuts
from ponder.models.chat import ChatFormat
from ponder.models.load import load_policy
from ponder.models.policy import Policy
from ponder.models.recompute import recomputing

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.name()] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_fused_norms(name, caplog):
    def model():
        made = tiny.model(name)
        for weight in made.parameters():
            weight.data += torch.randn_like(weight) * 0.3 * (weight.ndim == 1)
        return made

    policy = Policy(model(), ChatFormat(tiny.tokenizer(), eos=range(6, 26)))
    forwards = shortcuts.fused_norms(policy.core)
    policy.speed_up("norms", forwards)
    assert len(forwards) >= 5
    assert not caplog.text
    assert_trains_as_stock(policy, model())


@pytest.mark.parametrize("name", tiny.FAST)
def test_layers_are_fused_in_llamas_family_alone(name, caplog):
    """test_parity.py then holds them to the stock model."""
    fused_layers = [module for module in tiny.policy(name).model.modules() if "forward" in vars(module)]
    count = sum(type(module).__name__.endswith(("Attention", "MLP")) for module in fused_layers)
    assert count == 4 * (name in ("llama", "qwen2", "qwen3", "sliding"))
    assert not caplog.text


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
def test_fused_layers_keep_biases_and_scaled_rotations(name, caplog):
    def model():
        rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 256}
        return tiny.adapted(tiny.model(name, attention_bias=True, mlp_bias=True, rope_parameters=rope))

    policy = Policy(model(), ChatFormat(tiny.tokenizer(), eos=range(6, 26)))
    assert_samples_as_stock(Engine(policy), model())
    assert_trains_as_stock(policy, model())
    assert not caplog.text


def test_fused_layers_that_are_wrong_are_not_used_even_when_packed(caplog, monkeypatch):
    monkeypatch.setattr(fused, "_rotate", lambda x, cos, sin: x)
    assert_samples_as_stock(Engine(tiny.policy(eos=range(6, 26))), tiny.model())
    assert [message.partition(":")[0] for message in caplog.messages] == ["The layers run unfused, which is slower"]


def test_a_model_that_falls_back_late_gets_its_own_layers_again():
    policy = tiny.policy(eos=range(6, 26))
    policy.fall_back("a test says so")
    assert_samples_as_stock(Engine(policy), tiny.model())
    assert_trains_as_stock(policy, tiny.model())


def test_a_shortcut_that_is_wrong_is_undone_with_a_reason(caplog):
    policy = tiny.policy()
    policy.speed_up("norms", dict.fromkeys(shortcuts.fused_norms(policy.core), torch.tanh))
    assert "The norms run unfused, which is slower: fused logits differ" in caplog.text
    assert_trains_as_stock(policy, tiny.model())


def test_fused_adapters_are_pefts(caplog):
    ours, theirs = (tiny.adapted(adapters.add(tiny.model("qwen2"), 4, 0)) for _ in range(2))
    policy = Policy(ours, ChatFormat(tiny.tokenizer(), eos=range(6, 26)))
    assert sum("forward" in vars(module) for module in ours.modules() if hasattr(module, "lora_A")) == 14
    assert_samples_as_stock(Engine(policy), theirs)
    assert_trains_as_stock(policy, theirs)
    assert not caplog.text


def test_cheap_recomputing_keeps_one_whole_product_of_an_adapted_layer():
    kept = []
    for model in (tiny.model("qwen2"), adapters.add(tiny.model("qwen2"), 4, 0)):
        policy = Policy(model, ChatFormat(tiny.tokenizer()))
        with recomputing(policy.model, "cheap"):
            kept.append(memory.kept_by(lambda policy=policy: policy.states([[7] * 100])))
    assert 0 < kept[1] - kept[0] <= 14 * 100 * 4 * 4  # layers, tokens, rank, float32


def test_cheap_recomputing_makes_no_4_bit_product_twice(tiny_model):
    pytest.importorskip("bitsandbytes", minversion="0.51")
    policy, gradients = load_policy(tiny_model, torch.device("cpu"), lora=4, quantize=True), []
    for level, products in [("none", 14), ("cheap", 14), ("layers", 28)]:
        with Counting() as counts, recomputing(policy.model, level):
            total = policy.states([list(range(9))])[0][:, 0].sum()
            gradients.append(torch.autograd.grad(total, list(policy.trainable().values())))
        assert counts.calls["bitsandbytes::gemm_4bit"] == products
        assert all(map(torch.equal, gradients[0], gradients[-1]))


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("way", [linear.tuned, pytest.param(linear.packed, marks=needs_onednn)])
@pytest.mark.parametrize("outputs", [50, 60])
def test_linear_layers_are_the_product_in_float64(way, dtype, native, outputs, monkeypatch):
    if native and not device.has_bfloat16(torch.device("cpu")):
        pytest.skip("needs a CPU with bfloat16")
    monkeypatch.setattr(device, "has_bfloat16", lambda _: native)
    monkeypatch.setattr(linear, "PIECE", 200)
    monkeypatch.setattr(linear, "WIDE", 60)
    torch.manual_seed(0)
    layer = nn.Linear(24, outputs).to(dtype)
    exact, close = copy.deepcopy(layer).double(), {"atol": 8 * torch.finfo(dtype).eps, "rtol": torch.finfo(dtype).eps}
    with shortcuts.replaced(way(layer)):
        for shape in [(1, 24), (5, 1, 24), (1, 130, 24)]:
            x = torch.randn(shape).to(dtype)
            with torch.no_grad():
                torch.testing.assert_close(layer(x).double(), exact(x.double()), **close)
        if way is linear.tuned:
            upstream, wide = torch.randn(1, 130, outputs).to(dtype), x.double().requires_grad_()
            for _ in range(2):
                layer(x.requires_grad_()).backward(upstream)
                exact(wide).backward(upstream.double())
            for ours, theirs in zip([x, *layer.parameters()], [wide, *exact.parameters()], strict=True):
                assert (ours.grad - theirs.grad).norm() <= 3 * torch.finfo(dtype).eps * theirs.grad.norm()


@needs_onednn
def test_weights_are_packed_anew_for_each_rollout_and_only_if_there_is_room(monkeypatch):
    products, product = [], linear._packed
    monkeypatch.setattr(linear, "_packed", lambda *args: products.append(1) or product(*args))
    policy = tiny.policy(eos=range(6, 26))
    assert_samples_as_stock(Engine(policy, 100_000), tiny.model())
    assert not products
    engine = Engine(policy)
    for stock in (tiny.model(seed=1), tiny.model(seed=2)):  # as after a resume, and then after an update
        policy.model.load_state_dict(stock.state_dict())
        products.clear()
        assert_samples_as_stock(engine, stock)
        assert len(products) > 200 * 9 / 15  # a step's 15 layers are packed as 9 products


@needs_onednn
def test_memory_does_not_grow_with_every_number_of_rows():
    script = """
import psutil, torch
from ponder.models import linear, memory
memory.tune_allocator(torch.device("cpu"))
layer = torch.nn.Linear(64, 48)  # a shape that is left to oneDNN
forward, sizes = linear.packed(layer)[layer], []
for rows in range(1, 901):
    forward(torch.zeros(rows, 64))
    sizes.append(psutil.Process().memory_info().rss)
print(sizes[-1] - sizes[299])
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 30e6


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_a_copy_runs_on_its_own_weights_as_sharding_needs(name):
    policy = tiny.policy(name)
    want, twin = policy.states([[7, 8, 9]])[0], copy.deepcopy(policy, {id(policy.chat): policy.chat})
    for weight in policy.model.parameters():
        weight.data.zero_()
    assert twin.states([[7, 8, 9]])[0].equal(want)


@needs_onednn
@pytest.mark.parametrize("name", ["qwen2", "hybrid"])
def test_dora_takes_its_norms_once_a_rollout_and_samples_as_pefts(name, monkeypatch, caplog):
    def build():
        return tiny.adapted(
            get_peft_model(tiny.model(name), LoraConfig(target_modules=["q_proj", "v_proj"], use_dora=True))
        )

    engine, stock = Engine(Policy(build(), ChatFormat(tiny.tokenizer(), eos=range(6, 26)))), build()
    assert_samples_as_stock(engine, stock)
    for model in engine.policy.model, stock:
        torch.manual_seed(1)
        tiny.adapted(model)  # as a step of training would
    for layer in engine.policy.model.modules():
        if type(layer).__name__ == "DoraLinearLayer":
            monkeypatch.setattr(layer, "forward", lambda *_, **__: pytest.fail("peft took the norms"))
    assert_samples_as_stock(engine, stock)
    assert "without packed" not in caplog.text

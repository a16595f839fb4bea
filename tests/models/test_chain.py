"""Sampling through chains of kernel calls, against stock transformers."""

import gc

import pytest
import tiny
import torch
from parity import assert_samples_as_stock, needs_compiler
from peft import LoraConfig, get_peft_model

from ponder.engine import Engine
from ponder.engine.pooled import PooledDecoder
from ponder.models import adapters, fused, linear, memory, shortcuts
from ponder.models.chat import ChatFormat
from ponder.models.compiled import chain, products
from ponder.models.device import emulates
from ponder.models.policy import Policy

pytestmark = [needs_compiler, pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs AVX2")]
WIDE = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 32, "vocab_size": 320, "initializer_range": 0.1}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 256}


def model(name="llama", **changes):
    """With norms and biases that differ, so that none can stand in for another."""
    made, generator = tiny.model(name, **WIDE | changes), torch.Generator().manual_seed(0)
    for weight in made.parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn(weight.shape, generator=generator)
    return made


def policy(model):
    return Policy(model, ChatFormat(tiny.tokenizer(), eos=range(6, 26)))


@pytest.fixture
def runs(monkeypatch):
    counts, run = [], chain._Chain.run
    monkeypatch.setattr(chain._Chain, "run", lambda self, *rest: counts.append(self.count) or run(self, *rest))
    return counts


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "sliding"])
@pytest.mark.parametrize("changes", [{}, {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN}])
def test_samples_are_the_stock_models_before_and_after_an_update(name, changes, runs, caplog):
    engine = Engine(policy(model(name, **changes)))
    for seed in (0, 1):
        stock = model(name, seed=seed, **changes)
        engine.policy.model.load_state_dict(stock.state_dict())
        runs.clear()
        assert_samples_as_stock(engine, stock)
        assert len(runs) > 9  # the start-up check takes 2
    assert not caplog.text


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_an_adapter_is_followed_through_an_update(name, runs, caplog):
    engine, stock = Engine(policy(adapters.add(model(name), 4, 0))), adapters.add(model(name), 4, 0)
    for _ in range(2):
        engine.policy.model.load_state_dict(tiny.adapted(stock).state_dict())
        runs.clear()
        assert_samples_as_stock(engine, stock)
        assert len(runs) > 9
    assert not caplog.text


@pytest.mark.parametrize("rank", [0, 4])
def test_weights_that_were_read_from_bfloat16_are_packed_in_half_the_room(rank, runs, caplog):
    def made():
        rounded = model("qwen2", hidden_size=256)
        rounded.load_state_dict({name: weight.bfloat16() for name, weight in rounded.state_dict().items()})
        return tiny.adapted(adapters.add(rounded, rank, 0)) if rank else rounded

    own = policy(made())
    assert_samples_as_stock(Engine(own), made())
    assert len(runs) > 9
    assert not caplog.text
    whole = sum(each.weight.nbytes for each in own.core.modules() if type(each) is torch.nn.Linear)
    assert memory.kept_by(own.packed) < (0.85 if rank else 0.505) * whole  # stacks are padded


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rank", "changed"), [(0, "none"), (0, "q_proj"), (16, "none"), (64, "none"), (64, "gate")])
def test_packed_weights_take_no_more_than_was_planned(dtype, rank, changed):
    made = model(hidden_size=256, intermediate_size=512)
    made.load_state_dict(
        {name: each if changed in name else each.bfloat16() for name, each in made.state_dict().items()}
    )
    own = policy((tiny.adapted(adapters.add(made, rank, 0)) if rank else made).to(dtype))
    kept, planned = memory.kept_by(own.packed), linear.packed_bytes(own.core)
    assert kept <= planned < 2 * kept
    assert rank or changed != "none" or kept == planned


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_rounds_as_the_layers_do_one_by_one(dtype, rank, runs):
    own = policy((tiny.adapted(adapters.add(model("qwen3"), rank, 0)) if rank else model("qwen3")).to(dtype))
    if emulates(weight := own.backbone.layers[0].mlp.up_proj.weight) or not products.suits(weight):
        pytest.skip("needs AVX-512 bfloat16 and no AMX")
    states = []
    for forwards in own.packed(), linear.packed(own.core, lambda join: fused.layers(own.core, join)):
        with torch.no_grad(), shortcuts.replaced(forwards):
            decoder = PooledDecoder(own, 2, 9)
            decoder.start([[7, 8, 9], [30, 31]])
            states.append([decoder.advance([0, 1], [[token], [token + 1]]) for token in (40, 50)])
    assert runs == [2, 2]  # and none for the prompts
    assert all(map(torch.equal, *states))


@pytest.mark.parametrize(
    "make",
    [
        lambda: model(hidden_act="gelu"),
        lambda: model(intermediate_size=96),
        lambda: tiny.adapted(get_peft_model(model(), LoraConfig(target_modules="all-linear", use_dora=True))),
    ],
    ids=["gelu", "odd-width", "dora"],
)
def test_other_models_go_layer_by_layer(make, runs, caplog):
    assert_samples_as_stock(Engine(policy(make())), make())
    assert not runs
    assert not caplog.text


def test_a_wrong_chain_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(chain, "_norm", lambda out, x, norm: lambda: out.copy_(x))
    assert_samples_as_stock(Engine(policy(model())), model())
    assert "without packed weights" in caplog.text


@pytest.mark.parametrize("make", [model, lambda: adapters.add(model(), 4, 0)], ids=["whole", "adapted"])
def test_training_gets_the_packed_weights_memory_back_at_once(make, request):
    engine, stock = Engine(policy(make())), make()
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    assert_samples_as_stock(engine, stock)
    assert not any(type(each) in (products.Packed, chain._Chain) for each in gc.get_objects())

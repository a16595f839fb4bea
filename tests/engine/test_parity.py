"""Whichever path runs a model, its numbers are those of stock transformers."""

import random

import pytest
import tiny
import torch
from parity import assert_samples_as_stock, assert_trains_as_stock, needs_compiler, tokens
from transformers import AutoConfig, AutoModelForCausalLM

from ponder.core.records import Sampling
from ponder.engine import Engine, Request
from ponder.engine.compiled import CompiledDecoder, _Step
from ponder.engine.pooled import PooledDecoder
from ponder.engine.stock import StockDecoder, UncachedDecoder
from ponder.models import probe
from ponder.models.chat import ChatFormat
from ponder.models.compiled import library
from ponder.models.load import load_policy
from ponder.models.policy import Policy

FASTEST = CompiledDecoder if library.is_available() else PooledDecoder
each_model = pytest.mark.parametrize("name", tiny.FAST | tiny.STOCK)


@each_model
@pytest.mark.parametrize("kind", {PooledDecoder: None, FASTEST: None})
def test_sampling(name, kind, caplog, monkeypatch):
    monkeypatch.setattr(library, "is_available", lambda: kind is CompiledDecoder)
    engine = Engine(tiny.policy(name, eos=range(6, 26)), kv_bytes=100_000)
    assert engine.room.slots(45) < 12
    assert engine.decoder_kind is (kind if name in tiny.FAST else StockDecoder)
    assert caplog.text.count("runs on the slower stock cache: it") == (name in tiny.STOCK)
    assert_samples_as_stock(engine, tiny.model(name))


@each_model
@pytest.mark.parametrize("recompute", ["none", "cheap", "layers"])
@pytest.mark.parametrize("compiled", {False, library.is_available()})
def test_training(name, recompute, compiled, monkeypatch):
    monkeypatch.setattr(library, "is_available", lambda: compiled)
    assert_trains_as_stock(tiny.policy(name), tiny.model(name), recompute=recompute)


@pytest.mark.parametrize("name", ["llama", "sliding", "soft-capped"])
@pytest.mark.parametrize("recompute", ["none", "cheap", "layers"])
@pytest.mark.parametrize("compiled", {False, library.is_available()})
def test_training_on_runs_longer_than_a_block(name, recompute, compiled, monkeypatch):
    monkeypatch.setattr(library, "is_available", lambda: compiled)
    assert_trains_as_stock(tiny.policy(name), tiny.model(name), (600, 5, 270, 130), recompute)


@pytest.mark.parametrize(
    ("name", "changes"), [("llama", {}), ("soft-capped", {}), ("sliding", {"sliding_window": 999})]
)
@pytest.mark.parametrize("compiled", {False, library.is_available()})
def test_what_is_kept_for_the_backward_pass_grows_with_the_tokens_alone(name, changes, compiled, monkeypatch):
    monkeypatch.setattr(library, "is_available", lambda: compiled)

    def kept(length):
        rng, sizes = random.Random(0), {}
        prompt = tokens(rng, length)

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            states, _ = tiny.policy(name, **changes).states([prompt + tokens(rng, length // 2) for _ in range(4)])
        return sum(sizes.values()) / len(states)

    assert kept(600) < 1.1 * kept(60)


def test_state_that_bypasses_attention_is_caught_by_the_probe_alone():
    def leaky():
        model = tiny.model()
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
        return model

    policy = Policy(leaky(), ChatFormat(tiny.tokenizer(), eos=range(6, 26)))
    assert "packed logits differ" in policy.fallback
    engine = Engine(policy)
    assert engine.decoder_kind is UncachedDecoder
    assert_samples_as_stock(engine, leaky())
    assert_trains_as_stock(policy, leaky())


@needs_compiler
def test_a_decoding_kernel_that_is_wrong_gives_way_to_plain_attention(caplog, monkeypatch):
    attend = _Step.attend
    monkeypatch.setattr(_Step, "attend", lambda *arguments: 2 * attend(*arguments))
    assert Engine(tiny.policy()).decoder_kind is PooledDecoder
    assert "plain attention, which is slower: compiled logits differ" in caplog.text


def test_an_unknown_head_is_caught_by_the_probe():
    def squashed():
        def squash(module, inputs, output):
            output.logits = output.logits.tanh()

        model = tiny.model()
        model.register_forward_hook(squash)
        return model

    policy = Policy(squashed(), ChatFormat(tiny.tokenizer(), eos=range(6, 26)))
    assert "output layer" in policy.fallback
    assert_samples_as_stock(Engine(policy), squashed())
    assert_trains_as_stock(policy, squashed())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("named", [True, False])
def test_a_cap_that_small_logits_hide_is_kept(named, dtype):
    def cap(module, inputs, output):
        output.logits = 60 * (output.logits / 60).tanh()

    model = tiny.model(dtype=dtype, initializer_range=0.02, **({"logits_soft_cap": 60} if named else {}))
    model.register_forward_hook(cap)
    policy = Policy(model, ChatFormat(tiny.tokenizer()))
    assert policy.splits == named
    model.lm_head.weight.data *= 1000
    assert 50 < policy.head(policy.states([[7, 8, 9]])[0]).abs().max() <= 60


@pytest.mark.parametrize(
    ("kind", "dtype", "own"),
    [
        ("mamba", torch.bfloat16, {}),
        (
            "llama4_text",
            torch.float32,
            {"num_local_experts": 2, "intermediate_size_mlp": 16, "attention_chunk_size": 12},
        ),
    ],
)
def test_the_output_layer_runs_apart_where_the_backbone_is_unusual(kind, dtype, own):
    def build():
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **tiny.SHAPE, **own), dtype=dtype).eval()

    policy, ids = Policy(build(), ChatFormat(tiny.tokenizer(), eos=range(6, 26))), list(range(40, 70))
    assert policy.splits
    want = build()(torch.tensor([ids])).logits[0].float()
    assert (policy.head(policy.states([ids])[0]) - want).norm() < 3 * torch.finfo(dtype).resolution * want.norm()
    if dtype == torch.float32:
        assert_samples_as_stock(Engine(policy), build())
        assert_trains_as_stock(policy, build())


def test_a_model_that_loops_its_layers_is_not_pooled_however_little_that_shows(monkeypatch):
    monkeypatch.setattr(probe, "_difference", lambda got, want: 0.0)
    model = tiny.model()
    model.model.layers[0].register_forward_hook(lambda layer, _, own, x: layer.forward(x, **own), with_kwargs=True)
    assert "more than once" in Engine(Policy(model, ChatFormat(tiny.tokenizer()))).policy.fallback


def test_a_scale_before_the_output_layer_is_as_good_as_one_after_it():
    model = tiny.model(logits_scaling=8)
    stock = model.forward

    def forward(**arguments):
        with model.lm_head.register_forward_pre_hook(lambda module, inputs: inputs[0] / 8):
            return stock(**arguments)

    model.forward = forward
    assert Policy(model, ChatFormat(tiny.tokenizer())).head.scale == 1 / 8


def test_norms_without_weights_do_not_keep_the_others_from_being_fused(caplog):
    config = AutoConfig.for_model("nanochat", **tiny.SHAPE)
    Policy(AutoModelForCausalLM.from_config(config), ChatFormat(tiny.tokenizer()))
    assert not caplog.text


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_real_model_takes_the_fast_path(dtype):
    assert Engine(load_policy(tiny.REAL, torch.device("cpu"), dtype)).decoder_kind is FASTEST


def coarse():
    """All logits get a large offset, as GPT-2's have, so that bfloat16 leaves little of their differences."""
    model = tiny.model(dtype=torch.bfloat16)
    model.lm_head.bias = torch.nn.Parameter(torch.full([tiny.VOCABULARY], 1000.0, dtype=torch.bfloat16))
    return Policy(model, ChatFormat(tiny.tokenizer()))


def chaotic(name="llama", **changes):
    """Its layers enlarge each other's rounding, as those of deep models do."""
    return tiny.policy(name, torch.bfloat16, num_hidden_layers=64, initializer_range=0.3, **changes)


@pytest.mark.parametrize("make", [coarse, chaotic])
def test_a_model_that_rounds_badly_keeps_its_fast_paths(make, caplog):
    policy = make()
    assert probe.LEAST_TOLERANCE < policy.sample.tolerance <= probe.MOST_TOLERANCE
    assert Engine(policy).decoder_kind is FASTEST
    assert not caplog.text


@needs_compiler
@pytest.mark.parametrize("make", [coarse, chaotic])
def test_bad_rounding_does_not_excuse_a_wrong_kernel(make, monkeypatch):
    attend = _Step.attend
    monkeypatch.setattr(_Step, "attend", lambda *arguments: attend(*arguments).flip(1))
    assert Engine(make()).decoder_kind is PooledDecoder


def test_bad_rounding_does_not_excuse_a_wrong_head():
    policy = chaotic("scaled-logits", logits_scaling=1.06)
    assert policy.sample.tolerance > 1.06**2 - 1 > probe.LEAST_TOLERANCE
    assert policy.head.scale == 1 / 1.06


def test_a_real_model_answers_as_generate_does():
    from transformers import AutoModelForCausalLM

    policy = load_policy(tiny.REAL, torch.device("cpu"))
    questions = ["What is the capital of France?", "Say hello in one word."]
    prompts = [policy.chat.prompt([{"role": "user", "content": question}]) for question in questions]
    groups = Engine(policy).generate([Request(prompt, [0]) for prompt in prompts], Sampling(12, temperature=0))
    stock = AutoModelForCausalLM.from_pretrained(tiny.REAL, dtype=torch.float32)
    for prompt, [trace] in zip(prompts, groups, strict=True):
        assert prompt + trace.tokens == stock.generate(torch.tensor([prompt]), max_new_tokens=12)[0].tolist()
    assert groups[0][0].stop == "eos"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("recompute", ["none", "cheap", "layers"])
@pytest.mark.parametrize("name", tiny.FAST)
def test_training_on_a_gpu(name, recompute, caplog):
    policy = Policy(tiny.model(name).cuda(), ChatFormat(tiny.tokenizer()))
    assert_trains_as_stock(policy, tiny.model(name), (300, 5, 130), recompute)
    assert not caplog.text

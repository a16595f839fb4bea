"""Checkpoints whose weights are stored quantised, or become so as they load."""

from pathlib import Path

import pytest
import tiny
import torch
import transformers
from parity import assert_samples_as_stock, assert_trains_as_stock
from safetensors.torch import load_file, save_file

from ponder import PonderError, grpo
from ponder.commands.footprint import Footprint
from ponder.core.settings import EvalSettings
from ponder.engine import Engine
from ponder.models import adapters, quantized
from ponder.models.chat import ChatFormat
from ponder.models.exporting import write_and_check
from ponder.models.load import load_policy
from ponder.models.policy import Policy
from ponder.models.preference import load_reward_model

CPU = torch.device("cpu")


def as_fp8(name, weight):
    """What is stored, and the weight that it stands for."""
    stored = weight.to(torch.float8_e4m3fn)
    return {name: stored, f"{name}_scale_inv": torch.full((1, 1), 0.5)}, stored.float() / 2


def as_mxfp4(name, weight):
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs), dtype=torch.uint8)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long() % 8] * torch.where(codes < 8, 1, -1)
    blocks = (codes[..., ::2] | codes[..., 1::2] << 4).view(experts, outputs, -1, 16)
    return {f"{name}_blocks": blocks, f"{name}_scales": torch.full_like(blocks[..., 0], 127 - 5)}, values.mT / 32


def as_packed_int4(name, weight):
    codes = torch.randint(16, weight.shape)
    packed = (codes.view(len(codes), -1, 8) << torch.arange(0, 32, 4)).sum(-1).int()
    stored = {"packed": packed, "scale": torch.full((len(codes), 1), 1 / 32), "shape": torch.tensor(codes.shape)}
    return {f"{name}_{part}": value for part, value in stored.items()}, (codes - 8) / 32


def as_int8(name, weight):
    codes = torch.randint(-128, 128, weight.shape, dtype=torch.int8)
    return {name: codes, f"{name}_scale": torch.full((len(codes), 1), 1 / 512)}, codes / 512


def compressed(layout, bits, **inputs):
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "strategy": "channel"}, **inputs}
    rest = {"format": layout, "quantization_status": "compressed", "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}, **rest}


def store(folder, stock, config, ending, quantise):
    """Quantise the weights in the folder, and give the stock model those that they stand for."""
    weights = load_file(folder / "model.safetensors")
    for name, weight in stock.state_dict().items():
        if name.endswith(ending):
            stored, meant = quantise(name, weights.pop(name))
            weights |= stored
            weight.copy_(meant)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tiny.configure(folder, quantization_config=config)


ROUNDED_INPUTS = {"input_activations": {"num_bits": 8, "strategy": "token", "dynamic": True}}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("family", "config", "ending", "quantise"),
    [
        ("llama", {"quant_method": "fp8"}, "proj.weight", as_fp8),
        ("sinks", {"quant_method": "mxfp4"}, "proj", as_mxfp4),
        ("qwen2", compressed("pack-quantized", 4), "proj.weight", as_packed_int4),
        ("llama", compressed("int-quantized", 8, **ROUNDED_INPUTS), "proj.weight", as_int8),
    ],
    ids=["fp8", "mxfp4", "w4a16", "w8a8"],
)
def test_formats_with_no_installed_kernel_are_widened(family, config, ending, quantise, tmp_path, fetched):
    if config["quant_method"] == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    folder, stock = Path(tiny.save(tmp_path, family, intermediate_size=64)), tiny.model(family, intermediate_size=64)
    store(folder, stock, config, ending, quantise)
    skeletons, settings = [], EvalSettings(model="m", data="d", out="o", dtype="float32")
    policy = load_policy(str(folder), CPU, lora=0, admit=skeletons.append)
    assert Footprint.expected(settings, *skeletons) == Footprint.loaded(settings, policy.model)
    assert_trains_as_stock(policy, stock)
    policy.save(tmp_path / "again")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again", use_kernels=False)
    torch.testing.assert_close(again.state_dict(), stock.state_dict(), rtol=0, atol=0)
    adapted = load_policy(str(folder), CPU, lora=4)
    tiny.adapted(adapted.model)
    adapted.save(tmp_path / "run")
    for adapter in (False, True):
        run = {"eval_temperature": 0, "max_tokens": 9}
        gap = write_and_check(tmp_path / "run", tmp_path / f"export-{adapter}", run, "float32", CPU, adapter=adapter)
        assert gap["largest_difference"] < 1e-3
    assert not fetched


def test_a_reward_model_is_widened_too(tmp_path):
    pytest.importorskip("compressed_tensors")
    stock = transformers.AutoModelForSequenceClassification.from_config(tiny.model(num_labels=1).config)
    stock.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    store(
        tmp_path,
        stock,
        compressed("int-quantized", 8, **ROUNDED_INPUTS) | {"ignore": ["score"]},
        "proj.weight",
        as_int8,
    )
    messages = [{"role": "user", "content": "a"}]
    want = stock(**tiny.tokenizer().apply_chat_template(messages, return_tensors="pt")).logits.item()
    assert load_reward_model(str(tmp_path), CPU)(messages) == pytest.approx(want, abs=1e-5)


@pytest.mark.parametrize("lora", [0, 4])
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_format_with_no_backward_pass_is_not_trained(method, lora, folder, sums, tmp_path):
    tiny.configure(folder, quantization_config={"quant_method": method, "bits": 4})
    with pytest.raises(PonderError, match=f"stored as {method}, which can sample but not learn.*--lora --quantize"):
        grpo(model=folder, data=sums, out=tmp_path / "run", lora=lora)


@pytest.mark.parametrize("method", ["gptq", "awq", None])
def test_layers_that_round_to_half_precision_keep_the_fast_path_in_float32(method, monkeypatch):
    model, run_tree = tiny.model(), Policy.run_tree
    model.stored_as = method
    monkeypatch.setattr(Policy, "run_tree", lambda *given: 1.01 * run_tree(*given))  # about as far as they stray
    assert bool(Engine(Policy(model, ChatFormat(tiny.tokenizer()))).policy.fallback) == (method is None)


@pytest.mark.parametrize("load", [load_policy, load_reward_model])
def test_other_such_formats_are_refused(load, folder):
    tiny.configure(folder, quantization_config={"quant_method": "eetq"})
    with pytest.raises(PonderError, match="quantised as eetq"):
        load(str(folder), CPU)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("dtype", "quantize"), [("float32", False), ("bfloat16", True)])
def test_a_4_bit_checkpoint_runs_at_the_precision_asked_for(stored, dtype, quantize, tmp_path, caplog):
    pytest.importorskip("bitsandbytes")
    whole = tiny.save_in_4_bits(tmp_path, stored)
    policy = load_policy(str(tmp_path), CPU, dtype, lora=4, quantize=quantize)
    assert {weight.dtype for weight in policy.model.parameters()} == {torch.uint8, getattr(torch, dtype)}
    assert not caplog.text
    expected = load_policy(whole, CPU, quantize=True).sample.logits[0]
    assert (policy.sample.logits[0] - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("recompute", ["none", "cheap", "layers"])
def test_an_8_bit_checkpoint_runs_as_the_weights_that_it_stands_for(recompute, tmp_path, caplog):
    pytest.importorskip("bitsandbytes")
    quantized.import_safely()
    stock, options = tiny.model("qwen2"), {"quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True)}
    for name, weight in stock.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight) * name.endswith("bias")
    stock.save_pretrained(tmp_path / "whole")
    narrow = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole", device_map="cpu", **options)
    narrow.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    tiny.configure(tmp_path / "base", eos_token_id=list(range(10, 30)))
    stored = load_file(tmp_path / "base/model.safetensors")
    for name in (name.removesuffix("SCB") for name in stored if name.endswith("SCB")):
        stock.get_parameter(f"{name}weight").data = stored[f"{name}weight"] * stored[f"{name}SCB"][:, None] / 127
    stock, policy = tiny.adapted(adapters.add(stock, 4, 0)), load_policy(str(tmp_path / "base"), CPU, lora=4)
    engine = Engine(policy)
    for name, weight in policy.trainable().items():
        weight.data.copy_(stock.get_parameter(name))
    assert policy.core.model.layers[0].mlp.up_proj.weight.dtype == torch.int8
    assert_samples_as_stock(engine, stock)
    assert_trains_as_stock(policy, stock, recompute=recompute)
    assert not caplog.text
    policy.save(tmp_path / "run")
    for adapter in (False, True):
        run = {"eval_temperature": 0, "max_tokens": 9}
        gap = write_and_check(tmp_path / "run", tmp_path / f"export-{adapter}", run, "float32", CPU, adapter=adapter)
        assert gap["largest_difference"] < 1e-3


@pytest.mark.parametrize("family", ["experts", "hybrid"])
def test_quantising_says_if_it_leaves_much_of_the_model(family, tmp_path, caplog):
    pytest.importorskip("bitsandbytes")
    load_policy(tiny.save(tmp_path, family), CPU, quantize=True)
    assert ("leaves experts as they are, and they are 34% of" in caplog.text) == (family == "experts")


def test_a_4_bit_checkpoint_keeps_off_a_gpu_that_was_not_asked_for(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    tiny.save_in_4_bits(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 99)  # which no machine has
    assert load_policy(str(tmp_path), CPU).device == CPU


def test_weights_are_not_quantised_twice(folder):
    pytest.importorskip("bitsandbytes")
    tiny.configure(folder, quantization_config={"quant_method": "fp8"})
    with pytest.raises(PonderError, match="Leave --quantize out"):
        load_policy(str(folder), CPU, lora=4, quantize=True)


@pytest.mark.parametrize("stored", [torch.float16, torch.float32], ids=str)
def test_an_adapter_on_a_4_bit_checkpoint_is_exported_in_float32(stored, tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny.save_in_4_bits(tmp_path / "base", stored)
    policy = load_policy(str(tmp_path / "base"), CPU, lora=4)
    for weight in policy.trainable().values():
        weight.data += 0.1 * torch.randn_like(weight)
    policy.save(tmp_path / "run")
    run = {"eval_temperature": 0, "max_tokens": 9}
    assert write_and_check(tmp_path / "run", tmp_path / "out", run, "float32", CPU, adapter=True)["divergence"] < 1e-6

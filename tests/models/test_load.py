import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import safetensors
import tiny
import torch
import transformers
from parity import assert_trains_as_stock
from safetensors.torch import load_file, save_file

from ponder import PonderError
from ponder.models.device import choose_device
from ponder.models.load import load_policy
from ponder.models.preference import load_reward_model

CPU = torch.device("cpu")


def test_pickled_weights_are_not_opened(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(PonderError, match="safetensors"):
        load_policy(str(folder), CPU)


def test_a_models_own_code_is_not_run(folder):
    (folder / "mine.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.C", "AutoModelForCausalLM": "mine.M"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(PonderError, match="custom code"):
        load_policy(str(folder), CPU)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    "named",
    [
        {},
        {"attn_implementation": "someone/kernel"},
        {"attn_implementation": "flash_attention_2"},
        {"experts_implementation": "sonicmoe"},
    ],
    ids=str,
)
def test_no_kernel_is_fetched_from_the_hub(named, tmp_path, fetched):
    tiny.configure(folder := Path(tiny.save(tmp_path, "experts")), **named)
    assert_trains_as_stock(load_policy(str(folder), CPU), tiny.model("experts"))
    assert not fetched


def test_nor_by_a_layer_that_asks_for_one_itself(tmp_path, fetched, monkeypatch):
    for name in ("is_kernels_available", "is_ninja_available", "is_torch_cuda_available"):
        monkeypatch.setattr(f"transformers.models.rwkv.modeling_rwkv.{name}", lambda: True)
    config = transformers.RwkvConfig(vocab_size=len(tiny.tokenizer()), hidden_size=16, num_hidden_layers=2)
    transformers.RwkvForCausalLM(config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert fetched
    fetched.clear()
    load_policy(str(tmp_path), CPU)
    assert not fetched


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
@pytest.mark.parametrize(("family", "quantize"), [("llama", False), ("llama", True), ("experts", False)])
def test_a_file_stays_mapped_only_if_its_weights_are_used_in_place(family, quantize, tmp_path):
    if quantize:
        pytest.importorskip("bitsandbytes")
    _policy = load_policy(tiny.save(tmp_path, family), CPU, quantize=quantize)
    mapped = str(tmp_path / "model.safetensors") in Path("/proc/self/maps").read_text()
    assert mapped == (family == "llama" and not quantize)


@pytest.mark.parametrize(("dtype", "mapped"), [("float32", True), ("bfloat16", False)])
def test_a_file_of_another_precision_is_never_mapped(dtype, mapped, tiny_model):
    with mock.patch("ponder.models.load.safe_open", wraps=safetensors.safe_open) as unmapped:
        load_policy(tiny_model, CPU, dtype)
    assert unmapped.called != mapped


@pytest.mark.filterwarnings("error::UserWarning")
def test_gpt_2_takes_an_adapter_quietly(tmp_path):
    assert load_policy(tiny.save(tmp_path, "learned-positions"), CPU, lora=4).trainable()


def reward_adapter(folder, base, task="SEQ_CLS", labels=1, **saving):
    """On a language model, or on a classifier with `base` outputs."""
    import peft

    classifier = transformers.AutoModelForSequenceClassification
    stored = classifier.from_config(tiny.model(num_labels=base).config) if base else tiny.model()
    stored.save_pretrained(folder / "base")
    model = classifier.from_pretrained(
        folder / "base", num_labels=labels, ignore_mismatched_sizes=True, use_kernels=False
    )
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=2, init_lora_weights=False))
    adapted.save_pretrained(folder / "adapter", **saving)
    tiny.tokenizer().save_pretrained(folder / "adapter")
    return adapted


@pytest.mark.parametrize("base", [None, 1, 2])
def test_a_reward_model_may_be_an_adapter(base, tmp_path):
    adapted, messages = reward_adapter(tmp_path, base), [{"role": "user", "content": "a"}]
    with torch.no_grad():
        want = adapted(**tiny.tokenizer().apply_chat_template(messages, return_tensors="pt")).logits.item()
    assert load_reward_model(str(tmp_path / "adapter"), CPU)(messages) == pytest.approx(want, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": None}, "no trained head"),
        ({"labels": 2}, "cannot load"),
        ({"safe_serialization": False}, "safetensors"),
    ],
)
def test_an_adapter_that_is_no_reward_model_or_is_pickled_is_refused(options, message, tmp_path):
    reward_adapter(tmp_path, None, **options)
    with pytest.raises(PonderError, match=message):
        load_reward_model(str(tmp_path / "adapter"), CPU)


def test_so_is_a_policys_adapter(tiny_model, tmp_path):
    load_policy(tiny_model, CPU, lora=2).save(tmp_path)
    with pytest.raises(PonderError, match="no trained head"):
        load_reward_model(str(tmp_path), CPU)


@pytest.mark.parametrize("base", [None, 1])
@pytest.mark.parametrize("lost", ["score", "layers.1"])
def test_so_is_an_adapter_that_lacks_weights(lost, base, tmp_path):
    reward_adapter(tmp_path, base)
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name: each.clone() for name, each in load_file(file).items() if lost not in name}, file)
    with pytest.raises(PonderError, match="reward model"):
        load_reward_model(str(tmp_path / "adapter"), CPU)


def test_an_adapter_whose_weights_fit_no_layer_is_not_taken_for_its_base(tiny_model, tmp_path):
    load_policy(tiny_model, CPU, lora=2).save(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file({name.replace("layers", "blocks"): each.clone() for name, each in load_file(file).items()}, file)
    with pytest.raises(PonderError, match="lacks weights"):
        load_policy(str(tmp_path), CPU)


def test_missing_weights_are_not_made_up(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(PonderError, match=r"lm_head\.weight"):
        load_policy(str(folder), CPU)


def test_a_model_whose_sampling_defaults_contradict_each_other_can_still_be_saved(folder, tmp_path):
    (folder / "generation_config.json").write_text(
        json.dumps({"temperature": 0.7, "length_penalty": 1.1, "eos_token_id": [1, 9]})
    )
    load_policy(str(folder), CPU).save(tmp_path / "saved")
    assert load_policy(str(tmp_path / "saved"), CPU).chat.stop_ids == [1, 2, 9]


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "cpu:x", "cpu:"])
def test_an_absent_device_is_named(name):
    with pytest.raises(PonderError, match=name):
        choose_device(name)


def test_a_soft_capped_model_keeps_its_cap(tmp_path):
    policy = load_policy(tiny.save(tmp_path, "soft-capped"), CPU)
    assert policy.fallback is None
    expected = tiny.model("soft-capped")(torch.tensor([policy.sample.sequences[0]])).logits[0]
    torch.testing.assert_close(policy.sample.logits[0], expected)


def test_a_model_without_its_tokenizer_is_refused(tmp_path):
    tiny.model("qwen2").save_pretrained(tmp_path)
    with pytest.raises(PonderError, match="tokenizer"):
        load_policy(str(tmp_path), CPU)


def test_a_token_that_the_model_cannot_read_is_named(tmp_path):
    tiny.tokenizer(extra=["<new>", "<newer>"]).save_pretrained(tiny.save(tmp_path))
    chat, question = load_policy(str(tmp_path), CPU).chat, [{"role": "user", "content": "<newer>?"}]
    assert max(chat.prompt(question)) < tiny.VOCABULARY
    with pytest.raises(PonderError, match="'<newer>', and the model has no embedding"):
        chat.completion(question, "<newer>")


def test_a_model_that_is_not_causal_is_refused(folder):
    transformers.BertLMHeadModel(transformers.BertConfig(**tiny.SHAPE)).save_pretrained(folder)
    with pytest.raises(PonderError, match="not a causal model"):
        load_policy(str(folder), CPU)


def test_so_is_one_without_a_stack_of_layers(tmp_path):
    transformers.BltConfig().save_pretrained(tmp_path)
    with pytest.raises(PonderError, match="one stack of layers"):
        load_policy(str(tmp_path), CPU)


def test_an_adapter_is_tied_to_the_weights_that_it_was_trained_on(folder, tmp_path):
    load_policy(str(folder), CPU, lora=2).save(tmp_path / "adapter")
    # Unmerged, since bfloat16 would round a small adapter away.
    assert load_policy(str(tmp_path / "adapter"), CPU, "bfloat16").model.peft_config
    tiny.save(folder, seed=1)
    with pytest.raises(PonderError, match="trained on other weights"):
        load_policy(str(tmp_path / "adapter"), CPU)
    shutil.rmtree(folder)
    with pytest.raises(PonderError, match="is gone"):
        load_policy(str(tmp_path / "adapter"), CPU)


def test_a_small_adapter_survives_merging_in_bfloat16(tmp_path):
    wide = tiny.save(tmp_path / "base", hidden_size=256, intermediate_size=1024)
    policy = load_policy(wide, CPU, lora=2)
    layer = policy.core.model.layers[0].mlp.up_proj
    layer.lora_B.default.weight.data.normal_(0, 5e-4)
    policy.save(tmp_path / "adapter")
    merged = load_policy(str(tmp_path / "adapter"), CPU, "bfloat16", lora=0).core.model.layers[0].mlp.up_proj
    delta, moved = layer.get_delta_weight("default"), merged.weight.float() - layer.weight.bfloat16().float()
    assert (moved * delta).sum().item() == pytest.approx((delta * delta).sum().item(), rel=0.05)

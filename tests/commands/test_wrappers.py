"""Models that also read images, given text alone."""

import pytest
import tiny
import torch
from parity import assert_samples_as_stock
from peft import LoraConfig, get_peft_model
from runs import SMALL, rows
from transformers import AutoConfig, AutoModelForImageTextToText, AutoModelForSequenceClassification

import ponder
from ponder.engine import Engine
from ponder.models.load import load_policy
from ponder.models.preference import load_reward_model

PIXELS = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 14}
SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
QWEN = {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
WRAPPERS = {
    "mistral3": (
        {"model_type": "mistral"},
        {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28},
    ),
    "qwen3_vl": ({"rope_parameters": SECTIONS}, QWEN | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (tiny.STOCK["linear-hybrid"][1], QWEN),
}


def save(kind, folder):
    text, vision = WRAPPERS[kind]
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=tiny.SHAPE | text, vision_config=PIXELS | vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return AutoModelForImageTextToText.from_pretrained(folder)


@pytest.mark.parametrize("lora", [0, 4])
@pytest.mark.parametrize("kind", ["mistral3", "qwen3_vl"])
def test_one_that_is_not_listed_as_causal_learns_and_is_exported(kind, lora, sums, tmp_path):
    base = save(kind, tmp_path / "base")
    ponder.grpo(model=tmp_path / "base", data=sums, out=tmp_path / "run", lora=lora, **SMALL | {"steps": 2})
    assert max(row["sampler_gap"] for row in rows(tmp_path / "run", "metrics")) < 1e-4

    ids = torch.tensor([[7, 8, 9]])
    for adapter in {False, bool(lora)}:
        ponder.export(run=tmp_path / "run", out=tmp_path / f"{adapter}", adapter=adapter)
        exported = AutoModelForImageTextToText.from_pretrained(tmp_path / f"{adapter}")
        assert not exported(ids).logits.allclose(base(ids).logits)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_an_adapter_made_on_the_whole_model_samples_as_pefts_and_goes_on_learning(kind, sums, tmp_path):
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    (stock := get_peft_model(save(kind, tmp_path / "base"), config)).save_pretrained(tmp_path / "adapter")
    policy = load_policy(str(tmp_path / "adapter"), torch.device("cpu"))
    policy.chat.stop_ids = list(range(6, 26))
    assert_samples_as_stock(Engine(policy), stock)
    ponder.grpo(model=tmp_path / "adapter", data=sums, out=tmp_path / "run", lora=8, **SMALL | {"steps": 1})
    for adapter in (False, True):
        ponder.export(run=tmp_path / "run", out=tmp_path / f"{adapter}", adapter=adapter)


def test_a_reward_model_reads_as_much_as_its_text_model_holds(tmp_path):
    text = tiny.SHAPE | {"max_position_embeddings": 8192, "layer_types": ["full_attention"] * 2}
    vision = PIXELS | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4, num_labels=1)
    torch.manual_seed(0)
    (stock := AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    messages = [{"role": "user", "content": "q" * 900}, {"role": "assistant", "content": "x" * 4100}]
    want = stock(tiny.tokenizer().apply_chat_template(messages, return_tensors="pt")["input_ids"]).logits.item()
    assert load_reward_model(str(tmp_path), torch.device("cpu"))(messages) == pytest.approx(want, abs=1e-4)

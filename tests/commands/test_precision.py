"""The precision that a run gets when it names none."""

import tomllib

import pytest
import tiny
import torch
from runs import SMALL, rows
from transformers import AutoModelForCausalLM

import ponder
from ponder.commands import setup
from ponder.models import quantized


@pytest.fixture(autouse=True)
def _a_device_with_bfloat16(monkeypatch):
    monkeypatch.setattr(setup, "choose_dtype", lambda device: "bfloat16")


def save(folder, offset, dtype=torch.float32):
    """All of its logits have this offset, as GPT-2's and Pythia's have one."""
    model = tiny.model("learned-positions", tie_word_embeddings=False)
    norm = model.transformer.ln_f
    with torch.no_grad():
        norm.weight[0], norm.bias[0], model.lm_head.weight[:, 0] = 0, offset, 1
    model.to(dtype).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def dtype_of(out):
    return tomllib.loads((out / "config.toml").read_text())["dtype"]


@pytest.mark.parametrize(
    ("offset", "stored", "asked", "used"),
    [
        (-100, torch.float32, None, "float32"),
        (800, torch.float16, None, "float32"),
        (20, torch.float32, None, "bfloat16"),
        (-100, torch.bfloat16, None, "bfloat16"),
        (-100, torch.float32, "bfloat16", "bfloat16"),
    ],
)
def test_a_model_is_not_narrowed_if_that_blurs_its_logits(offset, stored, asked, used, sums, tmp_path):
    model = save(tmp_path / "model", offset, stored)
    ponder.eval(model=model, data=sums, out=tmp_path / "run", device="cpu", dtype=asked, limit=1, max_tokens=2)
    assert dtype_of(tmp_path / "run") == used


def test_nor_is_one_that_is_stored_quantised(sums, tmp_path):
    pytest.importorskip("bitsandbytes")
    model = save(tmp_path / "model", 800, torch.float16)
    options = quantized.loading_options(torch.device("cpu"), torch.float16)
    AutoModelForCausalLM.from_pretrained(model, **options).save_pretrained(small := tmp_path / "small")
    tiny.tokenizer().save_pretrained(small)
    ponder.eval(model=small, data=sums, out=tmp_path / "run", device="cpu", limit=1, max_tokens=2)
    assert dtype_of(tmp_path / "run") == "float32"


@pytest.mark.parametrize(("first", "used"), [(None, "float32"), ("bfloat16", "bfloat16")])
def test_a_run_goes_on_as_it_began(first, used, sums, tmp_path):
    settings = SMALL | {"model": save(tmp_path / "model", 100), "data": sums, "out": tmp_path / "run", "lora": 4}
    ponder.grpo(**settings | {"dtype": first, "steps": 1})
    ponder.grpo(**settings | {"dtype": None, "steps": 2})
    assert (dtype_of(tmp_path / "run"), len(rows(tmp_path / "run", "metrics"))) == (used, 2)


def test_a_chat_gets_it_too(tmp_path):
    with ponder.Chat(model=save(tmp_path, 800), device="cpu") as chat:
        assert chat.settings.dtype == "float32"
        assert chat.writer.engine.policy.core.dtype == torch.float32

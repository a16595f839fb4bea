import gc
import weakref
from pathlib import Path

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import ponder
from ponder import PonderError
from ponder.models import exporting
from ponder.models.load import load_policy

HERE = {"device": "cpu", "dtype": "float32", "max_tokens": 40}


def says(folder, question):
    """In transformers alone, with the folder's own settings."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    # For an adapter, transformers would take its base's.
    return tokenizer.decode(model.generate(**inputs, generation_config=GenerationConfig.from_pretrained(folder))[0])


@pytest.fixture
def adapted(reasoner, tmp_path):
    (tmp_path / "one.jsonl").write_text('{"question": "1+3?", "response": "<think>3 2</think>#### 1"}')
    settings = {"lora": 8, "steps": 60, "lr": 1e-2, "system": 'Say "1" <b>', "eval_temperature": 0}
    ponder.sft(model=reasoner[0], data=tmp_path / "one.jsonl", out=tmp_path / "run", **settings, **HERE)
    return tmp_path / "run"


@pytest.mark.parametrize("adapter", [False, True])
def test_it_keeps_the_fine_tuning_the_system_message_and_the_stop_token(adapted, adapter):
    summary = ponder.export(run=adapted, adapter=adapter)
    assert summary["largest_difference"] < 1e-3
    assert Path(summary["out"], "adapter_config.json").exists() == adapter
    assert says(summary["out"], "1+3?") == '<s>Say "1" <b><end><u>1+3?<end><a><think>3 2</think>#### 1<end>'


def test_a_base_that_is_stored_in_4_bits_needs_an_adapter_and_is_widened_to_take_it(sums, tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny.save_in_4_bits(base := tmp_path / "base")
    settings = {"model": base, "data": sums, "out": tmp_path / "run", "steps": 5, "lr": 1e-2, **HERE}
    with pytest.raises(PonderError, match=r"cannot learn\. Add --lora"):
        ponder.sft(**settings)
    ponder.sft(**settings, lora=4)
    trained = load_policy(str(tmp_path / "run"), torch.device("cpu")).sample
    exported, ids = AutoModelForCausalLM.from_pretrained(ponder.export(run=tmp_path / "run")["out"]), trained.sequences
    assert not hasattr(exported.config, "quantization_config")
    torch.testing.assert_close(exported(torch.tensor(ids[:1])).logits[0], trained.logits[0], atol=1e-4, rtol=0)


def test_an_adapter_with_tokens_of_its_own_trains_and_is_exported_merged(sums, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "base"))
    tokenizer = tiny.tokenizer(extra=["<think>", "</think>"])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    get_peft_model(base, LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path / "it", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "it")
    ponder.sft(model=tmp_path / "it", data=sums, out=(run := tmp_path / "run"), lora=8, steps=2, **HERE)
    with pytest.raises(PonderError, match="Leave --adapter out"):
        ponder.export(run=run, adapter=True)
    exported = AutoModelForCausalLM.from_pretrained(ponder.export(run=run)["out"])
    assert len(tokenizer) > tiny.VOCABULARY
    assert exported.model.embed_tokens.weight.equal(base.model.embed_tokens.weight)


def test_an_export_that_lost_its_fine_tuning_is_not_kept(adapted, monkeypatch):
    monkeypatch.setattr("ponder.models.adapters.merge", lambda model: model.unload())
    with pytest.raises(PonderError, match="differs from the run in its logits"):
        ponder.export(run=adapted)
    assert not list(adapted.glob("export*"))


def test_the_model_is_freed_before_its_export_is_loaded(reasoner, tmp_path, monkeypatch):
    weights, alive = [], []
    bake, load = exporting._bake, exporting.AutoTokenizer.from_pretrained

    def note(policy, config):
        weights.extend(map(weakref.ref, policy.model.parameters()))
        bake(policy, config)

    def count(*arguments, **options):
        alive.append(sum(weight() is not None for weight in weights))
        return load(*arguments, **options)

    monkeypatch.setattr(exporting, "_bake", note)
    monkeypatch.setattr(exporting.AutoTokenizer, "from_pretrained", count)
    gc.disable()
    try:
        ponder.export(run=reasoner[0], out=tmp_path / "out")
    finally:
        gc.enable()
    assert weights
    assert not any(alive)


def test_the_card_has_results_and_settings_and_no_path(reasoner, tmp_path, cli):
    run, data = reasoner
    ponder.eval(model=run, data=data, out=tmp_path / "curve", budgets=[0, 20], temperature=0, **HERE)
    assert cli("export", run, "--out", "mine", "--results", "curve", "--dtype", "bfloat16").exit_code == 0
    card = Path("mine/README.md").read_text()
    assert "| 20 | 100.0% | 72.2% to 100.0% |" in card
    assert "| steps | 200 |" in card
    assert str(Path(run).parent.parent.name).replace("_", "\\_") not in card
    assert AutoModelForCausalLM.from_pretrained("mine").dtype == torch.bfloat16
    assert cli("export", run, "--out", "mine").exit_code == 0
    Path("mine/README.md").write_text("My own words.")
    for out in ("mine", "curve"):
        assert "not an export as ponder left it" in cli("export", run, "--out", out).stderr
    assert "not a finished run" in cli("export", "curve").stderr

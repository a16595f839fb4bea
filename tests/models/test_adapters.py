"""Adapters that were made by peft alone."""

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from ponder import PonderError
from ponder.models.load import load_policy

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def save(folder, tokens=None, tied=True, embeddings="auto", **options):
    base = AutoModelForCausalLM.from_pretrained(tiny.save(folder / "base", tie_word_embeddings=tied))
    base.resize_token_embeddings(tokens, mean_resizing=False)
    if embeddings is True:
        base.get_input_embeddings().weight.data[7] += 1
    adapted = tiny.adapted(get_peft_model(base, LoraConfig(r=3, task_type="CAUSAL_LM", **options)))
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=embeddings)
    return adapted


@pytest.mark.parametrize(
    ("options", "tied"),
    [
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head", "o_proj"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, False),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [7, 130]}, True),
        ({"target_modules": ["up_proj"], "layer_replication": [(0, 2), (0, 1)]}, False),
    ],
    ids=str,
)
def test_merging_changes_no_layer_that_shares_a_weight(options, tied, tmp_path):
    tokens = torch.tensor([[7, 8, 130, 40]])
    want = save(tmp_path, **options)(tokens, use_cache=False).logits
    load_policy(str(tmp_path / "adapter"), CPU, lora=0).save(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(tokens).logits, want, atol=1e-4, rtol=0)
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == tied


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"embeddings": True},
        {"tokens": 300},
        {"tokens": 200},
        {"tokens": 300, "modules_to_save": ["embed_tokens", "lm_head"]},
        {"tokens": 300, "modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"tokens": 300, "modules_to_save": ["embed_tokens"]},
        {"tokens": 300, "trainable_token_indices": [7, 299]},
        {"tokens": 300, "target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_its_own_embeddings_are_used_and_saved(options, tied, tmp_path):
    tokens = torch.tensor([[7, 8, options.get("tokens", 130) - 1, 40]])
    want = save(tmp_path, tied=tied, **{"target_modules": ["q_proj"], **options})(tokens).logits
    load_policy(str(tmp_path / "adapter"), CPU, lora=3).save(tmp_path / "continued")
    load_policy(str(tmp_path / "continued"), CPU, lora=0).save(tmp_path / "merged")
    got = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(tokens).logits
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"alora_invocation_tokens": [7]}, "aLoRA"),
        ({"tokens": 300, "embeddings": False, "trainable_token_indices": [299]}, "tokens that its base lacks"),
        ({"tokens": 300, "tied": False, "target_modules": ["embed_tokens"]}, "lacks the embeddings or the output"),
    ],
)
def test_one_that_cannot_run_is_refused_with_the_cause(options, cause, tmp_path):
    save(tmp_path, **{"target_modules": ["q_proj"], **options})
    with pytest.raises(PonderError, match=cause):
        load_policy(str(tmp_path / "adapter"), CPU)


def test_one_that_peft_merges_only_in_part_is_not_merged(tmp_path):
    save(tmp_path, target_modules=["lm_head"], trainable_token_indices=[7, 130])
    with pytest.raises(PonderError, match="cannot merge all"):
        load_policy(str(tmp_path / "adapter"), CPU, lora=0)

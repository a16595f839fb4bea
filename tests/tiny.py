"""Tiny random-weight models over a byte vocabulary."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ponder.models import quantized
from ponder.models.chat import ChatFormat
from ponder.models.policy import Policy

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
VOCABULARY = 264
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,  # large enough that attention matters to the logits
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# Windows are longer than the load-time probe, so only reading the config gets them right.
FAST = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "sliding": ("mistral", {"sliding_window": 12}),
    "soft-capped": ("gemma2", {"sliding_window": 12, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "experts": ("qwen3_moe", EXPERTS),
    "sliding-experts": (
        "qwen2_moe",
        {**EXPERTS, "shared_expert_intermediate_size": 16, "use_sliding_window": True, "sliding_window": 12},
    ),
    "scaled-logits": ("granite", {"logits_scaling": 4.0}),
    "learned-positions": ("gpt2", {}),
}
STOCK = {
    "hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "linear-hybrid": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        },
    ),
    "sinks": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 12}),
    "dynamic-rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    "uneven-layers": (
        "gemma4_text",
        {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8, "global_head_dim": 16},
    ),
    "own-attention": ("bloom", {}),
    "latent": (
        "deepseek_v3",
        {"num_key_value_heads": 4, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    ),
}


def tokenizer(template=TEMPLATE, *, adds_bos=False, extra=()):
    names = ["<bos>", "<eos>", "<end>", "<u>", "<a>", "<s>"]
    vocabulary = {token: i for i, token in enumerate([*names, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    core = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*names, *extra])
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", pad_token="<eos>", chat_template=template
    )


def model(name="llama", dtype=torch.float32, seed=0, **changes):
    kind, settings = (FAST | STOCK)[name]
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **(SHAPE | settings | changes))
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(dtype).eval()


def adapted(model):
    """A new adapter changes nothing. This one does."""
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    return model


def policy(name="llama", dtype=torch.float32, eos=(), **changes):
    return Policy(model(name, dtype, **changes), ChatFormat(tokenizer(), eos=eos))


def save(folder, name="llama", template=TEMPLATE, **changes):
    model(name, **changes).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def configure(folder, **values):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | values))


def save_in_4_bits(folder, dtype=torch.float32):
    """Returns the folder of the model that it was made from."""
    whole = save(folder / "whole", hidden_size=64, intermediate_size=64, head_dim=16, initializer_range=0.1)
    options = quantized.loading_options(torch.device("cpu"), dtype)
    AutoModelForCausalLM.from_pretrained(whole, dtype=dtype, **options).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return whole


def stock_log_probs(stock, prompt, completion, temperature=1.0):
    """The oracle: one sequence alone through an untouched transformers model."""
    logits = stock(torch.tensor([prompt + completion]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1).gather(1, torch.tensor(completion)[:, None])[:, 0]

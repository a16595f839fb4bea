"""From a Hub id, a model folder or a run folder to a `Policy`."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file

from ponder.core.errors import PonderError
from ponder.core.events import log
from ponder.models.chat import ChatFormat
from ponder.models.device import tune_for_cpu
from ponder.models.policy import Policy

# Weights come from safetensors alone, and a model's own code is never run.
_SAFE: dict[str, Any] = {"trust_remote_code": False, "use_safetensors": True}


def load_policy(
    name: str,
    device: torch.device,
    dtype: str = "float32",
    *,
    template: str = "auto",
    system: str | None = None,
    lora: int = 0,
    freeze_embeddings: bool = False,
    seed: int = 0,
) -> Policy:
    """With `lora`, a rank, an adapter trains: the source's own, or else a new one. Without, all weights do."""
    transformers.logging.disable_progress_bar()
    source = _locate(name)
    try:
        model, tokenizer = _read(source, getattr(torch, dtype))
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise PonderError(
            f"Cannot load the model {name}: {cause}\n--model takes a Hub id, a model folder or a finished run's "
            "folder, with safetensors weights and an architecture that transformers has."
        ) from error

    if hasattr(model, "peft_config") and not lora:
        model = model.merge_and_unload().requires_grad_(True)
    elif hasattr(model, "peft_config"):
        log.info("Continuing the adapter in %s, at its own rank.", name)
    elif lora:
        model = _add_adapter(model, lora, seed)
    if freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
        model.get_output_embeddings().requires_grad_(False)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # SDPA has no soft cap
    model.to(device)
    if device.type == "cpu":
        tune_for_cpu(model)

    declared = [getattr(config, "eos_token_id", None) for config in (model.generation_config, model.config)]
    eos = [token for ids in declared if ids is not None for token in (ids if isinstance(ids, list) else [ids])]
    return Policy(model, ChatFormat(tokenizer, template, system, eos))


def _locate(name: str) -> str:
    path = Path(name).expanduser()
    if (path / "config.toml").is_file() and not (path / "config.json").is_file():
        if not (path / "model").is_dir():
            raise PonderError(f"The run in {name} has no model yet. Finish it by running its command again.")
        path /= "model"
    if path.is_dir():
        return str(path.resolve())  # an adapter records this, and must find it from anywhere
    if path.exists() or name.count("/") > 1 or name.startswith((".", "/", "~")):
        raise PonderError(f"There is no model folder {name}.")
    return name


def _read(source: str, dtype: torch.dtype) -> tuple[Any, Any]:
    def has(file: str) -> bool:
        return bool(cached_file(source, file, _raise_exceptions_for_missing_entries=False))

    if not has("adapter_config.json"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, output_loading_info=True, **_SAFE)
        model, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{len(missing)} weights are missing, such as {missing[0]}.")
        return model, AutoTokenizer.from_pretrained(source, trust_remote_code=False)

    from peft import PeftConfig, PeftModel

    if not has("adapter_model.safetensors"):
        raise ValueError("it has no adapter_model.safetensors.")
    base, tokenizer = _read(str(PeftConfig.from_pretrained(source).base_model_name_or_path), dtype)
    if has("tokenizer_config.json"):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if has("generation_config.json"):
        base.generation_config = GenerationConfig.from_pretrained(source)
    return PeftModel.from_pretrained(base, source, is_trainable=True), tokenizer


def _add_adapter(model: Any, rank: int, seed: int) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return get_peft_model(model, config)

"""From a Hub id, a model folder or a run folder to a `Policy`."""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file

from ponder.core.errors import PonderError
from ponder.core.events import log
from ponder.core.records import DELIMITERS
from ponder.models import adapters, container, linear, memory, quantized, shortcuts, stacks
from ponder.models.adapters import Shapes
from ponder.models.chat import ChatFormat
from ponder.models.compiled import nibbles
from ponder.models.locate import locate
from ponder.models.policy import Policy

# A model's own code is never run, nor a kernel from the Hub that its config names or that transformers would choose.
BUILT_IN: dict[str, Any] = {"trust_remote_code": False, "attn_implementation": None, "experts_implementation": None}
SAFE: dict[str, Any] = {**BUILT_IN, "use_kernels": False, "use_safetensors": True}
LARGEST_LOGIT = 40  # around which bfloat16 takes steps of a quarter


def without_hub_kernels() -> AbstractContextManager[object]:
    """Some layers, such as RWKV's, fetch one as they are built, whatever the options. If none is found, they go on."""
    refusal = FileNotFoundError("ponder runs no kernel from the Hub")
    return mock.patch("transformers.integrations.hub_kernels.get_kernel", side_effect=refusal)


def load_policy(
    name: str,
    device: torch.device,
    dtype: str = "float32",
    *,
    template: str = "auto",
    system: str | None = None,
    lora: int | None = None,
    freeze_embeddings: bool = False,
    quantize: bool = False,
    widen: bool = False,
    seed: int = 0,
    delimiters: tuple[str, str] = DELIMITERS,
    admit: Callable[[Any], None] = lambda skeleton: None,
) -> Policy:
    """With `lora` a rank, an adapter trains: the source's own, or else a new one. With 0, all weights do.

    `widen` undoes a checkpoint's quantisation. `admit` sees the model without its weights, and may refuse it.
    """
    transformers.logging.disable_progress_bar()
    source = locate(name)
    precision = getattr(torch, dtype)
    options = {"dtype": precision, **(quantized.loading_options(device, precision) if quantize else {})}
    memory.tune_allocator(device)
    container.limit_threads()
    try:
        with without_hub_kernels(), nibbles.quantising() if quantize and device.type == "cpu" else nullcontext():
            model, tokenizer = _read(source, {}, partial(_read_base, device, options, admit, widen))
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        cause = re.sub(r":\n\s*", ": ", str(error).strip(), count=1).partition("\n")[0]  # a list, with its first item
        raise PonderError(
            f"Cannot load the model {name}: {cause}\n--model takes a Hub id, a model folder or a finished run's "
            "folder, with safetensors weights and an architecture that transformers has."
        ) from error

    if not adapters.is_adapted(model):
        model = adapters.add(model, lora, seed) if lora else model
    elif lora:
        log.info("Continuing the adapter in %s, at its own rank.", name)
    elif lora == 0:
        model = adapters.merge(model).requires_grad_(True)
    if adapters.is_adapted(model):
        adapters.cast(model, precision)
    if freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
        model.get_output_embeddings().requires_grad_(False)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # SDPA has no soft cap
    quantized.keep_trainable(model)
    if device.type == "cuda" and adapters.is_adapted(model):
        stacks.lay_out(model.get_base_model(), device)
    model.to(device)
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every shape, and ours hardly ever repeat
    shortcuts.replace(linear.tuned(model))

    declared = [getattr(config, "eos_token_id", None) for config in (model.generation_config, model.config)]
    eos = [token for ids in declared if ids is not None for token in (ids if isinstance(ids, list) else [ids])]
    embedded = len(model.get_input_embeddings().weight)
    return Policy(model, ChatFormat(tokenizer, template, system, eos, delimiters, embedded))


def is_blurred(policy: Policy) -> bool:
    """Whether bfloat16 spoils a model that was not published in it, as it does GPT-2 and Pythia."""
    return bool(policy.core.narrowed and torch.cat(policy.sample.logits).amax(-1).abs().mean() > LARGEST_LOGIT)


def model_class(config: Any, names: Iterable[str]) -> Any:
    """A model that also reads images is loaded whole if it has no causal form, or these weights are named for that."""
    whole = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or any("language_model." in n for n in names)
    seeing = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if seeing and whole else AutoModelForCausalLM


def _unmapped() -> AbstractContextManager[object]:
    """A mapped file stays in memory beside the copies of its weights: while they load, and on if one is not copied."""
    return mock.patch("transformers.modeling_utils.safe_open", lambda file, **_: safe_open(file, "pt", backend="pread"))


def _read(source: str, adapter: Shapes, read_base: Callable[[str, Shapes], tuple[Any, Any]]) -> tuple[Any, Any]:
    """`adapter` has the shapes of the weights of one that will be put on this model."""

    def find(file: str) -> str | None:
        return cached_file(source, file, _raise_exceptions_for_missing_entries=False)

    if not (adapter_config := find("adapter_config.json")):
        return read_base(source, adapter)
    if not find(adapters.WEIGHTS_FILE):
        raise ValueError(f"it has no {adapters.WEIGHTS_FILE}.")
    base_name = adapters.base_name(adapter_config)
    if Path(base_name).is_absolute() and not Path(base_name).is_dir():
        raise ValueError(f"its base model, {base_name}, is gone. Say in adapter_config.json where it is now.")
    base, tokenizer = _read(base_name, adapter or adapters.shapes_in(source), read_base)
    if find("tokenizer_config.json"):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if find("generation_config.json"):
        base.generation_config = GenerationConfig.from_pretrained(source)
    return adapters.attach(base, source, find(adapters.BASE_FILE)), tokenizer


def _read_base(
    device: torch.device,
    options: dict[str, Any],
    admit: Callable[[Any], None],
    widen: bool,
    source: str,
    adapter: Shapes,
) -> tuple[Any, Any]:
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if not hasattr(config.get_text_config(), "num_hidden_layers"):
        raise ValueError(f"ponder needs one stack of layers, and {config.model_type} models have none.")
    quantize, stored = "quantization_config" in options, quantized.stored_as(config)
    quantized.require_readable(stored, quantize=quantize)
    kind, sizes = model_class(config, adapter), adapters.sizes_of(adapter)
    with torch.device("meta"):
        skeleton: Any = kind.from_config(config, **BUILT_IN)
    skeleton.stored_as, skeleton.stored_adapter = stored, sizes
    admit(skeleton)
    # Experts are stored apart, and stacked as they load.
    experts = sum(each.numel() for each in skeleton.parameters() if each.ndim > 2) / skeleton.num_parameters()
    if quantize and experts > 0.1:
        log.warning("--quantize leaves experts as they are, and they are %.0f%% of this model.", 100 * experts)
    converted = experts or quantize or stored in quantized.WIDENED or skeleton.dtype != options["dtype"]
    with _unmapped() if converted and device.type == "cpu" else nullcontext():
        model, report = quantized.read(kind, source, stored, options | SAFE, device)
    model.stored_as, model.stored_adapter = stored, sizes
    model.narrowed = model.dtype == torch.bfloat16 != skeleton.dtype
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{len(missing)} weights are missing, such as {missing[0]}.")
    if widen and quantized.stays_quantised(config):
        quantized.widen(model, options["dtype"])
    tokenizer: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not tokenizer("a", add_special_tokens=False).input_ids:
        raise ValueError("its tokenizer files are missing.")
    return model, tokenizer

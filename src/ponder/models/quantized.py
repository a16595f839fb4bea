"""A 4-bit base model under an adapter (QLoRA), through bitsandbytes, and weights that are stored quantised."""

import importlib
import logging
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers.utils.quantization_config import (
    BitsAndBytesConfig,
    CompressedTensorsConfig,
    FineGrainedFP8Config,
    Mxfp4Config,
)

from ponder.core.errors import PonderError
from ponder.models import int8, shortcuts

BYTES_PER_WEIGHT = 0.52  # 4 bits, and the scales
WIDENED: dict[str, Any] = {
    "fp8": FineGrainedFP8Config,
    "mxfp4": Mxfp4Config,
    "compressed-tensors": CompressedTensorsConfig,
}
FORWARDS_ONLY = ("gptq", "awq")  # their fast kernels have no backward pass
FROM_PACKAGES = ("bitsandbytes", *FORWARDS_ONLY)  # whose kernels the user has installed


def import_safely() -> None:
    """On some CPUs, importing bitsandbytes fetches code from the Hub and runs it, unless `kernels` is out of sight."""
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        modules.update({"kernels": kernels} if kernels else {})


def loading_options(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    if not find_spec("bitsandbytes"):
        raise PonderError("--quantize needs bitsandbytes. In ponder's folder: pip install '.[qlora]'")
    if device.type == "mps":
        raise PonderError("--quantize runs on CUDA or, with --device cpu, on the CPU.")
    import_safely()
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": config, **_placed(device)}


def _placed(device: torch.device) -> dict[str, Any]:
    """Left alone, bitsandbytes' weights would go to the current GPU, and GPTQ's would get a CPU's kernels."""
    if device == torch.device("cuda"):  # weights are read by other threads, whose current GPU is the first
        device = torch.device("cuda", torch.cuda.current_device())
    return {"device_map": {"": device}}


def stored_as(config: Any) -> str | None:
    """The format of a checkpoint whose weights are quantised already."""
    for each in (config, config.get_text_config()):
        if stored := getattr(each, "quantization_config", None):
            return str(stored.get("quant_method", "bitsandbytes"))
    return None


def stays_quantised(config: Any) -> bool:
    """Whether a checkpoint runs in its stored format. The other quantised ones are widened as they load."""
    return stored_as(config) in FROM_PACKAGES


def require_trainable(config: Any, *, lora: bool) -> None:
    if (method := stored_as(config)) in FORWARDS_ONLY:
        raise PonderError(
            f"This model's weights are stored as {method}, which can sample but not learn. Give the model that they "
            "were made from: with --lora --quantize it takes about as little memory."
        )
    if stays_quantised(config) and not lora:
        raise PonderError("This model's weights are stored quantised, and so cannot learn. Add --lora.")


def require_readable(method: str | None, *, quantize: bool = False) -> None:
    if method and quantize and method != "bitsandbytes":
        raise PonderError(f"This model's weights are quantised already, as {method}. Leave --quantize out.")
    if method and method not in (*WIDENED, *FROM_PACKAGES):
        raise ValueError(f"its weights are quantised as {method}. Give the model that they were made from.")


def read(
    kind: Any, source: str | Path, method: str | None, options: dict[str, Any], device: torch.device
) -> tuple[Any, dict[str, Any]]:
    """The model and its loading report. Left alone, transformers would run most formats on kernels from the Hub."""
    require_readable(method)
    if method in WIDENED:
        warnings.filterwarnings("ignore", "You passed `quantization_config`")  # which is how to ask for this
        options = options | {"quantization_config": WIDENED[method](dequantize=True)}
    elif method:
        import_safely()
        options = {name: value for name, value in options.items() if name != "quantization_config"} | _placed(device)
    model, report = kind.from_pretrained(source, output_loading_info=True, **options)
    _finish(model, method, options.get("dtype", model.dtype))
    return model, report


def _finish(model: Any, method: str | None, dtype: torch.dtype) -> None:
    """Give a model that was stored quantised the precision that was asked for."""
    if method == "mxfp4":  # transformers 5.17 widens it to bfloat16 alone, and would save all experts under one name
        model._weight_conversions = None
        if dtype == torch.float32:
            model.float()
    elif method == "bitsandbytes":  # transformers keeps the precisions of the file, often float16
        stored = model.dtype
        for weight in model.parameters():
            if state := getattr(weight, "quant_state", None):
                state.dtype = dtype
            elif weight.dtype == stored:
                weight.data = weight.data.to(dtype)
        for layer in model.modules():
            if hasattr(layer, "compute_dtype"):
                layer.compute_dtype = dtype
        shortcuts.replace(int8.forwards(model))
    elif method == "compressed-tensors":
        _unwrap(model)


def _unwrap(model: Any) -> None:
    """transformers 5.17 widens the weights, but leaves layers that round their inputs and pass no gradient."""
    for module in importlib.import_module("compressed_tensors.offload").remove_dispatch(model).modules():
        if vars(module).pop("quantization_scheme", None):
            vars(module).pop("forward", None)
            module._parameters = {name: getattr(module, name, None) for name in ("weight", "bias")}
    model.requires_grad_()


def widen(model: Any, dtype: torch.dtype) -> None:
    model.dequantize(dtype)
    model._weight_conversions = None  # transformers 5.17 would try to undo the quantised ones as it saves


def keep_trainable(model: Any) -> None:
    """On some CPUs a layer would repack itself at its first use, in a form that has no backward pass."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False

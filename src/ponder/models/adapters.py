"""LoRA adapters, and the tie between an adapter and the weights that it was trained on."""

import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils.hub import cached_file

from ponder.core.errors import PonderError
from ponder.core.seeds import derive_seed
from ponder.models import quantized
from ponder.models.rounding import round_into
from ponder.models.sizes import layers

BASE_FILE, WEIGHTS_FILE = "base_fingerprint.txt", "adapter_model.safetensors"
EXAGGERATION = 1.5  # of scale·B, as a gain: it moves logits by a few times the tolerance of the start-up checks

Shapes = dict[str, list[int]]


def fingerprint(weights: Iterable[Tensor]) -> str:
    """A hash of a spread of each tensor, which is the same in float32 and in bfloat16."""
    digest = blake2b(digest_size=8)
    for weight in weights:
        spread = weight.detach().flatten()[:: weight.numel() // 1021 + 1]
        digest.update(spread.bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()


def is_adapted(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def base_name(config_file: str) -> str:
    """The model that an adapter's config says it belongs to."""
    return str(json.loads(Path(config_file).read_bytes()).get("base_model_name_or_path"))


def shapes_in(source: str) -> Shapes:
    """Of an adapter's weights, by their names in the model."""
    with safe_open(cached_file(source, WEIGHTS_FILE), "pt") as file:
        names = file.keys()
        return {name.removeprefix("base_model.model."): file.get_slice(name).get_shape() for name in names}


def sizes_of(shapes: Shapes) -> list[int]:
    return [math.prod(shape) for name, shape in shapes.items() if "lora_" in name]


def stored(model: Any) -> list[int]:
    """The size of each weight in the adapter that a model, or its skeleton, came with."""
    return getattr(model, "stored_adapter", [])


def add(base: Any, rank: int, seed: int) -> Any:
    base.ponder_fingerprints = _fingerprints(base)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "adapter"))
        return _adapted(base, rank)


@lru_cache(1)
def foreseen(skeleton: Any, rank: int) -> list[int]:
    """The size of each weight that `add` would make. For experts, peft has rules for each family."""
    with torch.device("meta"):
        return [weight.numel() for weight in _adapted(deepcopy(skeleton), rank).parameters() if weight.requires_grad]


def _adapted(base: Any, rank: int) -> Any:
    quantized.import_safely()  # before peft does
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    if base.config.model_type.startswith("llama4"):  # whose router is a linear layer with two results
        config.exclude_modules = ["router"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # which peft sets itself for GPT-2
        try:
            return get_peft_model(base, config)
        except ValueError as error:
            raise PonderError(f"peft cannot adapt this model, so leave --lora out: {error}") from error


def attach(base: Any, source: str, base_file: str | None) -> Any:
    base.ponder_fingerprints = _fingerprints(base)
    stored = Path(base_file).read_text().split() if base_file else []
    if any(old != new for old, new in zip(stored, base.ponder_fingerprints, strict=False)):
        raise PonderError(
            f"The adapter in {source} was trained on other weights than {base.name_or_path} holds now. "
            f"Restore them, or delete {BASE_FILE} to use it on these."
        )
    return read(base, source, is_trainable=True)


def read(base: Any, source: str, **options: Any) -> Any:
    """peft only warns of weights that the file lacks, and goes on without them."""
    quantized.import_safely()
    from peft import PeftModel

    _fit_embeddings(base, shapes_in(source))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = PeftModel.from_pretrained(base, source, **options)
        except IndexError as error:
            raise ValueError("its adapter trains tokens that its base lacks, and brings no embeddings.") from error
    if any("missing adapter keys" in str(each.message) for each in caught):
        raise ValueError("its adapter lacks weights for some of the layers that it names.")
    if getattr(model.active_peft_config, "alora_invocation_tokens", None):
        raise ValueError("its adapter acts only after certain tokens (aLoRA), which ponder cannot do.")
    return model


def _fit_embeddings(base: Any, shapes: Shapes) -> None:
    """An adapter may bring embeddings and an output layer to replace the base's, often with tokens of its own."""
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    weights = {name: module.weight for name, module in base.named_modules() if module in ends}
    rows = {
        weight: shape[0]
        for name, weight in weights.items()
        for key, shape in shapes.items()
        if re.fullmatch(rf"{name}\.((?!lora_).+\.)?weight", key)
    }
    base.replaced_embeddings = bool(rows)
    base.resized = any(count != len(weight) for weight, count in rows.items())
    if base.resized:
        if len(rows) < len(set(weights.values())):
            raise ValueError("its adapter changes the vocabulary, but lacks the embeddings or the output layer.")
        base.resize_token_embeddings(max(rows.values()), mean_resizing=False)


def cast(model: Any, dtype: torch.dtype) -> None:
    """peft holds adapters in float32, and so copies every layer's input. Here the optimiser keeps the precision."""
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.to(dtype)


@contextmanager
def exaggerated(model: Any) -> Iterator[None]:
    """For checks, which a new adapter would pass on any path. Only the last layer's, so that rounding stays small."""
    generator = torch.Generator().manual_seed(0)
    last: list[Any] = [each for layer in layers(model)[-1:] for each in layer.modules()]
    with ExitStack() as undo:
        for layer in (each for each in last if "default" in getattr(each, "lora_B", ())):
            up, size = layer.lora_B.default.weight.data, layer.scaling["default"] * layer.r["default"] ** 0.5
            undo.callback(up.copy_, up.clone())
            up.copy_(torch.randn(up.shape, generator=generator) * EXAGGERATION / size)
        yield


def merge(model: Any) -> Any:
    """The base with the adapter added in, a layer at a time in float32, so that a small adapter is not lost."""
    from peft.tuners.lora import LoraLayer

    adapted: list[Any] = [module for module in model.modules() if isinstance(module, LoraLayer)]
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    if any(uses[weight] > 1 for layer in adapted for weight in layer.get_base_layer().parameters()):
        _untie(model.get_base_model())
    for layer in adapted:
        weight = layer.get_param() if hasattr(layer, "get_param") else layer.get_base_layer().weight  # experts, or not
        if weight.dtype == torch.bfloat16:
            narrow, weight.data = weight.data, weight.data.float()
            layer.merge()
            round_into(narrow, weight.data)
            weight.data = narrow
    with warnings.catch_warnings(action="ignore"):  # that those layers are merged already
        merged = model.merge_and_unload()
    if any(type(module).__module__.startswith("peft.") for module in merged.modules()):
        raise PonderError(
            "peft cannot merge all of this adapter. Continue it with --lora, or export it with --adapter."
        )
    return merged


def _untie(model: Any) -> None:
    """A layer's adapter must not reach another that shares its weights, as the output layer does the embeddings'."""
    seen = set()
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight in seen:
                setattr(module, name, nn.Parameter(weight.data.clone()))
            seen.add(weight)
    model.config.tie_word_embeddings = False


def save(model: Any, folder: Path) -> None:
    # Left to itself, peft would ask the Hub whether the vocabulary has changed, and drop embeddings if it has not.
    model.save_pretrained(folder, save_embedding_layers=getattr(model.get_base_model(), "replaced_embeddings", False))
    (folder / BASE_FILE).write_text("".join(line + "\n" for line in model.get_base_model().ponder_fingerprints))


def _fingerprints(base: Any) -> list[str]:
    """Of the weights that quantising leaves alone and then, unless it is quantised, of all."""
    untouched = [base.get_input_embeddings().weight, *(weight for weight in base.parameters() if weight.ndim == 1)]
    return [fingerprint(untouched), *([] if getattr(base, "is_quantized", False) else [fingerprint(base.parameters())])]

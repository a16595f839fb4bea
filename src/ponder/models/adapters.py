"""LoRA adapters, and the tie between an adapter and the weights that it was trained on."""

from collections.abc import Iterable
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ponder.core.errors import PonderError
from ponder.core.seeds import derive_seed

BASE_FILE = "base_fingerprint.txt"


def fingerprint(weights: Iterable[Tensor]) -> str:
    """A hash of a spread of each tensor, which is the same in float32 and in bfloat16."""
    digest = blake2b(digest_size=8)
    for weight in weights:
        spread = weight.detach().flatten()[:: weight.numel() // 1021 + 1]
        digest.update(spread.bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()


def is_adapted(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def add(base: Any, rank: int, seed: int) -> Any:
    from peft import LoraConfig, get_peft_model

    base.ponder_fingerprint = fingerprint(base.parameters())
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "adapter"))
        try:
            return get_peft_model(base, config)
        except ValueError as error:
            raise PonderError(f"peft cannot adapt this model, so leave --lora out: {error}") from error


def attach(base: Any, source: str, base_file: str | None) -> Any:
    from peft import PeftModel

    base.ponder_fingerprint = fingerprint(base.parameters())
    if base_file and Path(base_file).read_text().strip() != base.ponder_fingerprint:
        raise PonderError(
            f"The adapter in {source} was trained on other weights than {base.name_or_path} holds now. "
            f"Restore them, or delete {BASE_FILE} to use it on these."
        )
    return PeftModel.from_pretrained(base, source, is_trainable=True)


def save_base_fingerprint(model: Any, folder: Path) -> None:
    (folder / BASE_FILE).write_text(model.get_base_model().ponder_fingerprint + "\n")

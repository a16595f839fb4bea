"""A reward model: a sequence classifier with one output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForSequenceClassification, logging
from transformers.utils.peft_utils import find_adapter_config_file

from ponder.core.errors import PonderError
from ponder.core.records import Message
from ponder.models import adapters, positions, quantized
from ponder.models.load import SAFE, without_hub_kernels
from ponder.models.locate import load_tokenizer


def load_reward_model(name: str, device: torch.device) -> Callable[[list[Message]], float]:
    """A function from a conversation to its score."""
    tokenizer = load_tokenizer(name)
    try:
        with without_hub_kernels(), _unreported():
            model, untrained = _read(name, device)
    except (OSError, ValueError, RuntimeError, ImportError, KeyError, AttributeError, SafetensorError) as error:
        raise PonderError(f"cannot load the reward model {name}: {str(error).splitlines()[0]}") from error
    if untrained or model.config.num_labels != 1:
        raise PonderError(f"{name} is not a reward model: it has no trained head with one output")
    model.to(device).eval()
    model.config.get_text_config().use_cache = False
    most = min(tokenizer.model_max_length, positions.context(model.config.get_text_config()) or 4096)

    @torch.no_grad()
    def score(messages: list[Message]) -> float:
        if tokenizer.chat_template:
            # Attention leans on the first token, and the score is read at the last.
            first, *rest = tokenizer.apply_chat_template(messages, tokenizer_kwargs={"verbose": False})["input_ids"]
            inputs = {"input_ids": torch.tensor([[first, *rest[1 - most :]]], device=device)}
        else:  # an encoder takes the request and the reply as a pair
            texts = [[message["content"]] for message in messages[-2:]]
            inputs = tokenizer(*texts, truncation=True, max_length=most, return_tensors="pt").to(device)
        return float(model(**inputs).logits[0, 0])

    # Mapped weights take memory only once they have been read, and a plan must count them.
    score([{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}])
    return score


@contextmanager
def _unreported() -> Iterator[None]:
    """transformers would call a head untrained that an adapter is about to give."""
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)


def _read(name: str, device: torch.device) -> tuple[Any, list[str]]:
    """The model, and the weights that no file gave it."""
    adapter = find_adapter_config_file(name)
    base = adapters.base_name(adapter) if adapter else name
    stored = quantized.stored_as(AutoConfig.from_pretrained(base, trust_remote_code=False))
    options = SAFE
    if adapter:  # its base may be a language model, or have another head
        quantized.import_safely()  # the base may be an adapter too, for which transformers imports peft
        options = options | {"num_labels": 1, "ignore_mismatched_sizes": True}
    model, report = quantized.read(AutoModelForSequenceClassification, base, stored, options, device)
    untrained = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if not adapter:
        return model, untrained

    # By peft, since transformers 5.17 leaves out an adapter's head.
    given = adapters.shapes_in(name)
    untrained = [key for key in untrained if key not in given]
    return model if untrained else adapters.read(model, name), untrained

"""Every command's settings. Flags, TOML keys and keyword arguments all come from these classes."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, TypeAdapter, ValidationError

from ponder.core.errors import PonderError, suggest

DEFAULT_RANK = 16
# These win over a file or folder of the same name, which ./name still reaches.
NAMES = ("arithmetic", "word-problems", "countdown", "letter-count", "auto", "chat", "plain")


def _source(value: Any) -> Any:
    """A name as it is; a path in full, so that two spellings of it are one setting."""
    if value in NAMES:
        return value
    if isinstance(value, str | Path) and value and os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111
        return str(Path(value).expanduser().resolve())
    return str(value) if isinstance(value, Path) else value


def _listed(value: Any) -> Any:
    """One value, several, or several with commas between."""
    values = value if isinstance(value, list | tuple) else [value]
    return [part for each in values for part in (each.split(",") if isinstance(each, str) else [each])]


def _pairs(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    pairs = [str(pair).partition("=") for pair in _listed(value)]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("write it as question=NAME,answer=NAME")
    return {role.strip(): name.strip() for role, _, name in pairs}


def _size(value: Any) -> int:
    """Bytes, from a number of them or from a size with a unit."""
    try:
        size = int(TypeAdapter(ByteSize).validate_python(re.sub(r"(?i)(?<=\d)\s*([gm])$", r"\1b", str(value))))
    except ValidationError:
        size = 0
    if size < 10**6:
        raise ValueError("write it with a unit, as 5GB or 4.5GiB")
    return size


Size = Annotated[int, BeforeValidator(_size)]
Recompute = Literal["none", "cheap", "layers"]
Source = Annotated[str, BeforeValidator(_source), Field(min_length=1)]
Columns = Annotated[dict[str, str], BeforeValidator(_pairs)]
Rank = Annotated[int, BeforeValidator(lambda value: DEFAULT_RANK if value is True else value)]
RewardSpecs = Annotated[list[str | Callable[..., Any]], BeforeValidator(_listed)]
Weights = Annotated[list[float], BeforeValidator(_listed)]
Trackers = Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(_listed)]
Folder = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v), Field(min_length=1)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as invalid:
            raise PonderError(" ".join(dict.fromkeys(map(self._explain, invalid.errors())))) from None

    @classmethod
    def _explain(cls, error: Any) -> str:
        name = str(error["loc"][0])
        if error["type"] == "extra_forbidden":
            return f"Unknown setting {name!r}.{suggest(name, cls.model_fields)}"
        if error["type"] == "missing":
            return f"{flag(name)} is required."
        return f"{flag(name)} cannot be {error['input']!r}: {error['msg'].removeprefix('Value error, ')}."


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Reading(Settings):
    columns: Columns = Field(default={})
    """Which columns hold what, as question=Q,answer=A,response=R. Usual names need no help."""
    skip_bad_rows: bool = False
    """Leave out rows that cannot be read, and list them, instead of stopping."""


class Job(Reading):
    """What every command that runs a model takes."""

    model: Source
    """A Hub id, a model folder or a run folder."""
    data: Source
    """A built-in task (arithmetic, word-problems, countdown, letter-count), a file or a Hub id."""
    out: Folder
    """The run folder. The same command on the same folder resumes."""
    seed: int = 0
    """Decides the problems' order and every sample."""
    template: Source = "auto"
    """chat (the model's own), plain (think and answer tags, for base models) or a file. auto prefers chat."""
    system: str | None = None
    """A system message for problems that have none."""
    max_tokens: int | None = Field(default=None, ge=1)
    """The longest reply that is sampled. [default: 256, or 1024 on CUDA]"""
    max_prompt_tokens: int = Field(default=2048, ge=1)
    """Problems with longer prompts are left out and counted, never cut."""
    device: str | None = None
    """cpu, cuda, cuda:N or mps. [default: the best there is]"""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The weights' precision. [default: bfloat16 where the processor has it, else float32]"""
    quantize: bool = False
    """Hold the model's linear layers in 4 bits. Training then needs --lora (QLoRA)."""
    memory: Size | None = None
    """The most memory to use, as 5GB. [default: what is free]"""
    kv_gb: float | None = Field(default=None, gt=0)
    """Memory for sampling: keys, values and, on a CPU, packed weights. [default: planned]"""


class Training(Job):
    lr: float | None = Field(default=None, gt=0)
    """AdamW's learning rate. [default: by the model's size; 10 times higher with --lora]"""
    lora: Rank = Field(default=0, ge=0)
    """Train a LoRA adapter of this rank (16 if no number follows) instead of all weights."""
    freeze_embeddings: bool = False
    """Leave the input and output embeddings as they are."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """Gradients are scaled down to this norm."""
    batch_tokens: int | None = Field(default=None, ge=1)
    """Tokens in one backward pass. It sets memory use, not the gradient. [default: planned]"""
    recompute: Recompute | None = None
    """What the backward pass makes again: none, cheap (all but matrix products) or layers. [default: planned]"""
    save_every: int | None = Field(default=None, ge=1)
    """Steps between checkpoints. [default: every 5 minutes]"""
    eval_data: Source | None = None
    """Held-out problems. [default: a task's test set; for grpo, else a split of --data]"""
    eval_limit: int | None = Field(default=None, ge=1)
    """How many held-out problems are used. [default: 100, or 500 on CUDA]"""
    eval_every: int | None = Field(default=None, ge=1)
    """Steps between evaluations. [default: a quarter of the run, and at least 10]"""
    eval_temperature: float = Field(default=0.6, ge=0)
    """The temperature of evaluations; 0 is greedy."""
    no_eval: bool = False
    """Measure no held-out accuracy, and train on all of the data."""
    track: Trackers = Field(default=[])
    """Also send metrics to tensorboard or wandb."""

    def model_post_init(self, _: Any) -> None:
        if self.quantize and not self.lora:
            raise PonderError("Weights in 4 bits cannot be trained. Add --lora to --quantize.")


class GrpoSettings(Training):
    steps: int = Field(default=100, ge=1)
    """How many rollouts to learn from. Raise it to extend a run."""
    prompts_per_step: int | None = Field(default=None, ge=1)
    """Problems in each step. [default: 4, or 16 on CUDA]"""
    group_size: int = Field(default=8, ge=2)
    """Replies sampled for each problem."""
    temperature: float = Field(default=1.0, gt=0)
    """The temperature of rollouts."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: int = Field(default=0, ge=0)
    """Sample from this many of the likeliest tokens; 0 is all."""
    reward: RewardSpecs = Field(default=[])
    """accuracy, format or my.py:fn; repeat for several. Replaces the built-in accuracy and format."""
    reward_weights: Weights = Field(default=[])
    """A weight for each reward, as 1,0.2."""
    kl: float = Field(default=0.0, ge=0)
    """The coefficient of the KL term that keeps the model near its start."""
    clip: float = Field(default=0.2, gt=0)
    """How far the probability ratio may move from 1 before it is clipped."""
    updates: int = Field(default=1, ge=1)
    """Optimiser updates on each rollout."""
    mask_truncated: bool = False
    """Give replies that hit --max-tokens no loss."""
    resample: int = Field(default=0, ge=0)
    """Extra rounds in a step, at most, that replace groups of equal rewards with new problems."""
    patience: int = Field(default=10, ge=0)
    """Stop after this many steps in a row with nothing to learn from; 0 never stops."""


class SftSettings(Training):
    epochs: int = Field(default=1, ge=1)
    """Passes over the data."""
    steps: int | None = Field(default=None, ge=1)
    """Optimiser updates, in place of --epochs. Raise it to extend a run."""
    batch_size: int = Field(default=16, ge=1)
    """Traces in each step."""
    max_length: int = Field(default=16384, ge=2)
    """Traces longer than this, prompt included, are left out and counted, never cut."""
    in_order: bool = False
    """Take the traces in the data's order, as a curriculum, instead of shuffling them."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """cosine warms up over the first 5% of steps, then falls to a tenth."""


class EvalSettings(Job):
    out: Folder
    """The folder for the replies and the result."""
    limit: int | None = Field(default=None, ge=1)
    """Use only the first so many problems."""
    temperature: float = Field(default=0.6, ge=0)
    """0 is greedy."""


class GradeSettings(Reading):
    file: Source
    """Problems with a gold answer and a response column."""


class DemoSettings(Settings):
    out: Folder = "runs/demo"
    """The folder for the demo's runs. The same command on the same folder resumes."""
    seed: int = 0
    """Decides the problems and every sample."""
    device: str | None = None
    """cpu, cuda, cuda:N or mps. [default: the best there is]"""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The weights' precision. [default: bfloat16 where the processor has it, else float32]"""

"""Every command's settings. Flags, TOML keys and keyword arguments all come from these classes."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from ponder.core.algorithms import Algorithm
from ponder.core.errors import PonderError
from ponder.core.fields import (
    Assignments,
    Columns,
    Counts,
    Delimiters,
    Folder,
    MoreSources,
    Program,
    Rank,
    Recompute,
    RewardSpecs,
    Routes,
    Settings,
    Size,
    Source,
    Sources,
    Trackers,
    Url,
    Weights,
    source,
)
from ponder.core.records import DELIMITERS, Limits, Style


class Reading(Settings):
    columns: Columns = Field(default={})
    """Which columns hold what, as question=Q,answer=A,response=R. Usual names need no help."""
    skip_bad_rows: bool = False
    """Leave out rows that cannot be read, and list them, instead of stopping."""
    python: Program | None = Field(default=None, title="PATH")
    """For coding problems: the interpreter, or its environment, with the tests' libraries. [default: ponder's]"""
    time_limit: float = Field(default=Limits.seconds, gt=0)
    """For coding problems: seconds of processor time for each test."""
    memory_limit: Size = Field(default=Limits.memory, title="SIZE")
    """For coding problems: a program's memory, in bytes or as 4GB."""

    @property
    def limits(self) -> Limits:
        return Limits(self.python, self.time_limit, self.memory_limit)


class Running(Settings):
    """What every command that runs a model takes."""

    model: Source
    """A Hub id, a model folder or a run folder."""
    seed: int = 0
    """Decides the problems' order and every sample."""
    template: Source = "auto"
    """chat (the model's own), plain (think and answer tags, for base models) or a file. auto prefers chat."""
    system: str | None = None
    """A system message for problems that have none."""
    delimiters: Delimiters = DELIMITERS
    """What opens and what closes the model's thinking, as OPEN,CLOSE."""
    max_tokens: int | None = Field(default=None, ge=1)
    """The longest reply or, under a budget, the longest answer after thinking. [default: 256, or 1024 on CUDA]"""
    max_prompt_tokens: int = Field(default=2048, ge=1)
    """Problems with longer prompts are left out and counted, never cut."""
    device: str | None = None
    """cpu, cuda, cuda:N or mps. [default: the best there is]"""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The weights' precision. [default: bfloat16 if the processor and the model suit it, else float32]"""
    quantize: bool = False
    """Hold the model's linear layers in 4 bits. Training then needs --lora (QLoRA)."""
    memory: Size | None = None
    """The most memory to use, as 5GB. [default: what is free]"""
    kv_gb: float | None = Field(default=None, gt=0)
    """Memory for sampling: keys, values, logits and, on a CPU, packed weights. [default: planned]"""


class Job(Running, Reading):
    out: Folder
    """The run folder. The same command on the same folder resumes."""
    instruction: str | None = None
    """Text to add after every question, such as a request to box the answer."""
    devices: int = Field(default=1, ge=1, le=256)
    """How many of this machine's GPUs to use, with a process for each. For several machines, use torchrun."""
    rank_timeout: float = Field(default=60, ge=3)
    """With several processes: seconds of silence after which one counts as dead, and the job ends."""


class Thinking(Settings):
    """How a budget is kept."""

    min_thinking: int = Field(default=0, ge=0)
    """A floor under the budget: an attempt to stop before so many tokens is replaced with --extension."""
    thinking: Style = "auto"
    """forcing (s1) limits what is between the delimiters, window (Z1) the whole reply. auto follows the model."""
    closing: str | None = None
    """What is forced when thinking is cut. [default: "The answer is"; in a window, Z1's hint]"""
    extension: str = Field(default="Wait", min_length=1)
    """What is forced to make thinking go on."""


class Asking(Running, Thinking):
    """What the commands that only sample take. Their model may be on a server."""

    model: Folder = ""
    """A Hub id, a model folder or a run folder; with --url, the server's name for it if it has several."""
    temperature: float = Field(default=0.6, ge=0)
    """0 is greedy."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    url: Url | None = None
    """An OpenAI-compatible server to sample from. Its key is read from PONDER_API_KEY."""
    tokenizer: Source | None = None
    """With --url and a budget: a Hub id or folder with the model's tokenizer. [default: the model's name]"""
    concurrency: int = Field(default=16, ge=1, le=1024)
    """With --url: requests at a time."""
    retries: int = Field(default=5, ge=0)
    """With --url: how often a request that fails is repeated."""
    timeout: float = Field(default=1800, gt=0)
    """With --url: seconds to wait for a silent server."""

    @model_validator(mode="before")
    @classmethod
    def _locate(cls, values: dict[str, Any]) -> dict[str, Any]:
        if not (values.get("url") or values.get("model")):
            raise PonderError("--model is required, unless --url names a server.")
        if values.get("tokenizer") and not values.get("url"):
            raise PonderError("--tokenizer is for a server's model. Give --url, or leave it out.")
        return values if values.get("url") else values | {"model": source(values["model"])}


class Choosing(Asking):
    scorer: str | Callable[..., Any] | None = None
    """my.py:fn, called as a reward function is. It picks the best of several samples."""


class Training(Job):
    data: Source
    """A built-in task (arithmetic, word-problems, countdown, letter-count), a benchmark, a file or a Hub id."""
    mix: MoreSources = Field(default=[], title="DATA")
    """More data to train on, shuffled in."""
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
    recompute_above: int | None = Field(default=None, ge=1)
    """Sequences of up to this many tokens recompute nothing, in batches no larger. [default: planned]"""
    parallel: Literal["replicated", "sharded"] | None = None
    """With several devices: replicated has the whole model on each, sharded (FSDP2) a part. [default: planned]"""
    save_every: int | None = Field(default=None, ge=1)
    """Steps between checkpoints. [default: every 5 minutes]"""
    eval_data: Source | None = None
    """Held-out problems. [default: a task's test set, or else a split of --data]"""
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
        if self.quantize and self.parallel == "sharded":
            raise PonderError("Weights in 4 bits cannot be sharded. Leave out --quantize or --parallel.")


class GrpoSettings(Training, Thinking, Algorithm):
    steps: int = Field(default=100, ge=1)
    """How many rollouts to learn from. Raise it to extend a run."""
    prompts_per_step: int | None = Field(default=None, ge=1)
    """Problems in each step. [default: 4, or 16 on CUDA]"""
    group_size: int = Field(default=8, ge=2)
    """Replies sampled for each problem."""
    budgets: Counts = Field(default=[])
    """The most tokens of thinking. Of several, as 0,64,256, each group draws one."""
    temperature: float = Field(default=1.0, gt=0)
    """The temperature of rollouts."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: int = Field(default=0, ge=0)
    """Sample from this many of the likeliest tokens; 0 is all."""
    reward: RewardSpecs = Field(default=[])
    """Any of accuracy, format, tests, language, model:ID, judge:ID and my.py:fn. [default: accuracy and format]"""
    reward_weights: Weights = Field(default=[])
    """A weight for each reward, as 1,0.2."""
    reward_for: Routes = Field(default={}, title="SOURCE=REWARD")
    """Other rewards for one source: --data, one of --mix, or a value of a data_source column."""
    patience: int = Field(default=10, ge=0)
    """Stop after this many steps in a row with nothing to learn from; 0 never stops."""

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if self.refresh_every and not self.kl:
            raise PonderError("--refresh-every renews the reference of the KL term. Give --kl too.")


class SftSettings(Training):
    epochs: int = Field(default=1, ge=1)
    """Passes over the data."""
    steps: int | None = Field(default=None, ge=1)
    """Optimiser updates, in place of --epochs. Raise it to extend a run."""
    batch_size: int = Field(default=16, ge=1)
    """Traces in each step."""
    max_length: int = Field(default=16384 + 2048, ge=2)
    """Traces longer than this, prompt included, are left out and counted, never cut."""
    trace_format: Literal["auto", "tagged", "plain"] = "auto"
    """tagged puts thinking between the delimiters; plain (Z1) has none. auto tags if the template or a trace does."""
    include_wrong: bool = False
    """Also learn from rows whose `correct` column is false."""
    in_order: bool = False
    """Take the traces in the data's order, as a curriculum, instead of shuffling them."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """cosine warms up over the first 5% of steps, then falls to a tenth."""

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if self.steps and self.epochs > 1:
            raise PonderError("--steps and --epochs both set the run's length. Give one of them.")


class EvalSettings(Choosing, Job):
    data: Sources
    """Benchmarks (such as gsm8k,math500,aime24), built-in tasks, files or Hub ids. Several also get their mean."""
    budgets: Counts = Field(default=[])
    """The most tokens of thinking, as 0,64,256. Add more to extend a run. [default: no budget]"""
    samples: int = Field(default=1, ge=1)
    """Replies to each problem. Raise it to extend a run."""
    limit: int | None = Field(default=None, ge=1)
    """Use only the first so many problems of each set."""
    skip_failed: bool = False
    """With --url: leave out, and count, the problems whose requests keep failing, instead of stopping."""


class SampleSettings(Asking, Job):
    free: ClassVar[frozenset[str]] = frozenset({"limit", "samples", "only_correct"})
    data: Source
    """The problems: a file, a Hub id, a benchmark or a built-in task."""
    out: Folder = Field(title="FILE")
    """The traces, as JSON Lines. The same command resumes, from a folder beside it."""
    samples: int = Field(default=4, ge=1)
    """Traces for each problem. Raise it to add more."""
    limit: int | None = Field(default=None, ge=1)
    """Use only the first so many problems. Raise it to go on."""
    max_tokens: int | None = Field(default=None, ge=1)
    """The longest trace. [default: 256, or 1024 on CUDA, or 8192 with --url]"""
    budget: int | None = Field(default=None, ge=0)
    """The most tokens of thinking. --max-tokens is then for the answer."""
    only_correct: bool = False
    """Leave wrong traces out of the file: rejection sampling. curate and sft do that in any case."""
    skip_failed: bool = False
    """With --url: leave out, and count, the problems whose requests keep failing, instead of stopping."""


class AskSettings(Choosing):
    question: str | None = None
    """With none, the command is a chat."""
    budget: int | None = Field(default=None, ge=0)
    """The most tokens of thinking. [default: 1024, or 4096 on CUDA; none with --url]"""
    votes: int = Field(default=1, ge=1)
    """The most samples to choose an answer from."""
    vote: Literal["settled", "majority", "weighted"] = "settled"
    """settled is a majority that stops once its outcome is clear; weighted counts each sample by its confidence."""


class GradeSettings(Reading):
    file: Source
    """Problems with a gold answer and a response column."""
    scorer: str | Callable[..., Any] | None = None
    """my.py:fn, called as a reward function is. It picks the best of several replies to a problem."""


class ReportSettings(Settings):
    runs: Sources
    """Run folders. Several are compared with the first."""
    out: Folder | None = None
    """The HTML file. [default: report.html in the run's folder; for several runs, comparison.html here]"""
    charts: Literal["png", "svg"] | None = None
    """Also save each chart in this format, beside the report."""


class RunSettings(Settings):
    recipe: Folder
    """A TOML file, or the name of a recipe that comes with ponder."""
    out: Folder | None = None
    """The folder for its stages. Finished ones are kept. [default: runs/RECIPE]"""
    dry_run: bool = False
    """Check the recipe and show its plan, but run nothing."""
    set: Assignments = Field(default={}, title="NAME=VALUE")
    """Change a shared setting, or one stage's as STAGE.NAME=VALUE. Repeat for several."""
    seed: int | None = None
    """For every stage that does not set its own."""
    device: str | None = None
    """cpu, cuda, cuda:N or mps. [default: the best there is]"""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The weights' precision. [default: bfloat16 if the processor and the model suit it, else float32]"""


class ExportSettings(Settings):
    run: Folder
    """A finished run. Of a recipe, the last model that it trained."""
    out: Folder | None = None
    """The folder to write. [default: export, in the run's folder]"""
    adapter: bool = False
    """Write a LoRA run's adapter, instead of merging it into its base."""
    results: MoreSources = Field(default=[], title="DIR")
    """Evaluations of the model, for its card. Those of its own run or recipe are there already."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The weights' precision. [default: the run's]"""
    device: str | None = None
    """Where the export is checked. [default: cpu]"""


class DemoSettings(Settings):
    out: Folder = "runs/demo"
    """The folder for the demo's runs. The same command on the same folder resumes."""
    seed: int = 0
    """Decides the problems and every sample."""
    device: str | None = None
    """cpu, cuda, cuda:N or mps. [default: the best there is]"""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The weights' precision. [default: bfloat16 if the processor and the model suit it, else float32]"""

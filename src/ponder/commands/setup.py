"""What the commands that run a model share: defaults that suit the machine, loading, and starting the loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from ponder.commands import planning
from ponder.commands.reporting import leaving_report
from ponder.core import team
from ponder.core.defaults import MAX_TOKENS, SIZES
from ponder.core.errors import PonderError
from ponder.core.events import Working, counted, log
from ponder.core.records import Problem, Sampling
from ponder.core.run import Row, RunFolder
from ponder.core.settings import Running, Training
from ponder.data import fingerprint
from ponder.engine import Engine, Scorer
from ponder.evaluate.accuracy import Evaluation
from ponder.models import memory
from ponder.models.device import choose_device, choose_dtype
from ponder.models.load import is_blurred, load_policy
from ponder.models.policy import Policy
from ponder.models.sharding import Sharded
from ponder.thinking.budget import Budget
from ponder.thinking.prompts import Prompted, prompt_all
from ponder.train.loop import Loop, Method

J = TypeVar("J", bound=Running)


def fill(settings: J, **defaults: Any) -> J:
    """The settings, with these values for those that the user left open."""
    return settings.model_copy(update={k: v for k, v in defaults.items() if getattr(settings, k, 0) is None})


def for_device(settings: J) -> J:
    device = choose_device(settings.device)
    sizes = {name: values[device.type != "cuda"] for name, values in SIZES.items()}
    return fill(settings, device=str(device), **sizes)


def usual_reply(policy: Policy) -> int:
    """The default of --max-tokens, which takes at most half of a short context."""
    usual = MAX_TOKENS[policy.device.type != "cuda"]
    return min(usual, (policy.context or 2 * usual) // 2)


def load(settings: J, earlier: Row) -> tuple[J, Policy]:
    """The model, and the settings with its precision. `earlier` are those of a run that is being resumed."""
    chosen = fill(settings, dtype=choose_dtype(choose_device(settings.device)))
    policy = load_as(chosen, partial(planning.admit, chosen, earlier))
    if settings.dtype or earlier.get("dtype") == chosen.dtype or not is_blurred(policy):
        return chosen, policy
    log.info("This model's logits are too large for bfloat16 to tell them apart, so it runs in float32.")
    del policy
    return load(fill(settings, dtype="float32"), earlier)


def load_as(settings: Running, admit: Callable[[Any], None] = lambda skeleton: None) -> Policy:
    log.info(Working("loading the model"))
    own = settings.model_dump(include={"lora", "freeze_embeddings", "delimiters"})
    return load_policy(
        settings.model,
        choose_device(settings.device),
        settings.dtype or "float32",
        template=settings.template,
        system=settings.system,
        seed=settings.seed,
        quantize=settings.quantize,
        admit=admit,
        **own,
    )


def start_engine(
    settings: J, policy: Policy, earlier: Row, longest: int = 0, prompts: Sequence[int] = (0,)
) -> tuple[J, Engine]:
    """The settings with their memory planned, and an engine to match. The lengths are of what it trains on."""
    settings = settings.model_copy(update=planning.plan(settings, policy, longest, earlier, prompts))
    taken, allowed = memory.standing(policy.device, settings.memory)
    return settings, Engine(policy, int((settings.kv_gb or 0) * 1e9), allowed - taken)


def learner(settings: Training, policy: Policy) -> Policy:
    """What trains: the policy itself, or its sharded twin."""
    return Sharded(policy) if settings.parallel == "sharded" and team.size() > 1 else policy


def default_lr(settings: Training, policy: Policy, for_large_models: float) -> float:
    """Small models need larger steps: ten times larger at 150M weights, and as given from 1.5B up."""
    factor = min(max(1.5e9 / policy.core.num_parameters(), 1), 10) * (10 if settings.lora else 1)
    return float(f"{min(for_large_models * factor, 3e-4):.1e}")


def evaluation(
    settings: Training, engine: Engine, problems: Sequence[Problem], score: Scorer, budget: Budget | None = None
) -> Evaluation | None:
    assert settings.max_tokens
    if not problems:
        return None
    sampling = Sampling(settings.max_tokens, settings.eval_temperature)
    return Evaluation(
        engine, prompts(settings, engine.policy, problems, budget), sampling, score, settings.seed, budget
    )


def prompts(settings: Running, policy: Policy, problems: Sequence[Problem], budget: Budget | None) -> list[Prompted]:
    assert settings.max_tokens
    return prompt_all(policy.chat, policy.context, problems, settings.max_prompt_tokens, settings.max_tokens, budget)


def train(
    method: Method,
    settings: Training,
    folder: RunFolder,
    problems: Sequence[Problem],
    used: int,
    evaluate: Evaluation | None,
    **contents: str,
) -> Row:
    """Run the loop, unless the folder already holds the finished run. Of the problems, `used` fit the model."""
    with method.passes.policy.gathered() as policy:
        contents |= {"model": policy.fingerprint(), "data": fingerprint(problems)}
    if evaluate:
        contents["eval_data"] = fingerprint([each.problem for each in evaluate.problems])
    folder.check(settings, contents)
    if summary := _finished(folder, method.steps):
        log.info("The run in %s has already finished.", folder.path)
        with leaving_report(folder):
            return summary
    settings = fill(settings, eval_every=max(10, -(-method.steps // 4)))
    folder.begin(settings, contents)
    ranks = f", {settings.parallel or 'replicated'} over {team.size()} ranks" * (team.size() > 1)
    where = f"on {settings.device} in {settings.dtype}{ranks}"
    log.info("Training on %s for %s, %s.", counted(used, "problem"), counted(method.steps, "step"), where)
    with leaving_report(folder):
        loop = Loop(method, settings, folder, evaluate)
        summary = loop.run({"problems": used, "too_long": len(problems) - used})
    team.wait()  # for the report, since a rank that fails ends the job
    if loop.halt and loop.halt.failed:
        raise PonderError(f"Stopped at step {loop.step}. {loop.halt.reason}")
    return summary


@team.leading
def _finished(folder: RunFolder, steps: int) -> Row | None:
    summary = folder.summary()
    whole = summary and summary["steps"] == steps and not summary["stopped"] and (folder.path / "model").is_dir()
    return summary if whole else None


@contextmanager
def within_memory(settings: Running) -> Iterator[None]:
    try:
        with memory.claimed(choose_device(settings.device), settings.memory):
            yield
    except RuntimeError as error:
        if not memory.is_exhausted(error):
            raise
        if team.size() > 1 and isinstance(settings, Training):
            raise PonderError(
                "The device ran out of memory. Lower --batch-tokens, or give --parallel sharded and --recompute "
                "layers, and the run resumes. Failing that, use more devices, --lora or shorter sequences."
            ) from error
        raise PonderError(
            "The device ran out of memory, even for one sequence at a time. Free some or raise --memory, and the "
            "run resumes. Failing that, use --lora, --quantize, shorter sequences or a smaller model."
        ) from error

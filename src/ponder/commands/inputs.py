"""Reading a job's problems, before any model loads."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from ponder.core.errors import PonderError
from ponder.core.events import log
from ponder.core.records import Problem
from ponder.core.settings import Job, Training
from ponder.data import hold_out, load_problems, without
from ponder.data.tasks import TASKS

Need = Collection[Literal["question", "gold", "response"]]


def read(settings: Job, source: str, need: Need, split: Literal["train", "test"]) -> list[Problem]:
    problems = load_problems(
        source,
        need=need,
        columns=settings.columns,
        split=split,
        seed=settings.seed,
        skip_bad_rows=settings.skip_bad_rows,
    )
    return [_instructed(problem, settings.instruction) for problem in problems] if settings.instruction else problems


def _instructed(problem: Problem, instruction: str) -> Problem:
    *earlier, last = problem.messages
    return replace(problem, messages=[*earlier, last | {"content": f"{last['content']}\n\n{instruction}"}])


def read_held_out(settings: Training, need: Need) -> list[Problem]:
    """The held-out problems that the settings name: --eval-data, or a built-in task's test set."""
    if settings.no_eval and settings.eval_data:
        raise PonderError("--no-eval and --eval-data contradict each other. Give one of them.")
    source = settings.eval_data or (settings.data if settings.data in TASKS and not settings.no_eval else None)
    if not source:
        return []
    try:
        return read(settings, source, need, "test")
    except PonderError:
        # --columns may describe the training data alone.
        with suppress(PonderError):
            if settings.columns:
                return read(settings.model_copy(update={"columns": {}}), source, need, "test")
        raise


def separate(
    problems: list[Problem], held_out: list[Problem], limit: int, *, split: bool
) -> tuple[list[Problem], list[Problem]]:
    """Training and held-out problems with no question in common. With `split`, the data can give up its own."""
    if held_out:
        kept = without(problems, held_out)
        if not kept:
            raise PonderError("Every training problem is also in --eval-data. Name other problems there, or none.")
        if len(kept) < len(problems):
            log.warning("Left out %d training problems that are also held out.", len(problems) - len(kept))
        return kept, held_out[:limit]
    if split:
        problems, held_out = hold_out(problems, limit)
        if not held_out:
            log.warning("There are too few problems to hold any out. Name some with --eval-data.")
    return problems, held_out

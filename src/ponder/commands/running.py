"""ponder.run: a loop over the other commands."""

import gc
import hashlib
import json
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ponder.commands.command import command
from ponder.commands.curating import curate
from ponder.commands.measuring import eval
from ponder.commands.preferences import open_rewards
from ponder.commands.reporting import report
from ponder.commands.sampling import sample
from ponder.commands.training import grpo, sft
from ponder.core.disk import writing
from ponder.core.errors import OtherRun, PonderError
from ponder.core.events import log
from ponder.core.recipe import PATHS, REWARDS, Recipe, Step, locate_recipe, named_in
from ponder.core.run import Row, RunFolder, open_run
from ponder.core.settings import GrpoSettings, RunSettings, Thinking
from ponder.data.files import SUFFIXES
from ponder.data.layout import check_roles
from ponder.data.load import check_source
from ponder.models.locate import locate
from ponder.sandbox.walls import interpreter
from ponder.thinking.budget import budgets_of
from ponder.verify import Rewards

COMMANDS: dict[str, Any] = {each.__name__: each for each in (sample, curate, sft, grpo, eval)}


@command(RunSettings)
def run(settings: RunSettings) -> Row:
    """Run a recipe: a file of stages, each of which may use an earlier one's model or data."""
    overrides = {name: _value(text) for name, text in settings.set.items()}
    overrides |= settings.model_dump(include={"seed", "device", "dtype"}, exclude_none=True)
    out = settings.out or f"runs/{Path(settings.recipe).stem}"
    recipe = load_recipe(settings.recipe, out, overrides)
    about = {"recipe": str(recipe.path), "about": recipe.about}
    if settings.dry_run:
        return about | {"plan": list(_plan(recipe))}
    with open_run(out, "run", settings) as folder:
        folder.begin(settings, {})
        summary = folder.finish(about | carry_out(recipe, folder))
        written = report(runs=[str(recipe.out)])
        return folder.finish(summary | {"differences": written["differences"], "report": written["report"]})


def load_recipe(name: str, out: str, overrides: Row) -> Recipe:
    """With all checked that can be without loading a model or asking the network."""
    settings = {name: function.settings for name, function in COMMANDS.items()}
    recipe = Recipe(locate_recipe(name), Path(out).expanduser().resolve(), settings, overrides)
    made = {str(step.out) for step in recipe.steps}
    for step in recipe.steps:
        try:
            _check(step, made)
        except PonderError as error:
            raise PonderError(f"Stage {step.name}: {error}") from None
    return recipe


def carry_out(recipe: Recipe, folder: RunFolder) -> Row:
    folder.reopen("stages")
    stamps = _stamps(recipe)
    results = {}
    for number, step in enumerate(recipe.steps, 1):
        stamp = _stamp(step)
        kept = stamps.get(step.name) == stamp and _is_finished(step)
        log.info("%d/%d  %s: %s", number, len(recipe.steps), step.name, "kept" if kept else f"ponder {step.command}")
        if not kept:
            folder.append("stages", [{"name": step.name, "stamp": None}])
            _run(step, recipe.out)
            folder.append("stages", [{"name": step.name, "stamp": stamp}])
        if step.evaluates:
            result = results[step.evaluates] = (RunFolder(step.folder, "eval").summary() or {})["results"][-1]
            log.info("%s gets %.1f%% right.", step.evaluates, 100 * (result["accuracy"] or 0))
    folders = {step.evaluates: str(step.folder.relative_to(recipe.out)) for step in recipe.steps if step.evaluates}
    steps = [{"name": step.name, "command": step.command, "out": str(step.out)} for step in recipe.steps]
    return {"stages": results, "steps": steps, "evaluations": folders, "compared": recipe.groups}


def _run(step: Step, out: Path) -> None:
    """Each command resumes or extends its own folder, and knows when it cannot. What it refuses is set aside."""
    try:
        try:
            COMMANDS[step.command](**step.values)
        except OtherRun:
            aside = next(path for n in count(1) if not (path := out / "replaced" / str(n) / step.name).exists())
            log.warning("%s has changed, so it starts again. The old one is in %s.", step.name, aside)
            with writing(aside):
                aside.mkdir(parents=True)
                for old in filter(Path.exists, dict.fromkeys([step.out, step.folder])):
                    old.rename(aside / old.name)
        else:
            return
        gc.collect()
        COMMANDS[step.command](**step.values)
    except PonderError as error:
        raise PonderError(f"Stage {step.name}: {error}") from error
    finally:
        gc.collect()  # or its model would count against the next stage's memory


def _plan(recipe: Recipe) -> Iterator[Row]:
    stamps, stale = _stamps(recipe), set[str]()
    for step in recipe.steps:
        kept = stamps.get(step.name) == _stamp(step) and _is_finished(step) and stale.isdisjoint(named_in(step.values))
        stale |= set() if kept else {str(step.out)}
        state = "kept" if kept else "to update" if step.folder.exists() else "to run"
        yield {"name": step.name, "command": step.command, "state": state, "settings": step.values}


def _check(step: Step, made: set[str]) -> None:
    settings = COMMANDS[step.command].settings(**step.values)
    if isinstance(settings, Thinking):
        budget = getattr(settings, "budget", None)
        budgets_of(settings, getattr(settings, "budgets", [] if budget is None else [budget]))
    if isinstance(settings, GrpoSettings):
        for name in settings.reward_for.keys() - {settings.data, *settings.mix}:
            if Path(name).suffix in SUFFIXES:  # or else it may be a value of data_source
                raise PonderError(f"reward_for names {name}, which is neither its data nor in its mix.")
        if made.isdisjoint(named_in(step.values, REWARDS)):
            with open_rewards(settings):
                pass
    if scorer := getattr(settings, "scorer", None):
        Rewards([scorer])
    if settings.python:
        interpreter(settings.python)
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", getattr(settings, "device", None) or "cpu"):
        raise PonderError("device is cpu, cuda, cuda:N or mps.")
    check_roles(settings.columns)
    for name, value in settings.model_dump(include=PATHS, exclude_none=True).items():
        for source in [each for each in (value if isinstance(value, list) else [value]) if each and each not in made]:
            if name in ("model", "tokenizer", "judge"):
                served = name != "tokenizer" and (step.values.get("url") or step.values.get("judge_url"))
                _ = served or locate(source)
            elif name in ("template", "rubric"):
                if source not in ("auto", "chat", "plain") and not os.path.isfile(source):  # noqa: PTH113
                    raise PonderError(f"There is no file {source}.")
            else:
                check_source(source, "train" if name in ("data", "mix") and step.command != "eval" else "test")


def _stamp(step: Step) -> str:
    """A hash of its settings and of the files that they name. A model's files go by their sizes and times."""
    digest = hashlib.blake2b(json.dumps([step.command, step.values], sort_keys=True, default=str).encode())
    for path in (Path(each.partition(":")[0]).expanduser() for each in named_in(step.values)):
        if not os.path.exists(path) or not path.name:  # noqa: PTH110 (it takes a name of any length)
            continue
        if path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "blake2b").digest())
        for each in sorted((path / "model" if (path / "model").is_dir() else path).rglob("*")):
            digest.update(f"{each.name} {each.stat().st_size} {each.stat().st_mtime_ns}".encode())
    for spec in named_in(step.values, REWARDS):
        if re.fullmatch(r"(.+\.py|[\w.]+):[\w.]+", spec):  # its code may be in other files too
            digest.update(Rewards([spec]).fingerprint().encode())
    return digest.hexdigest()[:32]


def _stamps(recipe: Recipe) -> dict[str, str | None]:
    return {row["name"]: row["stamp"] for row in RunFolder(recipe.out, "run").read("stages")}


def _is_finished(step: Step) -> bool:
    product = step.out / "model" if step.command in ("sft", "grpo") else step.out
    return product.exists() and (step.folder / "summary.json").exists()


def _value(text: Any) -> Any:
    """As TOML reads it, or else as it stands."""
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"] if isinstance(text, str) else text
    return text

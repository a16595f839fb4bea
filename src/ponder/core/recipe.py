"""A recipe's file, and the plain list of steps that it stands for."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from ponder.core.errors import PonderError, suggest
from ponder.core.fields import NAMES, Settings
from ponder.core.outputs import folder_beside
from ponder.core.run import Row, read_toml

SHIPPED = Path(__file__).parents[1] / "recipes"
MAKES = {"sample": "data", "curate": "data", "sft": "model", "grpo": "model", "eval": "figures"}
MODELS = {"model", "tokenizer", "judge"}  # the settings that take a model; any other takes data
PATHS = {*MODELS, "data", "mix", "eval_data", "decontaminate", "weak", "strong", "template", "rubric"}
REWARDS = {"reward", "reward_for", "scorer"}  # which name a file of code, or a model after a prefix
PREFIX = re.compile(r"(?:model:|judge:)?")
MOST_STEPS = 1000
_NAME = re.compile(r"[A-Za-z0-9][\w=+-]*", re.ASCII)

Choices = dict[str, str]  # the arm that was taken at each stage that fans out


@dataclass(frozen=True)
class Step:
    stage: str
    choices: Choices
    command: str
    values: Row  # its settings, as the command takes them
    out: Path
    evaluates: str | None = None  # the name that its result goes under

    @property
    def name(self) -> str:
        return "/".join([self.stage, *self.choices.values()])

    @property
    def folder(self) -> Path:
        return folder_beside(self.out) if MAKES[self.command] == "data" else self.out


def locate_recipe(name: str) -> Path:
    known = sorted(each.stem for each in SHIPPED.glob("*.toml"))
    if name in known:
        return SHIPPED / f"{name}.toml"
    if not (path := Path(name).expanduser()).is_file():
        raise PonderError(
            f"There is no recipe {name!r}.{suggest(name, known)} Name a file, or one of {', '.join(known)}."
        )
    return path.resolve()


class Recipe:
    def __init__(self, path: Path, out: Path, commands: Mapping[str, type[Settings]], overrides: Row) -> None:
        self.path, self.out, self.commands = path, out, commands
        file = read_toml(path)
        _check_keys(file, ["about", "settings", "evaluate", "stages", "compare"], "The recipe has no part")
        self.about = str(file.get("about", ""))
        self.shared, self.evaluate = (_table(file.get(part, {}), part) for part in ("settings", "evaluate"))
        self.stages = {name: _table(each, name) for name, each in _table(file.get("stages", {}), "stages").items()}
        if not self.stages:
            raise PonderError(f'{path} has no stages. Each is a table, such as [stages.train] with run = "grpo".')
        self.overrides = {key.replace("-", "_") if "." not in key else key: value for key, value in overrides.items()}
        self.steps: list[Step] = []
        self._taken: set[str] = {"seed", "device", "dtype"}  # the overrides that some step has
        for name, table in self.stages.items():
            try:
                self._add(name, dict(table))
            except PonderError as error:
                raise PonderError(f"Stage {name}: {error}") from None
        used = {name for step in self.steps for name in self.commands[step.command].model_fields}
        _check_keys(self.shared, sorted(used), "No stage has the setting")
        paths = [f"{stage}.{name}" for stage in [*self.stages, "evaluate"] for name in used]
        _check_keys(
            {_underscored(key): 0 for key in self.overrides},
            [*used, *paths, "device", "dtype", "seed"],
            "--set: no stage has the setting",
        )
        for key in {_underscored(key) for key in self.overrides} - self._taken:
            raise PonderError(f"--set {key} changes no stage. Where a stage has its own, name it: STAGE.{key}.")
        self.groups = self._groups(file.get("compare", []))

    def _add(self, stage: str, table: Row) -> None:
        command, evaluated = table.pop("run", None), table.pop("evaluate", True)
        if not isinstance(command, str) or command not in MAKES:
            raise PonderError(f"run must be one of {', '.join(MAKES)}.{suggest(str(command), MAKES)}")
        if (
            not _NAME.fullmatch(stage)
            or stage.startswith(("eval-", "replaced", "checkpoints"))
            or stage in ("model", "stages")
        ):
            raise PonderError("give it another name, of letters, digits and hyphens.")
        if not isinstance(evaluated, bool):
            raise PonderError("evaluate is true or false. To measure it in another way, add an eval stage.")
        for arm, own in _arms(table.pop("arms", {}), table.pop("vary", {})).items():
            if clash := own.keys() & self._set_for(stage).keys():
                raise PonderError(f"its arms differ in {min(clash)}, which --set would make the same.")
            values = self._layered(stage, command, table | own)
            for choices in self._choices(values):
                choices = choices | ({stage: arm} if arm else {})
                step = self._append(stage, choices, command, self._resolved(values, choices))
                if self.evaluate and evaluated and MAKES[command] == "model":
                    # It is prompted as it was trained.
                    alike: Row = {
                        name: values[name] for name in ("system", "delimiters", "instruction") if name in values
                    }
                    measuring = self._resolved(self._layered("evaluate", "eval", alike), choices)
                    self._append(f"eval-{stage}", choices, "eval", measuring | {"model": str(step.out)})

    def _layered(self, stage: str, command: str, own: Row) -> Row:
        """The shared settings, under the stage's own. What is set from outside replaces them in the same order."""
        fields = self.commands[command].model_fields
        if "out" in own | self.shared | self.evaluate:
            raise PonderError("out is chosen for it, inside the recipe's --out.")
        layers = [(self.shared, ""), *[(self.evaluate, "evaluate")] * (command == "eval"), (own, stage)]
        values: Row = {}
        origins: dict[str, str] = {}
        for table, scope in layers:
            changes = self._set_for(scope)
            layer = {name: value for name, value in (table | changes).items() if scope or name in fields}
            values |= layer
            origins |= {name: f"{scope}.{name}".lstrip(".") * (name in changes) for name in layer}
        self._taken |= set(origins.values())
        return values

    def _set_for(self, scope: str) -> Row:
        scoped = ((_underscored(key).rpartition("."), value) for key, value in self.overrides.items())
        return {name: value for (where, _, name), value in scoped if where == scope}

    def _choices(self, values: Row) -> list[Choices]:
        """A stage fans out with every stage that it names. Arms that come from the same choice stay together."""
        combined: list[Choices] = [{}]
        for reference in [name for name in named_in(values) if name.startswith("@")]:
            steps = self._named(reference)
            arms = [step.choices for step in steps] if len(steps) > 1 else [{}]
            combined = [a | b for a, b in product(combined, arms) if all(a.get(k, v) == v for k, v in b.items())]
        return combined

    def _named(self, reference: str) -> list[Step]:
        stage, *arms = reference[1:].split("/")
        steps = [each for each in self.steps if each.stage == stage and set(arms) <= set(each.choices.values())]
        steps = [each for each in steps if each.name == reference[1:]] or steps
        if not steps:
            names = [f"@{name}" for each in self.steps for name in (each.stage, each.name)]
            raise PonderError(f"{reference} names no earlier stage.{suggest(reference, names)}")
        return steps

    def _resolved(self, values: Row, choices: Choices) -> Row:
        def resolve(key: str, value: Any) -> Any:
            if isinstance(value, list):
                return [resolve(key, each) for each in value]
            if isinstance(value, dict):
                return {resolve("data", k) if key == "reward_for" else k: resolve(key, v) for k, v in value.items()}
            if not isinstance(value, str) or key not in PATHS | REWARDS:
                return value
            name = PREFIX.sub("", value, count=1) if key in REWARDS else value
            prefix = value.removesuffix(name)
            if not name.startswith("@"):
                local = self.path.parent / name.partition(":")[0]
                is_path = name and name not in NAMES and (prefix or key not in REWARDS or ".py:" in name)
                return prefix + str(self.path.parent / name) if is_path and os.path.exists(local) else value  # noqa: PTH110
            steps, wanted = self._named(name), "model" if key in MODELS | REWARDS else "data"
            steps = [s for s in steps if len(steps) == 1 or s.choices.items() <= choices.items()]
            if len(steps) != 1 or MAKES[steps[0].command] != wanted:
                raise PonderError(f"{key} needs one stage's {wanted}, which {name} is not.")
            return prefix + str(steps[0].out)

        return {key: resolve(key, value) for key, value in values.items()}

    def _append(self, stage: str, choices: Choices, command: str, values: Row) -> Step:
        name = "/".join([stage, *choices.values()])
        out = self.out / (name + ".jsonl" * (MAKES[command] == "data"))
        evaluates = name.removeprefix("eval-") if command == "eval" else None
        self.commands[command](**values, out=str(out))
        if len(self.steps) == MOST_STEPS:
            raise PonderError(f"the recipe fans out into more than {MOST_STEPS:,} steps.")
        self.steps.append(Step(stage, choices, command, values | {"out": str(out)}, out, evaluates))
        return self.steps[-1]

    def _groups(self, asked: Any) -> list[list[str]]:
        """What is compared, each with its first: the arms of a stage, and the stages that have none."""
        names = [step.evaluates for step in self.steps if step.evaluates]
        if not (isinstance(asked, list) and all(isinstance(group, list) for group in asked)):
            raise PonderError('compare is a list of lists of stages, such as [["base", "trained"]].')
        _check_keys({str(name): 0 for group in asked for name in group}, names, "compare: no evaluated stage is named")
        arms = [[name for name in names if name.startswith(f"{stage}/")] for stage in self.stages]
        return [group for group in [*(asked or [[n for n in names if "/" not in n]]), *arms] if len(group) > 1]


def _arms(named: Any, varied: Any) -> dict[str, Row]:
    """Every named arm with every combination of the varied values."""
    axes = [{name: _table(own, name) for name, own in _table(named, "arms", plain=True).items()}] if named else []
    for key, values in _table(varied, "vary").items():
        if not isinstance(values, list) or not values:
            raise PonderError(f"vary.{key} must be a list of values.")
        labels = [re.sub(r"[^\w+-]+", "_", str(each).rpartition("/")[2].lstrip("@"), flags=re.ASCII) for each in values]
        if len(set(labels)) < len(labels):
            raise PonderError(f"vary.{key} has two values of one name. Use arms to name them.")
        axes.append({f"{key}={label}": {key: value} for label, value in zip(labels, values, strict=True)})
    if bad := [name for axis in axes for name in axis if not _NAME.fullmatch(name)]:
        raise PonderError(f"the arm {bad[0]!r} needs a name of letters, digits and hyphens.")
    arms = product(*(axis.items() for axis in axes))
    return {"+".join(name for name, _ in arm): {k: v for _, own in arm for k, v in own.items()} for arm in arms}


def named_in(values: Row, keys: set[str] = PATHS | REWARDS) -> Iterator[str]:
    """The data, models and files of code that these settings name."""

    def within(value: Any) -> Iterator[str]:
        if isinstance(value, list | dict):
            for each in value.values() if isinstance(value, dict) else value:
                yield from within(each)
        elif isinstance(value, str):
            yield PREFIX.sub("", value, count=1)

    return within([value for key, value in values.items() if key in keys])


def _table(value: Any, name: str, plain: bool = False) -> Row:
    if not isinstance(value, dict):
        raise PonderError(f"{name} must be a table.")
    return value if plain or name == "stages" else {_underscored(key): each for key, each in value.items()}


def _underscored(key: str) -> str:
    scope, dot, name = key.rpartition(".")
    return scope + dot + name.replace("-", "_")


def _check_keys(table: Row, known: list[str], complaint: str) -> None:
    for key in table:
        if key not in known:
            raise PonderError(f"{complaint} {key!r}.{suggest(key, known)}")

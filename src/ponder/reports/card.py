"""A model card: what a run was given, and what was measured of it. It holds no path of the machine."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ponder.core.errors import PonderError
from ponder.core.events import counted
from ponder.core.run import FREE, Row, RunFolder
from ponder.reports import wording


def model_card(top: Path, run: RunFolder, evaluations: Sequence[str], *, adapter: bool) -> str:
    config, summary = run.config(), run.summary() or {}
    about = config.pop("run")
    header = {"library_name": "peft" if adapter else "transformers", "pipeline_tag": "text-generation"}
    header |= {} if Path(config["model"]).is_absolute() else {"base_model": config["model"]}
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---", ""]
    lines += [f"# {_text(top.resolve().name)}", ""]
    lines.append(
        f"Trained with ponder {about['versions']['ponder']}: {counted(summary['steps'], 'step')} of "
        f"`ponder {about['command']}` on {_text(config['data'])}, from {_text(config['model'])}. "
        "It generates as its evaluations did."
    )
    if config.get("instruction"):
        lines += ["", f"Every question ended with this, so add it to yours: {_text(config['instruction'])}"]
    tables = {}
    if summary["evaluations"]:
        tables["Held out, in training"] = wording.results_table(
            "step", {str(e["step"]): e for e in summary["evaluations"]}
        )
    for folder in [*_beside(top, run), *(_evaluation(Path(each), run) for each in evaluations)]:
        own = folder.config()
        for title, table in wording.evaluation_tables(folder.summary() or {}).items():
            tables[
                f"{_text(own['data'])} at temperature {own['temperature']}: {_text(title)} ({_text(folder.path.name)})"
            ] = table
    lines += ["", "## Results", *([] if tables else ["", "None were measured."])]
    for title, table in tables.items():
        lines += ["", f"{title}:", "", *_markdown(table)]
    shown = [[name, _text(value)] for name, value in config.items() if name not in FREE and value not in ([], {})]
    return "\n".join([*lines, "", "## Settings", "", *_markdown([["setting", "value"], *shown]), ""])


def _beside(top: Path, run: RunFolder) -> list[RunFolder]:
    """The evaluations of this model that its recipe made."""
    found = (
        RunFolder(path.parent, "eval") for depth in ("*", "*/*") for path in sorted(top.glob(f"{depth}/summary.json"))
    )
    return [each for each in found if (each.path / "config.toml").is_file() and _is_of(each, run)]


def _evaluation(path: Path, run: RunFolder) -> RunFolder:
    folder = RunFolder(path, "eval")
    if not ((path / "config.toml").is_file() and folder.summary() and _is_of(folder, run)):
        raise PonderError(f"{path} is not a finished ponder eval of the model that is being exported.")
    return folder


def _is_of(evaluation: RunFolder, run: RunFolder) -> bool:
    config: Row = evaluation.config()
    same = config["run"]["command"] == "eval" and Path(config["model"]) in (
        run.path.resolve(),
        run.path.resolve() / "model",
    )
    # A run that was extended afterwards has another model.
    return same and (evaluation.path / "config.toml").stat().st_mtime >= (run.path / "model").stat().st_mtime


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        return ", ".join(f"{_text(k)}: {_text(value[k])}" if isinstance(value, dict) else _text(k) for k in value)
    # Of a path or an address, only its last part.
    text = re.sub(r"(?:^|(?<=:))(?:https?:)?/(?:\S*/)?(?=[^/])", "", " ".join(str(value).split()))
    return re.sub(r"[\\`*_\[\]<>|&!#]", r"\\\g<0>", text)


def _markdown(table: wording.Table) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in [table[0], ["---"] * len(table[0]), *table[1:]]]

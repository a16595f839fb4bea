"""Each command's result, for people."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from textwrap import shorten

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ponder.cli.progress import printable
from ponder.core.events import counted
from ponder.core.run import Row
from ponder.reports import data, wording
from ponder.reports.wording import STAGES

MATCHES_SHOWN = 20


def show_training(summary: Row) -> None:
    if summary["evaluations"]:
        _table(wording.results_table("held out", {f"step {each['step']}": each for each in summary["evaluations"]}))
    if change := wording.change(summary):
        _say(change, "bold yellow" if summary["change"]["worse"] else "bold")
    if summary["stopped"]:
        _say(f"Stopped early. {summary['stopped']}")
    if not summary["updated_steps"]:
        _say("No step had anything to learn from, so the weights are unchanged. See samples.jsonl for why.", "yellow")
    _say(f"Trained for {counted(summary['steps'], 'step')}. The model is in {summary['model']}")
    _say(f"Charts and samples are in {Path(summary['model']).with_name('report.html')}")


def show_evaluation(summary: Row) -> None:
    for title, table in wording.evaluation_tables(summary).items():
        _say(title, "bold")
        _table(table)
    for note in wording.notes(summary):
        _say(note)
    _say(f"Charts and samples are in {summary['report']}")
    if advice := wording.advice(summary):
        _say(advice, "bold")


def show_sampling(summary: Row) -> None:
    if summary["pass_rates"]:
        _table(data.sampling_table(summary))
    for note in data.sampling_notes(summary):
        _say(note)
    _say(f"The traces are in {summary['out']}")


def show_curation(summary: Row) -> None:
    for match in summary["matches"][:MATCHES_SHOWN]:
        _say(f"{match['place']} is in {match['benchmark']} ({match['similarity']:.0%} shared)", "bold")
        for name in ("question", "matches"):
            _say(f"  {shorten(match[name], 200, placeholder='...')}")
    if (more := summary["matched"] - MATCHES_SHOWN) > 0:
        _say(f"{more:,} more pairs are among the dropped rows.")
    for title, table in data.curation_tables(summary).items():
        _say(title, "bold")
        _table(table)
    for example in (level["example"] for level in summary["levels"]):
        _say(f"L{example['level']}, for example: {shorten(example['response'], 160, placeholder='...')}")
        _say(f"  {'; '.join(example['reasons'].values())}", "dim")
    for note in data.curation_notes(summary):
        _say(note, "bold")
    _say(f"Kept rows: {summary['out']}\nDropped rows, with reasons: {summary['dropped']}\nReport: {summary['report']}")


def show_grades(summary: Row) -> None:
    accuracy = f"{wording.share(summary['accuracy'])} ({wording.interval(summary)})"
    _say(f"{summary['correct']} of {summary['total']} correct: {accuracy}")
    if summary["verdicts"]:
        _say(wording.programs(summary["verdicts"]))
    if summary["unanswered"]:
        _say(f"{summary['unanswered']} committed to no answer.")
    if summary["ungraded"]:
        _say(f"The checker failed on {summary['ungraded']}, which the accuracy leaves out.")
    if summary["votes"]:
        _say(f"\n{summary['problems']} problems have at least {summary['samples']} replies each.")
        _table([row[:-1] for row in wording.votes_table(summary)])
        _say(wording.advice(summary) or "", "bold")


def show_recipe(summary: Row) -> None:
    _say(summary["about"].strip(), "bold")
    for step in summary.get("plan", ()):
        _say(f"\n{step['name']} ({step['state']})", "bold")
        _say(f"  ponder {step['command']} " + " ".join(f"{k}={v}" for k, v in step["settings"].items()))
    if "plan" in summary:
        return _say(f"\nThe recipe is sound. To change it, copy {summary['recipe']}")
    if summary["stages"]:
        _table(wording.results_table("stage", summary["stages"]))
    return show_report(summary | {"charts": []})


def show_export(summary: Row) -> None:
    _say(f"Wrote the {summary['kind']} to {summary['out']}, in {summary['dtype']}.")
    _say(f"Reloaded, it has the run's prompt and stop tokens, and differs by {summary['divergence']:.1g} nats a token.")


def show_report(summary: Row) -> None:
    for each in summary["differences"]:
        at = "" if each["budget"] is None else f" at budget {each['budget']}"
        flips = f"gained {each['gained']} and lost {each['lost']} of {each['problems']} problems"
        _say(f"{each['run']}{at} against {each['against']}: {wording.points(each)}, {flips}")
    for path in (summary["report"], *summary["charts"]):
        _say(f"Wrote {path}")


def show_demo(summary: Row) -> None:
    _table(wording.results_table("held out", {STAGES[stage]: each for stage, each in summary["stages"].items()}))
    example = summary["example"]
    _say(f"{example['question']}  (It is {example['gold']}.)", "bold")
    for stage, reply in example["replies"].items():
        _say(
            f"\n{STAGES[stage]}: {'right' if reply['correct'] else 'wrong'}",
            "green" if reply["correct"] else "red",
        )
        Console().print(Padding.indent(Text(printable(reply["response"])), 2))
    _say("\nThe cold start showed the model both habits. GRPO, rewarding only correct answers, chose between them.")
    _say("\nThe more the final model may think, the more it gets right:")
    _curve(summary["curve"]["results"])
    _say(f"Charts and samples are in {summary['report']}\n")
    program = "ponder" if shutil.which("ponder") else f"{shlex.quote(os.path.relpath(sys.executable))} -m ponder"
    _say("Try next: ask it something, or train with no cold start.")
    _say(f"  {program} ask --model {shlex.quote(summary['model'])} --budget 64 'What is 7+5-3+9-4?'", "bold")
    _say(
        f"  {program} grpo --model HuggingFaceTB/SmolLM2-135M-Instruct --data word-problems "
        "--out runs/words --steps 30 --max-tokens 64",
        "bold",
    )


def _curve(results: list[Row]) -> None:
    rows = [[wording.budget(each), wording.share(each["accuracy"]), wording.interval(each)] for each in results]
    bars = [("#" * round(30 * (each["accuracy"] or 0))).ljust(30, ".") for each in results]
    _table([["budget", "accuracy", "95% interval", ""], *([*row, bar] for row, bar in zip(rows, bars, strict=True))])


def _table(rows: wording.Table) -> None:
    table = Table(rows[0][0], box=box.SIMPLE, pad_edge=False, collapse_padding=True)
    for heading in rows[0][1:]:
        table.add_column(heading, justify="left" if heading in wording.PROSE else "right")
    for row in rows[1:]:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console().print(table)


def _say(text: str, style: str = "") -> None:
    Console().print(Text(printable(text), style), soft_wrap=True)

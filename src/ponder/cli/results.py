"""Each command's result, for people."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ponder.cli.progress import printable
from ponder.core.run import Row

STAGES = {"base": "as it comes", "sft": "after the cold start", "grpo": "after GRPO"}


def show_training(summary: Row) -> None:
    if summary["evaluations"]:
        _table({f"step {result['step']}": result for result in summary["evaluations"]})
    if summary["stopped"]:
        _say(f"Stopped early. {summary['stopped']}")
    if not summary["updated_steps"]:
        _say("No step had anything to learn from, so the weights are unchanged. See samples.jsonl for why.", "yellow")
    _say(f"Trained for {summary['steps']} steps. The model is in {summary['model']}")


def show_evaluation(summary: Row) -> None:
    _table({f"{result['problems']} problems": result for result in summary["results"]})


def show_grades(summary: Row) -> None:
    _say(f"{summary['correct']} of {summary['total']} correct: {_share(summary['accuracy'])} ({_interval(summary)})")
    if summary["unanswered"]:
        _say(f"{summary['unanswered']} committed to no answer.")
    if summary["ungraded"]:
        _say(f"The checker failed on {summary['ungraded']}, which the accuracy leaves out.")


def show_demo(summary: Row) -> None:
    _table({STAGES[stage]: result for stage, result in summary["stages"].items()})
    example = summary["example"]
    _say(f"{example['question']}  (It is {example['gold']}.)", "bold")
    for stage, reply in example["replies"].items():
        _say(
            f"\n{STAGES[stage]}: {'right' if reply['correct'] else 'wrong'}",
            "green" if reply["correct"] else "red",
        )
        Console().print(Padding.indent(Text(printable(reply["response"])), 2))
    _say("\nThe cold start showed the model both habits. GRPO, rewarding only correct answers, chose between them.")
    program = "ponder" if shutil.which("ponder") else f"{shlex.quote(os.path.relpath(sys.executable))} -m ponder"
    _say("Try next, reinforcement learning with no cold start:")
    _say(
        f"  {program} grpo --model HuggingFaceTB/SmolLM2-135M-Instruct --data word-problems "
        "--out runs/words --steps 30 --max-tokens 64",
        "bold",
    )


def _table(results: Mapping[str, Row]) -> None:
    table = Table("held out", box=box.SIMPLE)
    for heading in ("accuracy", "95% interval", "reply tokens", "truncated"):
        table.add_column(heading, justify="right")
    for name, result in results.items():
        tokens = f"{result['total_tokens']:.0f}"
        table.add_row(name, _share(result["accuracy"]), _interval(result), tokens, _share(result["truncated"]))
    Console().print(table)


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def _interval(result: Row) -> str:
    return f"{_share(result['ci_low'])} to {_share(result['ci_high'])}"


def _say(text: str, style: str = "") -> None:
    Console().print(Text(printable(text), style), soft_wrap=True)

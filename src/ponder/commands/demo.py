"""ponder.demo: a cold start shows a small model two habits, and GRPO finds out which one pays."""

import json
from pathlib import Path
from typing import Any

from ponder.commands.command import command
from ponder.commands.measuring import eval
from ponder.commands.reporting import leaving_report
from ponder.commands.training import grpo, sft
from ponder.core.disk import replacing
from ponder.core.events import log
from ponder.core.run import Row, RunFolder, open_run
from ponder.core.settings import DemoSettings
from ponder.data.tasks import TASKS, worked
from ponder.reports.wording import share

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = "arithmetic"
HELD_OUT = 200
BUDGETS, ANSWER_TOKENS = [0, 16, 24, 32, 64], 16
COLD_START: dict[str, Any] = {"steps": 80, "batch_size": 8, "lr": 2e-4, "in_order": True}
REINFORCEMENT: dict[str, Any] = {"steps": 16, "prompts_per_step": 6, "group_size": 8, "lr": 1e-5}


@command(DemoSettings)
def demo(settings: DemoSettings) -> Row:
    """Watch a small real model learn to think: evaluate, cold start, GRPO, and accuracy against thinking."""
    with open_run(settings.out, "demo", settings) as folder:
        folder.begin(settings, {})
        out = folder.path
        shared = {**settings.model_dump(exclude={"out"}), "max_tokens": 72}
        training = {**shared, "no_eval": True, "freeze_embeddings": True}

        def measure(stage: str, model: str) -> Row:
            [result] = eval(model=model, data=[TASK], out=f"{out}/eval-{stage}", limit=HELD_OUT, **shared)["results"]
            log.info("It gets %s of %d held-out problems right.", share(result["accuracy"]), HELD_OUT)
            return dict(result)

        log.info("1/4  The model as it comes.")
        stages = {"base": measure("base", MODEL)}

        log.info("2/4  Cold start: some traces work step by step, and others answer without thinking.")
        traces = _write_traces(out / "traces.jsonl", settings.seed)
        sft(model=MODEL, data=str(traces), out=f"{out}/sft", **COLD_START, **training)
        stages["sft"] = measure("sft", f"{out}/sft")

        log.info("3/4  GRPO: only a correct answer earns a reward.")
        result = grpo(
            model=f"{out}/sft", data=TASK, out=f"{out}/grpo", reward=["accuracy"], **REINFORCEMENT, **training
        )
        stages["grpo"] = measure("grpo", f"{out}/grpo")

        log.info("4/4  The same model, with less and more time to think.")
        sweep = {**shared, "budgets": BUDGETS, "max_tokens": ANSWER_TOKENS, "limit": HELD_OUT}
        curve = eval(model=f"{out}/grpo", data=[TASK], out=f"{out}/curve", **sweep)
        with leaving_report(folder):
            paths = {"model": result["model"], "report": str(out / "report.html")}
            return folder.finish({"stages": stages, "example": _example(out), "curve": curve, **paths})


def _write_traces(path: Path, seed: int) -> Path:
    problems = TASKS[TASK].problems("train", seed)[: COLD_START["steps"] * COLD_START["batch_size"]]
    rows = []
    for index, problem in enumerate(problems):
        # Working takes long to learn, so it comes first. The last fifth leaves it the rarer of the two habits.
        thinks = index % 8 != 0 if index < 0.8 * len(problems) else index % 4 == 0
        rows.append(
            {"messages": problem.messages, "response": problem.response if thinks else worked([], str(problem.gold))}
        )
    with replacing(path) as draft:
        draft.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def _example(out: Path) -> Row:
    """The first held-out problem that GRPO turned from wrong to right; if there is none, the first."""
    stages = {stage: RunFolder(out / f"eval-{stage}", "eval") for stage in ("base", "sft", "grpo")}
    groups = {stage: sorted(each.read("samples"), key=_place) for stage, each in stages.items()}
    right = {stage: [group["samples"][0]["correct"] for group in groups[stage]] for stage in groups}
    index = next((i for i, now in enumerate(right["grpo"]) if now and not right["sft"][i]), 0)
    first = groups["base"][index]
    replies = {
        stage: {"response": groups[stage][index]["samples"][0]["response"], "correct": right[stage][index]}
        for stage in groups
    }
    return {"question": first["messages"][-1]["content"], "gold": first["gold"], "replies": replies}


def _place(group: Row) -> int:
    return int(group["id"].rpartition("-")[2])

"""ponder.sample."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean

from ponder.commands.command import command
from ponder.commands.inputs import instructed, read
from ponder.commands.reporting import leaving_report
from ponder.commands.writers import open_writer, with_defaults
from ponder.core import estimates, team
from ponder.core.events import log
from ponder.core.interrupts import signals_as_errors
from ponder.core.outputs import open_output, write_lines
from ponder.core.records import THINK_OPEN, Problem
from ponder.core.run import Row, RunFolder
from ponder.core.settings import SampleSettings
from ponder.core.statistics import mean
from ponder.data import fingerprint
from ponder.data.graded import graded_row, problem_key
from ponder.data.json_rows import encode
from ponder.data.spool import spooled
from ponder.evaluate.collect import Collector, complete
from ponder.thinking.budget import budgets_of
from ponder.thinking.sweep import Budgets

REMOTE_MAX_TOKENS = 8192  # a trace that is cut off is paid for, and useless


@command(SampleSettings)
def sample(settings: SampleSettings) -> Row:
    """Have a teacher write several traces for each problem, and grade them."""
    budgets: Budgets = budgets_of(settings, [] if settings.budget is None else [settings.budget]) or (None,)
    source = read(settings.model_copy(update={"instruction": None}), settings.data, ["question"], "train")
    # A file of traces has each problem many times.
    distinct = {(problem_key(problem), problem.gold): problem for problem in reversed(source)}
    source = [problem for problem in source if distinct[problem_key(problem), problem.gold] is problem]
    keys = {problem.id: problem_key(problem) for problem in source}
    problems = instructed(source[: settings.limit], settings.instruction)
    if ungraded := sum(not problem.checkable for problem in problems):
        log.warning("%d of %d problems have no readable gold, so their traces are not graded.", ungraded, len(problems))
    settings = with_defaults(settings, REMOTE_MAX_TOKENS)
    with open_output(settings.out, "sample", settings, [settings.data]) as (file, folder):
        earlier, settings = folder.earlier(), folder.keep_defaults(settings)
        opening = open_writer(settings, earlier, budgeted=settings.budget is not None, confidence=False, thrifty=True)
        with opening as (settings, writer), signals_as_errors():
            sets = {"": writer.fitting(problems, budgets[0])}
            collector = Collector(folder, sets, budgets, settings.samples, settings.seed, eager=True)
            if collector.orders:
                writer.probe(sets[""][0])
            recorded = earlier.get("run", {}).get("contents", {}).get("model")
            model = recorded if settings.url and not collector.orders else writer.fingerprint(recorded)
            folder.begin(settings, {"model": model, "data": fingerprint(source)})
            collector.run(writer, settings.skip_failed)
        about = {"new_tokens": collector.tokens, "too_long": len(problems) - len(sets[""])}
        return _conclude(file, folder, settings, sets[""], budgets, keys, about)


@team.leading
def _conclude(
    file: Path,
    folder: RunFolder,
    settings: SampleSettings,
    problems: list[Problem],
    budgets: Budgets,
    keys: Mapping[str, str],
    about: Row,
) -> Row:
    [groups] = complete(folder, {"": problems}, budgets, settings.samples).values()
    traces = {name: group for (_, name), group in groups.items()}
    rates = {name: mean(each["correct"] for each in group) for name, group in traces.items()}
    answered = [problem for problem in problems if problem.id in traces]
    write_lines(file, map(encode, _rows(folder, settings, answered, keys, rates)))
    paths = {"out": str(file), "report": str(folder.path / "report.html")}
    with leaving_report(folder):
        return folder.finish(_summary(traces, rates) | about | {"failed": len(problems) - len(answered)} | paths)


def _rows(
    folder: RunFolder,
    settings: SampleSettings,
    problems: list[Problem],
    keys: Mapping[str, str],
    rates: Mapping[str, float | None],
) -> Iterator[Row]:
    """In the problems' order, though replies were stored as they came."""
    with spooled(folder.path) as spool:
        places = {}
        for row in folder.read("samples"):
            for each in row["samples"]:
                places[row["id"], each["sample"]] = len(spool)
                spool.append(each | {"token_ids": None})
        for problem in problems:
            for each in (spool[places[problem.id, number]] for number in range(settings.samples)):
                added = {
                    "response": f"{THINK_OPEN}\n" * each["opened"] + each["response"],
                    "correct": each["correct"],
                    "pass_rate": rates[problem.id],
                    "truncated": each["stop"] == "length",
                    **{name: each[name] for name in ("completion_tokens", "thinking_tokens", "sample")},
                    "problem_key": keys[problem.id],
                    "teacher": settings.model,
                }
                if not (settings.only_correct and each["correct"] is False):
                    yield graded_row(problem, added)


def _summary(traces: Mapping[str, list[Row]], rates: Mapping[str, float | None]) -> Row:
    every = [each for group in traces.values() for each in group]
    known = [rate for rate in rates.values() if rate is not None]
    return {
        "problems": len(traces),
        "traces": len(every),
        "correct": sum(each["correct"] is True for each in every),
        **estimates.stated(estimates.accuracy(known) if known else None),
        "solved": sum(rate > 0 for rate in known),
        "pass_rates": [{"pass_rate": rate, "problems": count} for rate, count in sorted(Counter(known).items())],
        "truncated": fmean(each["stop"] == "length" for each in every),
        "prompt_tokens": sum(each["prompt_tokens"] for each in every),
        "completion_tokens": sum(each["completion_tokens"] for each in every),
    }

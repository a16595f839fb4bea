"""ponder.eval and ponder.grade."""

from ponder.commands.command import command
from ponder.commands.inputs import read, short_names
from ponder.commands.reporting import leaving_report
from ponder.commands.writers import open_writer, with_defaults
from ponder.core import estimates, team
from ponder.core.events import log
from ponder.core.interrupts import signals_as_errors
from ponder.core.records import Problem, Reply
from ponder.core.run import Row, RunFolder, open_run
from ponder.core.settings import EvalSettings, GradeSettings
from ponder.data import fingerprint, load_problems
from ponder.data.splits import question_key
from ponder.evaluate.collect import Collector, Sets, complete, rescore
from ponder.evaluate.figures import summarise
from ponder.evaluate.outcomes import gather
from ponder.thinking.budget import budgets_of
from ponder.thinking.sweep import Budgets
from ponder.verify import Rewards, Verdict, judge_all


@command(EvalSettings)
def eval(settings: EvalSettings) -> Row:
    """Measure how accuracy grows with thinking and with voting, and name the cheapest setting that is good enough."""
    budgets: Budgets = budgets_of(settings, settings.budgets) or (None,)
    scorer = Rewards([settings.scorer]) if settings.scorer else None
    sets = {
        name: read(settings, source, ("question", "gold"), "test")[: settings.limit]
        for source, name in short_names(settings.data).items()
    }
    problems = [problem for each in sets.values() for problem in each]
    settings = with_defaults(settings)
    with open_run(settings.out, "eval", settings) as folder:
        earlier, settings = folder.earlier(), folder.keep_defaults(settings)
        opening = open_writer(settings, earlier, budgeted=bool(settings.budgets), confidence=settings.samples > 1)
        with opening as (settings, writer), signals_as_errors():
            fitting = writer.fitting(problems, budgets[0])
            writer.probe(fitting[0])
            model = writer.fingerprint(earlier.get("run", {}).get("contents", {}).get("model"))
            folder.begin(settings, {"model": model, "data": fingerprint(problems)})
            fits = set(map(id, fitting))
            sets = {name: [problem for problem in each if id(problem) in fits] for name, each in sets.items()}
            rescore(folder, sets, scorer)
            Collector(folder, sets, budgets, settings.samples, settings.seed, scorer).run(writer, settings.skip_failed)
        return _conclude(folder, settings, sets, budgets, len(problems) - len(fitting))


@team.leading
def _conclude(folder: RunFolder, settings: EvalSettings, sets: Sets, budgets: Budgets, too_long: int) -> Row:
    samples = complete(folder, sets, budgets, settings.samples)
    about = {"too_long": too_long, "failed": sum(map(len, sets.values())) - len(next(iter(samples.values())))}
    with leaving_report(folder):
        summary = summarise(samples, settings.min_thinking)
        return folder.finish(summary | about | {"report": str(folder.path / "report.html")})


@command(GradeSettings)
def grade(settings: GradeSettings) -> Row:
    """Check replies that were made elsewhere. Several to one problem also give pass@k and votes."""
    scorer = Rewards([settings.scorer]) if settings.scorer else None
    problems = load_problems(
        settings.file,
        need=("gold", "response"),
        columns=settings.columns,
        split="test",
        skip_bad_rows=settings.skip_bad_rows,
        limits=settings.limits,
    )
    replies = [Reply(problem, problem.response or "") for problem in problems]
    rows: list[Row] = [_graded(*pair) for pair in zip(problems, judge_all(replies), strict=True)]
    for row, score in zip(rows, scorer.score(replies), strict=True) if scorer else ():
        row["score"] = score.reward
    samples = gather(
        {"budget": None, "id": _identity(p), "samples": [row]} for p, row in zip(problems, rows, strict=True)
    )
    verdicts = ([each["correct"] for each in group if each["correct"] is not None] for group in samples[None].values())
    graded = [group for group in verdicts if group]
    shares, counts = [sum(group) / len(group) for group in graded], list(map(len, graded))
    sizes = sorted(map(len, samples[None].values()))
    if sizes[0] < sizes[-1]:
        log.warning("Problems have %d to %d replies, and pass@k and votes go up to the fewest.", sizes[0], sizes[-1])
    summary = summarise(samples)
    return {
        "total": len(rows),
        "correct": sum(map(sum, graded)),
        **estimates.stated(estimates.accuracy(shares, counts) if graded else None),
        "unanswered": sum(row["answer"] is None for row in rows),
        "ungraded": len(rows) - sum(counts),
        **{name: summary["results"][0][name] for name in ("problems", "samples", "pass_at", "votes", "verdicts")},
        **{name: summary[name] for name in ("best", "cheapest")},
        "rows": rows,
    }


def _graded(problem: Problem, verdict: Verdict) -> Row:
    run = {"verdict": verdict.status, "tests_passed": verdict.share, "detail": verdict.detail} if problem.tests else {}
    return {"id": problem.id, "gold": problem.gold, "correct": verdict.correct, "answer": verdict.answer, **run}


def _identity(problem: Problem) -> str:
    """What the replies to one problem share: its question and gold or, with no question, their row."""
    return f"{question_key(problem.messages)}\n{problem.gold}" if problem.messages else problem.id.partition("/")[0]

"""ponder.eval and ponder.grade."""

from ponder.commands.command import command
from ponder.commands.inputs import read
from ponder.core.events import Working, log
from ponder.core.records import Reply
from ponder.core.run import Row, open_run
from ponder.core.settings import EvalSettings, GradeSettings
from ponder.core.statistics import wilson
from ponder.data import fingerprint, load_problems
from ponder.verify import Rewards, judge


@command(EvalSettings)
def eval(settings: EvalSettings) -> Row:
    """Measure a model's accuracy, with one reply to each problem."""
    problems = read(settings, settings.data, ("question", "gold"), "test")[: settings.limit]

    from ponder.commands import setup

    settings = setup.for_device(settings)
    with open_run(settings.out, "eval", settings) as folder, setup.within_memory(settings):
        settings, engine = setup.start_engine(settings, setup.load(settings), folder)
        evaluate = setup.evaluation(settings, engine, problems, settings.temperature, Rewards().score)
        folder.begin(settings, {"model": engine.policy.fingerprint(), "data": fingerprint(problems)})
        if summary := folder.summary():
            return summary
        folder.rewind({})
        log.info(Working("evaluating"))
        result, groups = evaluate(lambda: None)
        folder.append_groups(groups, "eval", 0)
        folder.append("evaluations", [{"step": 0, **result}])
        return folder.finish({"too_long": len(problems) - len(groups), "results": [result]})


@command(GradeSettings)
def grade(settings: GradeSettings) -> Row:
    """Check replies that were made elsewhere."""
    problems = load_problems(
        settings.file,
        need=("gold", "response"),
        columns=settings.columns,
        split="test",
        skip_bad_rows=settings.skip_bad_rows,
    )
    verdicts = [judge(Reply(problem, problem.response or "")) for problem in problems]
    correct = sum(verdict.correct is True for verdict in verdicts)
    graded = sum(verdict.correct is not None for verdict in verdicts)
    low, high = wilson(correct / graded, graded) if graded else (None, None)
    return {
        "total": len(problems),
        "correct": correct,
        "accuracy": correct / graded if graded else None,
        "ci_low": low,
        "ci_high": high,
        "unanswered": sum(verdict.answer is None for verdict in verdicts),
        "ungraded": len(problems) - graded,
        "rows": [
            {"id": problem.id, "gold": problem.gold, "answer": verdict.answer, "correct": verdict.correct}
            for problem, verdict in zip(problems, verdicts, strict=True)
        ],
    }

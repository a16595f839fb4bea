"""The measurement made during training: one reply to each problem, and the share that is right."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ponder.core.estimates import stated, wilson
from ponder.core.events import log
from ponder.core.records import Group, Sampling
from ponder.core.run import Row
from ponder.core.seeds import derive_seed
from ponder.core.statistics import describe
from ponder.engine import Engine, Scorer, roll_out
from ponder.thinking.budget import Budget
from ponder.thinking.prompts import Prompted


@dataclass(frozen=True)
class Evaluation:
    """Each call draws the same random numbers, so two results differ only as the weights do."""

    engine: Engine
    problems: Sequence[Prompted]
    sampling: Sampling
    score: Scorer
    seed: int
    budget: Budget | None = None

    def __call__(self, tick: Callable[[], None]) -> tuple[Row, list[Group]]:
        seed, budgets = derive_seed(self.seed, "eval"), [self.budget] if self.budget else []
        groups = roll_out(self.engine, self.problems, 1, self.sampling, self.score, seed, tick, budgets)
        figures = describe(groups)
        graded = sum(group.scores[0].correct is not None for group in groups)
        share = figures.pop("accuracy")
        result = {
            "budget": groups[0].budget,
            **stated(None if share is None else wilson(share, graded)),
            "total_tokens": figures.pop("completion_tokens"),
            "problems": len(groups),
            **figures,
        }
        log.info(_line(result))
        return result, groups


def _line(result: Row) -> str:
    if result["accuracy"] is None:
        score = "no reward" if result["reward"] is None else f"reward {result['reward']:.2f}"
    else:
        score = f"accuracy {result['accuracy']:.1%} ({result['ci_low']:.0%} to {result['ci_high']:.0%})"
    return (
        f"{result['problems']} held-out problems: {score}, "
        f"length {result['total_tokens']:.0f}, truncated {result['truncated']:.0%}"
    )

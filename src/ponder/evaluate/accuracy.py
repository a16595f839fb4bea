"""Measuring a model: one reply to each problem, and the share that is right."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ponder.core.events import log
from ponder.core.records import THINK_CLOSE, THINK_OPEN, Group, Reply, Sampling
from ponder.core.run import Row
from ponder.core.seeds import derive_seed
from ponder.core.statistics import describe, mean, wilson
from ponder.engine import Engine, Prompted, Scorer, roll_out
from ponder.models.chat import ChatFormat


@dataclass(frozen=True)
class Evaluation:
    """Each call draws the same random numbers, so two results differ only as the weights do."""

    engine: Engine
    problems: Sequence[Prompted]
    sampling: Sampling
    score: Scorer
    seed: int

    def __call__(self, tick: Callable[[], None]) -> tuple[Row, list[Group]]:
        groups = roll_out(
            self.engine, self.problems, 1, self.sampling, self.score, derive_seed(self.seed, "eval"), tick
        )
        figures = describe(groups)
        accuracy, graded = (
            figures.pop("accuracy"),
            sum(group.scores[0].correct is not None for group in groups),
        )
        low, high = (None, None) if accuracy is None else wilson(accuracy, graded)
        result = {
            "budget": None,
            "accuracy": accuracy,
            "ci_low": low,
            "ci_high": high,
            "thinking_tokens": mean(thinking_tokens(self.engine.policy.chat, group.replies[0]) for group in groups),
            "total_tokens": figures.pop("completion_tokens"),
            "problems": len(groups),
            **figures,
        }
        log.info(_line(result))
        return result, groups


def thinking_tokens(chat: ChatFormat, reply: Reply) -> int:
    """How many tokens a reply wrote until its thinking had closed, tags included."""
    if THINK_CLOSE not in reply.text:
        return len(reply.tokens) if reply.opened or THINK_OPEN in reply.text else 0
    ends = range(1, len(reply.tokens) + 1)
    return next(end for end in ends if THINK_CLOSE in chat.decode(reply.tokens[max(0, end - len(THINK_CLOSE)) : end]))


def _line(result: Row) -> str:
    if result["accuracy"] is None:
        score = "no reward" if result["reward"] is None else f"reward {result['reward']:.2f}"
    else:
        score = f"accuracy {result['accuracy']:.1%} ({result['ci_low']:.0%} to {result['ci_high']:.0%})"
    return (
        f"{result['problems']} held-out problems: {score}, "
        f"length {result['total_tokens']:.0f}, truncated {result['truncated']:.0%}"
    )

"""From problems to scored groups, for training and evaluation alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from ponder.core.errors import PonderError
from ponder.core.events import log
from ponder.core.records import Group, Problem, Reply, Sampling, Score
from ponder.core.seeds import derive_seed
from ponder.engine.scheduler import Engine, Request
from ponder.models.policy import Policy

Scorer = Callable[[Sequence[Reply]], list[Score]]


@dataclass(frozen=True)
class Prompted:
    problem: Problem
    prompt: list[int]


def prompt_all(policy: Policy, problems: Sequence[Problem], max_prompt: int, max_tokens: int) -> list[Prompted]:
    """The problems whose prompts fit. Cutting a prompt would change its question, so the rest are left out."""
    limit, cure = max_prompt, "Raise --max-prompt-tokens"
    if policy.context and policy.context - max_tokens < limit:
        limit, cure = (
            policy.context - max_tokens,
            f"The model holds {policy.context} in all: lower --max-tokens",
        )
    prompted = (Prompted(problem, policy.chat.prompt(problem.messages)) for problem in problems)
    kept = [each for each in prompted if len(each.prompt) <= limit]
    if not kept:
        raise PonderError(f"Every prompt is longer than the {max(limit, 0)} tokens allowed. {cure}.")
    if dropped := len(problems) - len(kept):
        log.warning("Left out %d of %d problems with prompts over %d tokens. %s.", dropped, len(problems), limit, cure)
    return kept


def roll_out(
    engine: Engine,
    problems: Sequence[Prompted],
    count: int,
    sampling: Sampling,
    score: Scorer,
    seed: int,
    tick: Callable[[], None],
) -> list[Group]:
    """`count` scored replies to each problem."""
    requests = [
        Request(each.prompt, [derive_seed(seed, index, sample) for sample in range(count)])
        for index, each in enumerate(problems)
    ]
    traces = engine.generate(requests, sampling, tick=tick)
    replies = [
        [engine.policy.chat.reply(p.problem, t) for t in group] for p, group in zip(problems, traces, strict=True)
    ]
    scores = iter(score([reply for group in replies for reply in group]))
    return [
        Group(each.problem, traces[index], replies[index], list(islice(scores, count)))
        for index, each in enumerate(problems)
    ]

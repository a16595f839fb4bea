"""Prompts that leave room for their replies."""

from array import array
from collections.abc import Sequence

from ponder.core.errors import PonderError
from ponder.core.events import log
from ponder.core.records import Problem
from ponder.thinking.budget import Budget, Spelling, longest_reply


class Prompted:
    def __init__(self, problem: Problem, prompt: list[int]) -> None:
        self.problem, self._ids = problem, array("I", prompt)  # a ninth of the memory of a list

    @property
    def prompt(self) -> list[int]:
        return self._ids.tolist()

    @property
    def length(self) -> int:
        return len(self._ids)


def prompt_all(
    chat: Spelling,
    context: int | None,
    problems: Sequence[Problem],
    max_prompt: int,
    max_tokens: int,
    budget: Budget | None = None,
) -> list[Prompted]:
    """The problems whose prompts fit. Cutting a prompt would change its question, so the rest are left out."""
    limit, cure = max_prompt, "Raise --max-prompt-tokens"
    if context and (left := context - longest_reply(chat, max_tokens, budget)) < limit:
        limit, cure = left, f"The model holds {context} in all: lower --max-tokens{' or the budget' * bool(budget)}"
    prompted = (Prompted(problem, chat.prompt(problem.messages)) for problem in problems)
    kept = [each for each in prompted if each.length <= limit]
    if not kept:
        raise PonderError(f"Every prompt is longer than the {max(limit, 0)} tokens allowed. {cure}.")
    if dropped := len(problems) - len(kept):
        log.warning("Left out %d of %d problems with prompts over %d tokens. %s.", dropped, len(problems), limit, cure)
    return kept

"""ponder.ask and ponder.Chat."""

from contextlib import ExitStack
from typing import Any, Self

from ponder.commands.command import command
from ponder.commands.modes import usual_modes
from ponder.commands.writers import open_writer, with_defaults
from ponder.core.errors import PonderError
from ponder.core.events import Working, log
from ponder.core.records import Message, Problem, Reply, Trace
from ponder.core.run import Row
from ponder.core.seeds import derive_seed
from ponder.core.settings import AskSettings
from ponder.thinking import voting
from ponder.thinking.budget import budgets_of
from ponder.thinking.reader import split
from ponder.thinking.sweep import Budgets, Order, Show
from ponder.verify import Rewards, answer_of, equivalent

BUDGET, CUDA_BUDGET = 1024, 4096


@command(AskSettings)
def ask(settings: AskSettings) -> Row:
    """Ask a model one question, and watch it think. With no question, chat with it."""
    if not (settings.question or "").strip():
        raise PonderError("There is no question. Give one, or use ponder.Chat for a conversation.")
    with Chat(**settings.model_dump(exclude_unset=True)) as chat:
        return chat.say(settings.question or "")


class Chat:
    """A conversation with a model that stays loaded. It takes the settings of `ponder.ask`."""

    @usual_modes()
    def __init__(self, **values: Any) -> None:
        settings = AskSettings(**values)
        self.scorer = Rewards([settings.scorer]) if settings.scorer else None
        self.messages: list[Message] = []  # of the replies, only the answers
        settings = with_defaults(settings)
        with ExitStack() as stack:
            budgeted, weighted = settings.budget is not None, settings.vote == "weighted"
            opening = open_writer(settings, {}, budgeted=budgeted, confidence=weighted)
            self.settings, self.writer = stack.enter_context(opening)
            self.budgets: Budgets = budgets_of(settings, self._ceiling()) or (None,)
            self.writer.probe(Problem("", [_turn(settings.question or "Hello.")]))
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @usual_modes()
    def say(self, question: str, show: Show | None = None) -> Row:
        """The chosen reply, with the votes. `show` gets the text of the first sample as it is written."""
        problem = self._problem(_turn(question))
        written: list[tuple[Trace, Reply]] = []
        ballots: list[voting.Ballot] = []
        while more := self._wanted(ballots):
            log.info(Working("thinking", len(written), self.settings.votes))
            written += self._write(problem, range(len(written), len(written) + more), None if written else show)
            ballots = self._ballots(written)
        choose = (
            voting.best if self.scorer else voting.weighted if self.settings.vote == "weighted" else voting.majority
        )
        chosen = choose(ballots)
        trace, reply = written[chosen]
        thinking, response = split(reply)
        self.messages = [*problem.messages, {"role": "assistant", "content": response}]
        return {
            "thinking": thinking,
            "response": response,
            "answer": ballots[chosen].answer,
            "budget": self.budgets[0] and self.budgets[0].most,
            "closed": trace.closed,
            "truncated": trace.stop == "length",
            "thinking_tokens": sum(trace.thinking for trace, _ in written),
            "total_tokens": sum(trace.size for trace, _ in written),
            "samples": len(written),
            "votes": [{"answer": answer, "count": count} for answer, count in voting.tally(ballots).most_common()],
        }

    def _ceiling(self) -> list[int]:
        settings = self.settings
        if settings.budget is not None or settings.url:
            return [] if settings.budget is None else [settings.budget]
        usual = CUDA_BUDGET if str(settings.device).startswith("cuda") else BUDGET
        return [max(min(usual, (self.writer.context or 4 * usual) // 4), 2 * settings.min_thinking)]

    def _problem(self, question: Message) -> Problem:
        """The conversation with this question, less as many of its first turns as it takes to fit."""
        history = self.messages
        while True:
            try:
                [problem] = self.writer.fitting([Problem("", [*history, question])], self.budgets[0])
            except PonderError:
                if not history:
                    raise
                history = history[2:]
                continue
            if len(history) < len(self.messages):
                log.warning("The conversation is over --max-prompt-tokens or the context, so its start is forgotten.")
            return problem

    def _wanted(self, ballots: list[voting.Ballot]) -> int:
        left = self.settings.votes - len(ballots)
        stops_early = self.settings.vote == "settled" and not self.scorer
        return voting.still_needed(voting.tally(ballots), left) if stops_early else left

    def _write(self, problem: Problem, samples: range, show: Show | None) -> list[tuple[Trace, Reply]]:
        orders = [Order(problem, derive_seed(self.settings.seed, len(self.messages), n), self.budgets) for n in samples]
        results: dict[int, list[tuple[Trace, Reply]]] = {}
        self.writer.write(orders, results.__setitem__, show)
        return [results[place][0] for place in range(len(orders))]

    def _ballots(self, written: list[tuple[Trace, Reply]]) -> list[voting.Ballot]:
        replies = [reply for _, reply in written]
        answers = list(map(answer_of, replies))
        scores = [each.reward for each in self.scorer.score(replies)] if self.scorer else [None] * len(replies)
        sureness = [voting.confidence(trace.confidences) for trace, _ in written]
        return list(map(voting.Ballot, answers, voting.parties(answers, equivalent), sureness, scores))


def _turn(question: str) -> Message:
    return {"role": "user", "content": question.encode(errors="replace").decode()}  # an argument may not be UTF-8

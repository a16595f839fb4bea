"""Whether a reply is right."""

from dataclasses import dataclass

from ponder.core.records import Problem, Reply
from ponder.verify.extract import committed
from ponder.verify.gold import read_gold


@dataclass(frozen=True)
class Verdict:
    """`correct` is None if there is no gold or the checker failed; `answer` is None if none was given."""

    correct: bool | None
    answer: str | None


def judge(reply: Reply) -> Verdict:
    """Grade the one answer that a reply commits to."""
    answer = committed(reply.text, reply.opened, reply.finished)
    if reply.problem.gold is None:
        return Verdict(None, answer)
    return Verdict(answer == read_gold(reply.problem.gold).replace(",", ""), answer)


def check_answer(response: str, gold: str | int | float) -> bool:
    """Whether the response commits to the gold answer."""
    return bool(judge(Reply(Problem("", [], str(gold)), response)).correct)

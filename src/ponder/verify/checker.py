"""Whether a reply is right."""

import logging
import re
from dataclasses import dataclass
from fractions import Fraction

from ponder.core.records import Problem, Reply
from ponder.verify import countdown
from ponder.verify.compare import MAX_ANSWER, same
from ponder.verify.expression import Apply, parse, walk
from ponder.verify.extract import committed
from ponder.verify.gold import form_of, read_gold
from ponder.verify.latex import split, tidy, ungroup
from ponder.verify.statement import Form
from ponder.verify.units import quantity

_NUMBER = r"\d+(?:\.\d+)?"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    """`correct` is None if there is no gold or the checker failed; `answer` is None if none was given."""

    correct: bool | None
    answer: str | None


def check_answer(response: str, gold: str | int | float) -> bool:
    """Whether the one answer that the response commits to equals the gold. It never raises."""
    return bool(judge(Reply(Problem("", [], str(gold)), response)).correct)


def judge(reply: Reply) -> Verdict:
    """Grade the one answer that a reply commits to. It never raises."""
    problem, answer = reply.problem, None
    try:
        gold = _gold(problem)
        answer = committed(reply.text, _form(problem, gold), reply.opened, reply.finished)
        if gold is None:
            return Verdict(None, answer)
        return Verdict(answer is not None and _is_right(answer, gold, problem), answer)
    except Exception as error:  # one odd reply must not end a run, nor be taught as a wrong one
        _log.warning("A reply to problem %r could not be checked: %r", problem.id, error)
        return Verdict(None, answer)


def _gold(problem: Problem) -> str | None:
    try:
        return None if problem.gold is None else read_gold(problem.gold)
    except ValueError:
        return None


def _form(problem: Problem, gold: str | None) -> Form:
    if problem.checker == "countdown":
        return Form.CALCULATION
    return Form.LIST if gold is None else form_of(gold)


def _is_right(answer: str, gold: str, problem: Problem) -> bool:
    if problem.checker == "countdown":
        return countdown.solves(answer, problem.columns["numbers"], Fraction(gold))
    return same(answer, gold) and not _restates(answer, gold, problem)


def _restates(answer: str, gold: str, problem: Problem) -> bool:
    """Whether a plain number was asked for, and the answer is a calculation on the question's numbers.

    Otherwise a model in training soon finds that "What is 12 + 7?" can be answered with 12 + 7.
    """
    if not problem.messages or len(answer) > MAX_ANSWER or not re.fullmatch(r"-?[\d,]+(\.\d+)?", gold):
        return False
    result = split(ungroup(tidy(answer)), "=")[-1]
    numbers = set(re.findall(_NUMBER, result))
    tree = parse(quantity(result, eager=True).amount)
    nodes = [] if tree is None else walk(tree)
    operations = [node.operation for node in nodes if isinstance(node, Apply) and node.operation != "negate"]
    if not operations or (operations == ["/"] and "." in gold):  # 1/2 is a way to write 0.5
        return False
    if len(re.findall(_NUMBER, result)) == 1 and operations == ["*", "/"]:  # 4 million
        return False
    return not numbers.isdisjoint(re.findall(_NUMBER, problem.messages[-1]["content"]))

"""Whether a reply is right."""

import logging
import re
from dataclasses import dataclass
from fractions import Fraction

from ponder.core.records import Problem, Reply
from ponder.verify import countdown
from ponder.verify.compare import MAX_ANSWER, same
from ponder.verify.extract import committed
from ponder.verify.gold import form_of, read_gold
from ponder.verify.latex import tidy, ungroup
from ponder.verify.statement import Form

_NUMBER = r"\d+(?:\.\d+)?"
_NOTATION = re.compile(r"\* ?10\^\{?-?\d+|(?<=\d)[eE][-+]?\d+|(?<=[a-z}])\^\{?-?\d|_\{?\d+")  # 10^3, cm^2, base 8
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
    asked = set(re.findall(_NUMBER, problem.messages[-1]["content"]))
    pieces = [piece.strip() for piece in re.split(r"[=≈,;]|\bor\b", ungroup(tidy(answer)))]
    calculations = [piece for piece in pieces if _calculates(piece, asked, fraction_allowed="." in gold)]
    return bool(calculations) and not any(same(piece, gold) for piece in pieces if piece not in calculations)


def _calculates(text: str, asked: set[str], fraction_allowed: bool) -> bool:
    numbers = re.findall(_NUMBER, _NOTATION.sub("", text))
    if fraction_allowed and len(numbers) <= 3 and re.search(r"/|\\frac", text):  # 1/2 is a way to write 0.5
        return False
    return len(numbers) > 1 and not asked.isdisjoint(numbers)

"""Answers that equal the gold only because they repeat the question.

A model in training soon finds that "What is 12 + 7?" can be answered with 12 + 7.
"""

import functools
import math
import re

from ponder.verify import units, words
from ponder.verify.compare import MAX_ANSWER, same, squeeze
from ponder.verify.expression import Apply, parse
from ponder.verify.latex import tidy, ungroup

MAX_QUESTION = 5000  # characters, at its end

_NUMBER = r"\d*\.?\d+"
_FRACTION = re.compile(r"-?(?:\\frac ?\{?-?(\d+)\}? ?\{?(\d+)\}?|(\d+)/(\d+))")
_NOTATION = re.compile(r"\* ?10\^\{?-?\d+|(?<=\d)[eE][-+]?\d+|(?<=[a-z}])\^\{?-?\d|_\{?\d+")  # 10^3, cm^2, base 8


def restates(answer: str, gold: str, question: str) -> bool:
    """Whether an answer that equals the gold leaves the work undone."""
    if answer == gold or max(len(answer), len(gold)) > MAX_ANSWER:
        return False
    question = tidy(question[-MAX_QUESTION:])
    wanted = units.quantity(ungroup(tidy(gold))).amount
    pieces = [piece.strip() for piece in re.split(r"[=≈,;]|\bor\b", ungroup(tidy(answer)))]
    undone = [piece for piece in pieces if _copies(piece, wanted, question) or _calculates(piece, wanted, question)]
    return bool(undone) and not any(same(piece, gold) for piece in pieces if piece not in undone)


def _copies(text: str, wanted: str, question: str) -> bool:
    """Whether it is an expression out of the question, such as 6/8 or (x+1)^2, and the gold is in another form."""
    text, wanted = squeeze(units.quantity(text).amount), squeeze(wanted)
    tree, gold = parse(text.removeprefix("-")), parse(wanted.removeprefix("-"))
    if not isinstance(tree, Apply) or gold is None or tree == gold or sorted(text) == sorted(wanted):
        return False
    if (fraction := _FRACTION.fullmatch(text)) and math.gcd(*map(int, filter(None, fraction.groups()))) == 1:
        return False
    return re.search(rf"(?<!\d){re.escape(text)}(?!\d)", squeeze(question)) is not None


def _calculates(text: str, wanted: str, question: str) -> bool:
    """Whether a plain number or fraction was asked for, and this is a calculation on the question's numbers."""
    numbers = re.findall(_NUMBER, _NOTATION.sub("", text))
    if len(numbers) < 2 or not (re.fullmatch(rf"-?{_NUMBER}", wanted) or _FRACTION.fullmatch(wanted)):
        return False
    if re.search(r"[./\\]", wanted) and len(numbers) <= 3 and re.search(r"[/:]|\\(?:frac|overline|bar|dot)", text):
        return False  # 1/2 is a way to write 0.5
    return not _numbers_in(question).isdisjoint(map(float, numbers))


@functools.lru_cache(maxsize=256)
def _numbers_in(question: str) -> set[float | None]:
    written = {float(number) for number in re.findall(_NUMBER, f"{question} {ungroup(question)}")}
    return written | {words.number(word) for word in re.findall(r"[A-Za-z]{3,9}", question)}

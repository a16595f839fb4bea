"""Hedges and corrections: which of the answers that a reply names, if any, it stands by."""

import re
from typing import NamedTuple

from ponder.verify import latex, statement, structure
from ponder.verify.compare import MAX_ANSWER, same
from ponder.verify.statement import MAX_SENTENCE, Form

MAX_MARKS = 6  # how far back rival answers are sought

_HEDGE = re.compile(
    r"(?i)\b(?:or|either|maybe|perhaps|possibl[ey]|possibilit\w+|alternative(?:ly)?|otherwise|unless|depending|candidates?"
    r"|guess(?:es)?|options|another|one of (?:these|them)|(?:could|might|may)(?: \w+)? be|equally|also)\b"
)
_CORRECTION = re.compile(
    r"(?i)\b(?:wait|sorry|oops|actually|i meant?|correct(?:ion|ed|ing|ly)?|mistakes?|errors?|wrong|incorrect|instead"
    r"|forg[oe]t\w*|missed|overlooked|mis(?:read|count|calculat)\w*|re-?(?:check|comput|calculat|count|consider|do)\w*"
    r"|scratch that|on second thoughts?|hold on|final answer|not right|should be|rather|no(?=[,.:!]))\b"
)
_RETRACTION = re.compile(
    r"(?i)(?:\b(?:that|this|which|it)(?: answer| result)?|^\W{0,4})(?:(?:'s| is| was| seems| looks) (?:wrong|incorrect)"
    r"|(?:'s| is| was| does| can?) ?(?:not|n't)(?: be| seem| look)? (?:right|correct))"
    r"|\b(?:i mean\b|correction:|scratch that|i made an? (?:mistake|error)|no,? wait|on second thoughts?"
    r"|(?:actually|wait|no|sorry),? (?:no\b|it(?:'s| is| should be)(?= \W{0,3}\d)))"
)
_DOUBT = re.compile(
    r"(?i)\b(?:can(?:not|'t) (?:decide|choose|tell which|finish|solve)|(?:do not|don't) know"
    r"|(?:not sure|unsure) which|give up)\b"
)
_ALTERNATIVE = re.compile(
    r"(?i)^\W{0,8}(?:[a-z]+\W{1,4})?or\b(?! (?:approx|about|roughly))"
    r"|\b(?:or (?:maybe|perhaps|possibly)|(?:it|answer) (?:could|might|may)(?: \w+)? be)\b"
)
_STILL_OPEN = re.compile(r"(?i)\W{0,4}(?:is (?:also|equally|possible)|if\b|\w+ (?:another|the other)\b)")
_ALSO = re.compile(r"(?i)(\d[\d./]{0,20})\W{0,3} is (?:also|equally) (?:possible|plausible|likely)")
_PRECEDED = re.compile(r"(?i)(\S+?)[,$ ]* or(?: maybe| perhaps| possibly)?[ $\\(\[]*$")
_DENIED = re.compile(r"(?i)(?:\bnot|n't|\bcannot|\bfor example,?|\be\.g\.,?)(?: be)?[ $\\(\[*]*$")


class Mark(NamedTuple):
    """A place where the reply names an answer. `answer` is None if what stands there is not one."""

    start: int
    end: int
    answer: str | None


def settle(text: str, marks: list[Mark], form: Form, finished: bool) -> str | None:
    """The last answer stands if nothing around it takes it back or offers another beside it."""
    if form is Form.LIST:
        marks = join_lists(text, marks)
    last = first = marks[-1]
    assert last.answer
    for mark in reversed(marks[-MAX_MARKS:-1]):
        assert mark.answer
        if not (same(mark.answer, last.answer, deep=False) or same(last.answer, mark.answer, deep=False)):
            if not _supersedes(text, mark, first):
                return None
            break
        first = mark

    before, after = text[max(0, last.start - 200) : last.start], text[last.end :]
    if retractions := list(_RETRACTION.finditer(after)):
        return statement.closing(after[retractions[-1].end() :], form) if finished else None
    if _DOUBT.search(after) or _DENIED.search(before):
        return None
    rivals = [m[1] for m in [_PRECEDED.search(before)] if m and re.search(r"\d|^\(?[A-J]\)?$", m[1]) and first is last]
    rivals += _ALSO.findall(after[:MAX_SENTENCE])[:1]
    if offer := _ALTERNATIVE.search(after[:MAX_SENTENCE]):
        offered = statement.sentences(after[offer.end() : offer.end() + 200])
        rivals += [rival for sentence in offered[:1] if (rival := statement.stated(sentence, form))]
    if form is not Form.LIST and any(not same(rival, last.answer, deep=False) for rival in rivals):
        return None
    # A box keeps the exact form that a later "the answer is" may loosen.
    boxed = [m for m in marks if m.start >= first.start and text.startswith("\\", m.start)]
    return (boxed[-1] if boxed else last).answer


def _supersedes(text: str, earlier: Mark, later: Mark) -> bool:
    """Whether a different answer corrects the earlier one or builds on it, and is not merely set beside it."""
    between = text[earlier.end : later.start + (0 if text[later.start] in "\\<#" else len("answer"))]
    first_lead, last_lead = (_lead(text, mark) for mark in (earlier, later))
    if _STILL_OPEN.match(text, later.end):
        return False
    if _DENIED.search(first_lead):
        return True
    repeats = re.sub(r"[\W\d]", "", first_lead).lower() == re.sub(r"[\W\d]", "", last_lead).lower()
    corrections = [m for m in _CORRECTION.finditer(between) if not (repeats and m[0].lower() == "final answer")]
    if corrections:
        return not _HEDGE.search(re.split(r"[.!?] ", between[corrections[-1].end() :])[-1][-80:])
    if all(re.search(r"(?i)\bif\b", lead) for lead in (first_lead, last_lead)) or _HEDGE.search(last_lead):
        return False
    if len(statement.sentences(between[-MAX_SENTENCE:] + " X")) > 1 and len(between.split()) > 8:
        return True  # more work was done in between
    said = re.findall(r"\b(?!and\b|text\b|q?quad\b)[A-Za-z]{2,}", text[earlier.end : later.start])
    return len(said) > 1 and not repeats and not _HEDGE.search(first_lead + " " + between)


def _lead(text: str, mark: Mark) -> str:
    """The part of the mark's sentence that comes before it."""
    return re.split(r"[.!?] |\n(?!\\\[|\$\$|\\boxed)", text[max(0, mark.start - 200) : mark.start])[-1]


def join_lists(text: str, marks: list[Mark]) -> list[Mark]:
    """Boxes in one sentence, as in "x = [1] or x = [2]", become one list."""
    joined = marks[:1]
    for mark in marks[1:]:
        previous = joined[-1]
        between = text[previous.end : mark.start]
        listed = re.fullmatch(r"(?:and|or|\\text|\\q?quad|[^A-Za-z.]|\b[A-Za-z](?![A-Za-z]))*+", between[:60])
        adjoins = listed and len(between) < 60 and text[mark.start] == "\\"
        if adjoins and not same(mark.answer or "", previous.answer or "", deep=False):
            joined[-1] = Mark(
                previous.start, mark.end, f"{previous.answer}{' or' if 'or' in between else ','} {mark.answer}"
            )
        else:
            joined.append(mark)
    return joined


def lists_candidates(answer: str) -> bool:
    """Whether an answer where one value is wanted is "10 or 12" or "1, 2, 3"."""
    if len(answer) > MAX_ANSWER:
        return False
    text = latex.ungroup(latex.tidy(answer))
    items = structure.members(text) or []
    numbers = all(re.fullmatch(r"[-\d./ ¤%]+|\\frac\{\d+\}\{\d+\}", item) for item in items)
    return numbers and any(not same(item, items[0], deep=False) for item in items[1:8])


def gives_up(text: str) -> bool:
    """Whether the reply ends by saying that it has no answer."""
    return _DOUBT.search(" ".join(statement.sentences(text[-MAX_SENTENCE:])[-2:])) is not None

"""Reading the gold answer out of a stored value."""

import functools
import re

from ponder.core.records import THINK_CLOSE
from ponder.verify import extract, hedging, latex, statement, structure, symbolic, words
from ponder.verify.compare import MAX_ANSWER
from ponder.verify.statement import Form

_MISSING = re.compile(r"#(?:N/A|[A-Z/0]+[!?])|nan|NaN")  # as spreadsheets and pandas write it
_SUM = r"\d ?(?:[-+*/×÷]|\\times|\\cdot|\\div) ?\$?[\d.]+ ?= ?\$?\d"
_NARRATES = re.compile(r"(?i)\b(?:we|he|she|they|so|then|thus|therefore|is|are|has|have|gets?|gives|equals)\b")


@functools.lru_cache(maxsize=4096)
def read_gold(raw: str) -> str:
    """The gold answer inside a worked solution or a bare value. Raises ValueError with the cause."""
    text = raw.strip()
    while (inner := _unwrap(text).strip()) != text:
        text = inner
    if not re.search(r"[^\s$.{}]", text) or (len(text) <= MAX_ANSWER and not latex.tidy(text)):
        raise ValueError("the answer is empty")
    if _MISSING.fullmatch(text):
        raise ValueError(f"{text!r} stands for a missing value")
    if len(text) > MAX_ANSWER or _is_working(text):
        raise ValueError(r"no final answer is marked: end it with '#### answer' or put it in \boxed{}")
    braces = re.sub(r"\\[\\{}]", "", text)
    if braces.count("{") != braces.count("}"):
        raise ValueError(f"the braces in {text!r} do not match")
    if symbolic.suits(text) and not structure.matrix(latex.tidy(text)):
        symbolic.worker().start()  # now, so that no reply waits for it
    return text


def _is_working(text: str) -> bool:
    """Whether it reads as a worked solution. A phrase, such as "all real numbers except 3", is an answer."""
    count = len(re.findall(r"(?<![\\{\w])[A-Za-z]{3,}\b", text))
    several = len(statement.sentences(text)) > 1
    if (several and count > (8 if "\\" in text else 5)) or len(re.findall(_SUM, text)) > 1:
        return True
    prose = re.match(r"[A-Za-z]{2,},? ", text) or re.search(_SUM, text)
    narrated = (prose and (count > 5 or _NARRATES.search(text))) or re.search("所以|因此", text)
    return bool(narrated and re.search(r"\d", text))


def _unwrap(text: str) -> str:
    """One layer of marking taken off."""
    if THINK_CLOSE in text:
        return text.rpartition(THINK_CLOSE)[2]
    if line := re.search(r"(?:(?<!#)####(?!#)|^A:(?!.*\bB:))([^\n]*)\Z", text[-MAX_ANSWER:], re.MULTILINE):
        return line[1]
    if boxes := latex.boxes(text):
        if not (filled := [hedging.Mark(*box) for box in boxes if box.content]):
            raise ValueError(r"its \boxed{} is empty or is never closed")
        return hedging.join_lists(text, filled[-4 * hedging.MAX_MARKS :])[-1].answer or ""
    if "</answer>" in text:
        return text.rpartition("</answer>")[0].rpartition("<answer>")[2]
    if wrapped := re.fullmatch(
        r"\$+((?:\\\$|[^$])+)(?<!\\)\$+\.?|\\[(\[]((?:(?!\\[(\[]).)*)\\[)\]]\.?", text, re.DOTALL
    ):
        return wrapped[1] or wrapped[2]
    if "answer" in text.lower():
        solution = extract.compact(text[-extract.WINDOW :])
        for form in (Form.LIST, Form.WORDS):
            if marks := extract.announcements(solution, 0, form):
                return marks[-1].answer or ""
    return text


@functools.lru_cache(maxsize=4096)
def form_of(gold: str) -> Form:
    """What kind of answer to look for in a reply."""
    text = latex.ungroup(latex.tidy(gold))
    option = words.label(text)
    if (option and not option[1] and not text.islower()) or (words.is_words(text) and words.number(text) is None):
        return Form.WORDS
    return Form.VALUE if structure.members(text) is None and "∪" not in text else Form.LIST

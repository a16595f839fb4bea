"""Reading the gold answer out of a stored value."""

import functools
import re

from ponder.core.records import THINK_CLOSE
from ponder.verify import extract, hedging, latex, structure, words
from ponder.verify.compare import MAX_ANSWER
from ponder.verify.statement import Form


@functools.lru_cache(maxsize=4096)
def read_gold(raw: str) -> str:
    """The gold answer inside a worked solution or a bare value. Raises ValueError with the cause."""
    text = raw.strip()
    while (inner := _unwrap(text).strip()) != text:
        text = inner
    if not re.search(r"[^\s$.{}]", text) or (len(text) <= MAX_ANSWER and not latex.tidy(text)):
        raise ValueError("the answer is empty")
    if len(text) > MAX_ANSWER or ("\n" in text and len(re.findall(r"(?<![\\{\w])[A-Za-z]{3,}\b", text)) > 8):
        raise ValueError(r"no final answer is marked: end it with '#### answer' or put it in \boxed{}")
    braces = re.sub(r"\\[\\{}]", "", text)
    if braces.count("{") != braces.count("}"):
        raise ValueError(f"the braces in {text!r} do not match")
    return text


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

"""Finding the one answer that a reply commits to."""

import re

from ponder.core.records import THINK_CLOSE, THINK_OPEN


def thinks_first(text: str, opened: bool) -> bool:
    """Whether the reply starts with its only thinking block, and closes it."""
    text = text.lstrip()
    if not opened and not text.startswith(THINK_OPEN):
        return False
    return THINK_OPEN not in text.removeprefix(THINK_OPEN) and text.count(THINK_CLOSE) == 1


def committed(text: str, opened: bool = False, finished: bool = True) -> str | None:
    """The answer given after thinking has closed."""
    _, closed, text = text.rpartition(THINK_CLOSE)
    if THINK_OPEN in text or (opened and not closed):
        return None
    marked = re.findall(r"\\boxed\{((?:[^{}]|\{[^{}]*\})+)\}|<answer>([^<]+)</answer>", text)
    if marked:
        return "".join(marked[-1]).strip()
    numbers = re.findall(r"-?\d[\d,]*(?:\.\d+)?", text) if finished else []
    return str(numbers[-1]).replace(",", "") if numbers else None

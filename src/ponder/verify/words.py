"""Answers that are not mathematics: choice letters, words and phrases."""

import re

from ponder.verify.latex import plain

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
    " seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBERS = {word: n for n, word in enumerate(_SMALL.split())}
_NUMBERS |= {word: 20 + 10 * n for n, word in enumerate(_TENS.split())}
_NUMBERS |= {f"{tens} {_SMALL.split()[n]}": _NUMBERS[tens] + n for tens in _TENS.split() for n in range(1, 10)}

_SYNONYMS = {"dne": "does not exist", "no solutions": "no solution", "empty set": "no solution"}
_QUALIFIED = re.compile(r"(?i)\b(?:not|no|never|neither|nor|or|either|maybe|perhaps|if|wrong|incorrect)\b|n't")
_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
_LABEL = re.compile(r"(?i:option |choice )?(?:\( ?([A-Ja-j]) ?\)[.:]?|\[([A-J])\]|([A-Ja-j])(?: ?\)|[.:] |$))(.*)")


def is_words(text: str) -> bool:
    """Whether tidy text is a word or a phrase, in any script."""
    return bool(re.fullmatch(r"[^\W\d_]{2}(?:[^\W\d_]|[ '.!]|(?<=\w\w)-(?=\w\w))*", plain(text).removeprefix("a ")))


def number(text: str) -> int | None:
    """The value of a number written in words, up to ninety-nine."""
    return _NUMBERS.get(_fold(text))


def _fold(text: str) -> str:
    text = " ".join(re.sub(r"[-.,!:;\"]", " ", plain(text)).casefold().split())
    text = re.sub(r"^(?:the|an?) ", "", text.replace(r"\{\}", "no solution"))
    return _SYNONYMS.get(text, text)


def same_words(answer: str, gold: str) -> bool:
    """Whether the answer is the gold phrase, or a sentence that plainly asserts it."""
    said, gold = _fold(answer), _fold(gold)
    if said == gold:
        return True
    if gold in _OPPOSITES and re.match(rf"(?i){gold}[,.] ", plain(answer)):
        return not {_OPPOSITES[gold], "or", "maybe"} & set(said.split())
    stated = re.fullmatch(
        rf"(.*)\b(?:is|are|was|be|it's|falls on|faces|facing) (?:an? |the |on )?{re.escape(gold)}", said
    )
    return stated is not None and not _QUALIFIED.search(stated[1])


def label(text: str) -> tuple[str, str] | None:
    """The letter and the rest of "(B) 24", unless the rest names another option."""
    match = _LABEL.fullmatch(plain(text))
    if not match or re.search(r"\([A-J]\)|\b[A-J]\)|\bor\b.*\b[A-J]\b|^\W*(?:or|and)\b|^\W*[A-J]\W*$", match[4]):
        return None
    return (match[1] or match[2] or match[3]).upper(), match[4].strip()


def choice(text: str) -> str | None:
    """The one option that the text picks."""
    if labelled := label(text):
        return None if re.match(r"is (?!correct|right|the )", labelled[1]) else labelled[0]
    text = plain(text)
    named = set(re.findall(r"\b(?:[B-HJ]\b|[AI]\b(?! (?!is\b|and\b|or\b)[a-z]))(?!')", text))
    picks = re.search(r"(?i:\b(?:is|option|choice|choose|pick|select|with)) \(?[A-J]\b|\b[A-J]\)? is\b", text)
    return named.pop() if len(named) == 1 and picks and not _QUALIFIED.search(text) else None

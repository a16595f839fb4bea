"""Reading one answer out of a sentence, without looking at the gold's value."""

import re
from enum import Enum, auto
from typing import NamedTuple

from ponder.verify import units, words
from ponder.verify.latex import FUNCTIONS, plain, tidy

MAX_SENTENCE = 1000  # characters
STEP = r"\**(?:Step|Case|Part|Problem|Question) \d{1,2}\b"  # a heading, whose number is no answer


class Form(Enum):
    """What kind of answer the problem asks for."""

    VALUE = auto()
    LIST = auto()  # several values, so that "1 or 2" is an answer and not a hedge
    WORDS = auto()  # a word, a phrase or a choice letter
    CALCULATION = auto()  # the working itself, as in Countdown


# A dollar opens mathematics only if its partner does not begin another price.
_MATH = (
    r"\$\$[^$]{1,600}\$\$|\\\[.{1,600}?\\\]|\\\(.{1,600}?\\\)"
    r"|(?<!\\)\$(?![\d,.]+\**[.,]? [A-Za-z]{2})(?:\\\$|[^$\n]){1,300}(?<!\\)\$(?!\d)"
)
_BREAK = re.compile(
    rf"(?s)({_MATH})|(?<=[.!?])(?<!\b[A-Ja-j]\.)(?<!\bM[rs]\.)(?<!\bMrs\.)(?<!\d!) (?![a-z])|(?<=。)|\n"
)
_TOKEN = re.compile(rf"(?s)(?:{_MATH}|\\text ?\{{[^{{}}]*\}}|[^\s\u4e00-\u9fff])+|[\u4e00-\u9fff]+")
_POWER = re.compile(r"(?<=[\w)])\*\*(?=[\d(])")
_BULLET = re.compile(rf"^(?:[-*•>] |#+ |{STEP}[.):*]* ?|\d{{1,2}}[.):] (?=\D))+")
_OPERATOR = re.compile(r"[-+−*/×÷·=≈<>≤≥±^∪x]|[<>]=|\\[A-Za-z]+")
_ASIDE = re.compile(
    r"(?i),? \b(?:because|since|which|after|before|when|if|while|given|assuming|as (?:it|we|the|shown)|rather than"
    r"|instead of)\b[^,]*|^(?:so,? |thus,? |therefore,? )?(?:because|since|after|before|when|if|given)\b[^,]*,"
    r"|, not\b.*| \((?![^()]*\bor\b)[^()]*[A-Za-z]{3}[^()]*\)"
)
_WORKING = re.compile(  # "divide 36 by 4, which gives 9": here the clause is the result, and no aside
    r"(?i)(?:\b(?:add|subtract|multipl|divid)(?:(?!=|\b(?:get|giv|is\b|ha[sv])).){1,80}|\d ?[-+*/×÷] ?\d+,?)"
    r" which (?=is|gives|equals|leaves|makes|results|yields)"
)
_LINKS = re.compile(r"(?i)(?:\b(?:is|are|was|were|be|equals?|(?:equal|equivalent) to|total of|gets?|gives)|:|是|为)$")
_PREPOSITION = re.compile(
    r"(?i)\b(?:in|for|of|over|on|at|per|with|the|all|from|to|by|each|every|than|these|those|his|her|their|among|into|across|step)$"
)
_DENIAL = re.compile(
    r"(?i)(?:\bnot|n't|\bnever|\bcannot|(?:more|less|greater|fewer) than|\bbetween|\bis at (?:least|most))"
    r"(?: be| have| equal| to)*$"
)
_CONSEQUENCE = re.compile(r"(?i)\b(?:so|therefore|thus|hence|now|leaving)\b")
_GUESS = re.compile(
    r"(?i)\b(?:maybe|perhaps|possibly|either|(?:could|might|may)(?: also| equally)? be|one of these)\b|^or\b|\?"
)


class _Candidate(NamedTuple):
    text: str
    before: str  # the words since the previous candidate
    bold: bool


def sentences(text: str) -> list[str]:
    """Sentences and lines. Mathematics is never cut."""
    pieces, start = [], 0
    for match in _BREAK.finditer(text):
        if not match[1]:
            pieces.append(text[start : match.start()])
            start = match.end()
    return [piece.strip() for piece in (*pieces, text[start:]) if re.search(r"\w", piece)]


def closing(text: str, form: Form) -> str | None:
    """The answer in a reply that marks none: that of its last sentence to hold one."""
    last = sentences(re.sub(r"\n\d{1,2}\. (?=[A-Z][a-z])", "\n", text[-3 * MAX_SENTENCE :]))  # less a list's numbers
    for _ in range(2):  # pleasantries may follow the answer
        if len(last) > 1 and _is_afterword(last[-1], form):
            last.pop()
    if not last or _GUESS.search(last[-1]) or last[-1].endswith(tuple(":,+=/-")):
        return None
    if len(last) > 1 and _is_bare(last[-1]) and _is_bare(last[-2]):
        return None  # a column of candidates
    answer = stated(_BULLET.sub("", last[-1]), form, alone=len(last) == 1)
    unfinished = answer and re.fullmatch(r"[-(]*[\d.]+\)?(?: ?[-+*] ?\(?[\d.]+\)?)+", tidy(answer))
    return None if unfinished and form is not Form.CALCULATION else answer


def _is_afterword(sentence: str, form: Form) -> bool:
    if form is Form.WORDS:
        return bool(re.search(r"(?i)\b(?:hope|let me know)\b", sentence))
    goes_on = re.search(r"(?i)\b(?:wait|but|however|next|then|need|let's|hmm|no|not|wrong)\b|^now|:$", sentence)
    return not goes_on and not _candidates(sentence[:MAX_SENTENCE])


def _is_bare(sentence: str) -> bool:
    return bool(re.fullmatch(r"[-$]?[\d.,/]+(?: \w+\.?)?|\(?[A-J][.):] .*", _BULLET.sub("", sentence)))


def stated(sentence: str, form: Form, alone: bool = True) -> str | None:
    """The one answer that a sentence gives. Only a sentence that stands `alone` may be a bare word."""
    if len(sentence) > MAX_SENTENCE:
        return None
    if form is Form.WORDS:
        clause = trim(sentence if words.label(tidy(sentence)) else _ASIDE.sub("", sentence))
        return re.sub(r"(?i)^(?:so|thus|therefore|hence),? ", "", clause) or None
    main = _ASIDE.sub("", _WORKING.split(sentence)[-1])
    conclusion = main if re.search(r"\bor\b", main) else _CONSEQUENCE.split(main)[-1]
    candidates = _candidates(conclusion) or _candidates(main) or _candidates(sentence)
    if not candidates:
        bare = trim(sentence)
        spelt = words.number(bare) is not None or re.fullmatch(r"\(?[A-Za-z]\)?|(?i:no solutions?)", bare)
        return bare if alone and (spelt or not re.search(r"[A-Za-z]{3}", re.sub(r"\\\w+", "", tidy(bare)))) else None
    if form is Form.LIST and len(candidates) > 1 and not any("=" in c.text for c in candidates):
        return None
    chosen = _choose(candidates)
    if chosen is None or _DENIAL.search(chosen.before):
        return None
    left, equals, right = chosen.text.rpartition("=")
    worked = equals and not re.search(r"[A-Za-z]", re.sub(r"\\text ?\{[^{}]*\}|\\[A-Za-z]+| x ", "", left))
    return trim(right if worked and form is not Form.CALCULATION else chosen.text) or None


def _choose(candidates: list[_Candidate]) -> _Candidate | None:
    """Narrows by ever weaker signs of being the answer, until one is left."""
    if any(re.search(r"\bor\b", c.before) for c in candidates[1:]):
        return None
    results = [c for c in candidates if "=" in c.text][-1:]
    for kept in (
        candidates,
        [c for c in candidates if c.bold],
        [c for c in candidates[-1:] if _LINKS.search(c.before) and results] or results,
        [c for c in candidates if _LINKS.search(c.before)],
        [c for c in candidates if not _PREPOSITION.search(c.before)],
        [c for c in candidates if re.match(r"\\?[$€£]\d", c.text)],
    ):
        if kept and len({c.text for c in kept}) == 1:
            return kept[-1]
    return None


def _candidates(sentence: str) -> list[_Candidate]:
    """Each unbroken run of mathematics, with its unit. "10 or 12" and "3, 4 and 5" are one run each."""
    sentence = re.sub(r"<<[^<>]*>>", "", _POWER.sub("^", sentence))  # <<5+7=12>> is GSM8K's calculator
    sentence = re.sub(r"(?i)(?:\bnegative|(?<=\bis )minus) (?=\d)", "-", sentence)
    sentence = re.sub(r"(?<=\d) ?[xX] ?(?=\d)", " × ", sentence)
    tokens = _TOKEN.findall(re.sub(r"(?<=[A-Za-z]{2})([:=])(?=\S)(?!\*)", r" \1 ", sentence))
    bare = [token.replace("**", "").strip("`") for token in tokens]
    kinds = "".join(map(_kind, bare))
    found, end = [], 0
    # Patterns over the tokens' kinds: operands and operators, joined by conjunctions, then a unit.
    run = r"(?:v?o+)?[nv](?:o+[nv]|n)*|vo+v(?:o+[nv])*"
    for match in re.finditer(rf"(?:{run})(?:u*j(?:{run}))*(?:[uv]*u)?", kinds):
        text = " ".join(bare[match.start() : match.end()])
        if "n" in match[0] or "o" in match[0]:
            bold = "**" in tokens[match.start()] or " ".join(tokens[: match.start()]).count("**") % 2 == 1
            found.append(_Candidate(trim(text.removeprefix("- ")), " ".join(bare[end : match.start()]), bold))
            end = match.end()
    return found


def _kind(token: str) -> str:
    """n for a number or formula, o an operator, v a variable, u a unit, j a conjunction, w any other word."""
    word = token.rstrip(".,;:!")
    if token in ("or", "and"):
        return "j"
    if token != "x" and _OPERATOR.fullmatch(token) and token not in (r"\pi", r"\infty"):
        return "o"
    if word != "in" and all(units.is_unit(re.sub(r"\^?[23²³]$", "", part)) for part in word.split("/")):
        return "u"
    if re.fullmatch(r"[A-Za-z]", word) and word not in ("a", "A", "I"):
        return "v"
    if re.match(r"\$.*\$|\\[(\[]", word):
        return "n"
    prose = re.findall(r"(?<![\\A-Za-z])[A-Za-z]{3,}", re.sub(rf"{FUNCTIONS}|\\text ?\{{[^{{}}]*\}}", " ", word))
    return "n" if re.search(r"[\d\\π∞½¼¾]", word) and all(map(units.is_unit, prose)) else "w"


def trim(text: str) -> str:
    """An answer without the emphasis, delimiters and punctuation of the prose around it."""
    text = _POWER.sub("^", text).replace("**", "").strip(' \n`"').rstrip(".,;:。")
    text = re.sub(r"^(?:\\[(\[]|\$\$)|(?:\\[)\]]|\$\$)$", "", text.strip()).strip()
    if text.endswith("$") and text.count("$") - text.count(r"\$") <= 2 and not re.search(r"\S.*(?<!\\)\$.", text):
        text = text.strip("$")
    if text.endswith("!") and not plain(text).endswith(")!"):  # in prose, 12! is an exclamation
        text = text[:-1]
    return text.strip().removesuffix(".")

"""Presentation: reducing the many spellings of an answer to one, and finding its brackets."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

FUNCTIONS = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|exp|ln|lg|log|sqrt"

_SYMBOLS = str.maketrans(
    dict.fromkeys("−–—‐‑﹣", "-")
    | dict.fromkeys("×·⋅∙", "*")
    | {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # full-width forms
    | {"÷": "/", "⁄": "/", "º": "°", "˚": "°", "℃": "°C", "℉": "°F", "’": "'", "、": ", ", "。": "."}
    | {"\u200b": "", "\u2009": " ", "\u202f": " ", "\xa0": " ", "~": " ", "⟨": "(", "⟩": ")", "⩽": "≤", "⩾": "≥"}
    | {"π": r"\pi ", "∞": r"\infty ", "√": r"\sqrt ", "∛": r"\sqrt[3]", "ℝ": r"\mathbb{R}", "∅": r"\{\}"}
    | {"α": r"\alpha ", "β": r"\beta ", "θ": r"\theta ", "λ": r"\lambda ", "φ": r"\phi ", "ω": r"\omega "}
    | {"⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil ", "或": " or "}
    | {c: rf"\frac{{{n}}}{{{d}}}" for c, n, d in zip("½⅓⅔¼¾⅕⅙⅛⅜⅝⅞", "11213111357", "23344568888", strict=True)}
    | {c: f"_{n}" for n, c in enumerate("₀₁₂₃₄₅₆₇₈₉")}
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")

_COMMANDS = {
    command: spelling
    for spelling, commands in {
        "": "left right big Big bigg Bigg bigl bigr Bigl Bigr displaystyle textstyle rm bf it limits !",
        " ": "quad qquad , ; : ( ) [ ]",
        r"\frac": "dfrac tfrac cfrac",
        r"\binom": "dbinom tbinom",
        r"\text": "textrm textnormal textit mathrm mbox hbox",
        r"\bold": "textbf mathbf boldsymbol bm mathit operatorname boxed fbox underline",
        r"\phantom": "hphantom vphantom hspace",
        r"\{": "lbrace",
        r"\}": "rbrace",
        r"\{\}": "emptyset varnothing",
        "*": "times cdot ast",
        "/": "div",
        "|": "lvert rvert vert mid",
        "(": "langle",
        ")": "rangle",
        "≤": "le leq leqslant",
        "≥": "ge geq geqslant",
        "<": "lt",
        ">": "gt",
        "≠": "ne neq",
        "≈": "approx",
        "∈": "in",
        "∪": "cup",
        "±": "pm",
        "∓": "mp",
        "°": "degree circ textdegree",
        "%": "%",
        "¤": "$ textdollar",  # the dollar, kept apart from the marks around mathematics
        "€": "euro",
        "£": "pounds",
        " or ": "lor vee",
    }.items()
    for command in commands.split()
}

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\phantom ?\{[^{}]*\}|\\(?:text)?color ?\{\w*\}", ""),
        (r"\\si ?\{\\?", r"\\text{"),
        (r"^\\text ?\{ ?(USD|EUR) ?\}", r"\1"),
        (r"\\bold ?\{((?:[^{}]|\{[^{}]*\})*)\}", r" \1 "),
        (r"\\bold\b", ""),
        (r"\\text ?\{([^{}A-Za-z]*|[ei]|[, ]*(?:or|and) ?| ?\([A-Z]\) ?)\}", r" \1 "),
        (r"\^ ?(?:°|\{ ?° ?\})", "°"),
        (r"\b(?:np|math)\.", ""),
        (rf"(?<![\\A-Za-z])({FUNCTIONS}|pi|frac(?=\{{))(?![A-Za-z])", r"\\\1"),
        (r"(?i)(?<![\\a-z])inf(?:inity)?\b", r"\\infty"),
        (r"(?i)(?:\\text\{ ?)?\ball real(?:s| numbers)\b(?: ?\})?", r"\\mathbb{R}"),
        (r"(?<=\d)\^ ?\{? ?(?:\\text ?\{ ?)?(?:st|nd|rd|th)\}{0,2}", ""),
        (r"(?<=\d) \\Omega$", r" \\text{ohm}"),
        (r"\\mu ?\\text ?\{ ?", r"\\text{µ"),
        (r"^(?:\\text ?\{ ?)?Rs\b\.? ?\}?", "₹"),
        (r"(?i)^(?:\\text ?\{ ?(?:negative|minus) ?\}|negative|minus) ?(?=[\d\\])", "-"),
        (r"^\]([^\[\]]+,[^\[\]]+)\[$", r"(\1)"),
        (r"\*\*", "^"),
        (r"<=", "≤"),
        (r">=", "≥"),
        (r"(?<=[)\]]) ?U ?(?=[(\[])", "∪"),
        (r"(?<=\d) x (?=\d)", "*"),
        (r" +", " "),
    ]
]
_GROUPED = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d?(?:\d?(?:,\d{3})+|\d?(?: \d{3})+|(?:,\d\d)+,\d{3})(?!,?\d)")
_BRACKET = re.compile(r"\\begin\b|\\end\b|[(\[{)\]}]")
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox|framebox)\s?\{|\\boxed ([^\s${}]+)|\\[\\{}]|[{}]")


class Box(NamedTuple):
    start: int
    end: int
    content: str  # empty if the box was never closed


def boxes(text: str) -> list[Box]:
    """The outermost boxes, in one pass however deeply they nest."""
    found, depth, start, inside = [], 0, 0, 0
    for match in _BOX_OR_BRACE.finditer(text):
        token = match[0]
        if depth:
            depth += 0 if token in (r"\{", r"\}") else token.endswith("{") - (token == "}")
            if not depth:
                found.append(Box(start, match.end(), text[inside : match.start()].strip()))
        elif match[1]:
            found.append(Box(match.start(), match.end(), match[1].rstrip(".,")))
        elif len(token) > 2:
            depth, start, inside = 1, match.start(), match.end()
    return [*found, Box(start, len(text), "")] if depth else found


@functools.lru_cache(maxsize=4096)
def tidy(text: str) -> str:
    """The answer without its typography."""
    text = " ".join(text.translate(_SYMBOLS).split())
    text = re.sub(r"^[*`\"]{1,3}(.+?)[*`\"]{1,3}\.?$", r"\1", text)
    text = re.sub(r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda m: f"^{{{m[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\! ?|\\, ?)(?=\d{3}(?!\d))", "", text)
    text = re.sub(r"\\(?:left|right)\.", "", text)
    text = re.sub(r"\\([A-Za-z]+|.)", lambda m: " " if m[1] == " " else _COMMANDS.get(m[1], m[0]), text)
    if text.count("$") == 1:
        text = text.replace("$", "¤")
    text = text.replace("$", " ")
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = text.strip(" ,;").removesuffix(".").strip()
    while (whole := re.match(r"(?:\\text ?)?\{", text)) and enclosed(text[whole.end() - 1 :]):
        text = text[whole.end() : -1].strip().removesuffix(".")
    return text


def ungroup(text: str) -> str:
    """1,000 as 1000, except between brackets, where (1,000) may be a pair."""

    def join(match: re.Match[str]) -> str:
        before = text[: match.start()]
        inside = len(re.findall(r"[(\[]|\\\{", before)) > len(re.findall(r"[)\]]|\\\}", before))
        return match[0] if inside and ", " not in text else re.sub("[, ]", "", match[0])

    return _GROUPED.sub(join, text)


@functools.lru_cache(maxsize=4096)
def plain(text: str) -> str:
    """Tidy text without its \\text wrappers."""
    return " ".join(re.sub(r"\\text ?\{((?:[^{}]|\{[^{}]*\})*)\}", r" \1 ", text).split())


def _depths(text: str) -> Iterator[tuple[int, int]]:
    """Each bracket's end, and the depth after it. Any bracket closes any other, as in (0, 1]."""
    depth = 0
    for match in _BRACKET.finditer(text):
        depth += 1 if match[0] in ("(", "[", "{", r"\begin") else -1
        yield match.end(), depth


def enclosed(text: str) -> bool:
    """Whether the first bracket is closed by the last character."""
    return next((end for end, depth in _depths(text) if depth <= 0), None) == len(text)


def split(text: str, separator: str) -> list[str]:
    """The pieces between the separators that stand outside every bracket."""
    pieces, start, depth = [], 0, 0
    depths = _depths(text)
    ahead = next(depths, None)
    for match in re.finditer(separator, text):
        while ahead and ahead[0] <= match.start():
            depth, ahead = ahead[1], next(depths, None)
        if depth == 0:
            pieces.append(text[start : match.start()].strip())
            start = match.end()
    return [*pieces, text[start:].strip()]

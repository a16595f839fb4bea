"""Answers with parts: lists, tuples, intervals, matrices and equations. Each reader returns None for other text."""

import itertools
import re
from typing import NamedTuple

from ponder.verify.expression import VARIABLE
from ponder.verify.latex import enclosed, plain, split

_SEPARATOR = r"[,;]? ?\b(?:or|and)\b|(?<!\\)[,;]"
_MATRIX = re.compile(
    r"(.*?)[(\[]? ?\\begin\{(?:[pb]?matrix|smallmatrix|array\} ?\{[clr ]*)\}(.*)\\end\{\w+\} ?[)\]]?(.*)"
)
_TRANSPOSE = r" ?\^ ?\{?(?:T|\\top|\\text\{T\})\}?"
_INFINITY = r"\infty"


class Bracketed(NamedTuple):
    """A tuple or an interval: nothing in (1, 2) says which."""

    brackets: str
    parts: list[str]


class Region(NamedTuple):
    """A union of intervals."""

    variable: str | None
    intervals: list[Bracketed]


def members(text: str) -> list[str] | None:
    """The members of a set or of a bare list, with each ± written out."""
    braced = text.startswith(r"\{") and text.endswith(r"\}") and enclosed(text)
    items = [item for item in split(text[2:-2] if braced else text, _SEPARATOR) if item]
    signed = [
        item.translate(str.maketrans("±∓", signs))
        for item in items
        for signs in (("+-", "-+") if re.search("[±∓]", item) else ("+-",))
    ]
    return signed if braced or len(signed) > 1 else None


def bracketed(text: str) -> Bracketed | None:
    if text[:1] in ("(", "[") and text[-1] in ")]" and enclosed(text):
        parts = split(text[1:-1], "[,;]")
        if len(parts) > 1:
            return Bracketed(text[0] + text[-1], parts)
    return None


def matrix(text: str) -> list[list[str]] | None:
    """The rows of a matrix, with any factor before it multiplied in."""
    if not (match := _MATRIX.fullmatch(text)):
        return None
    factor = {"": "", "-": "-1"}.get(match[1].strip(), match[1].strip(" *"))
    rows = [split(row, "&") for row in split(match[2], r"\\\\(?:\[\w+\])?") if row]
    if "=" in factor or len({len(row) for row in rows}) != 1:
        return None
    rows = [[f"({factor})*({cell})" if factor else cell for cell in row] for row in rows]
    if re.fullmatch(_TRANSPOSE, match[3]):
        return [list(column) for column in zip(*rows, strict=True)]
    return None if match[3] else rows


def as_matrix(text: str, like: list[list[str]]) -> list[list[str]] | None:
    """Also reads [[1, 2], [3, 4]], and a tuple as whichever kind of vector `like` is."""
    outer = bracketed(re.sub(f"{_TRANSPOSE}$", "", text))
    if outer is None or outer.brackets not in ("()", "[]"):
        return matrix(text)
    rows = [bracketed(part) for part in outer.parts]
    if all(rows):
        return [row.parts for row in rows if row]
    return [outer.parts] if len(like) == 1 else [[part] for part in outer.parts]


def is_name(text: str) -> bool:
    """Whether the left of an equals sign only names the answer: x, a_n, f(x), (x, y), AB, area."""
    text = re.sub(r"\\(?:vec|hat|overline|bar|angle|triangle)\b", "", plain(text)).strip()
    name = rf"(?:{VARIABLE}|\\Delta ?[A-Za-z]|[A-Z]{{2,3}}|\{{\w+\}}|[A-Za-z]{{3,}}(?: [A-Za-z]+)*)"
    return bool(re.fullmatch(rf"{name}(?:\^\{{-1\}})?(?: ?\([^()]*\))?|\([A-Za-z_\d, ]+,[A-Za-z_\d ]+\)", text))


def region(text: str) -> Region | None:
    """The intervals that `x ∈ [1, 2]`, `x < 0 or x ≥ 3`, `x ≠ 1` or a union of intervals describes."""
    if builder := re.fullmatch(rf"\\\{{ ?{VARIABLE} ?(?:∈ ?\\mathbb ?\{{R\}} ?)?[|:](.*)\\\}}", text):
        text = builder[1]
    names, intervals = set(), []
    for piece in split(text, r"∪|,? ?\bor\b"):
        if member := re.fullmatch(rf"({VARIABLE}) ?∈ ?(.*)", piece):
            names.add(member[1])
            piece = member[2]
        found = _inequality(piece) or _interval(piece)
        if found is None:
            return None
        names |= {found.variable} - {None}
        intervals += found.intervals
    return Region(next(iter(names), None), intervals) if len(names) < 2 else None


def _interval(text: str) -> Region | None:
    if (pair := bracketed(text)) and len(pair.parts) == 2:
        return Region(None, [pair])
    if re.fullmatch(r"\\mathbb ?\{?R\}?", text):
        return Region(None, [Bracketed("()", [f"-{_INFINITY}", _INFINITY])])
    if punctured := re.fullmatch(r"\\mathbb ?\{R\} ?(?:\\setminus|\\backslash|-) ?\\\{([^,]+)\\\}", text):
        return Region(None, _all_but(punctured[1]))
    if text.startswith(r"\{") and (points := members(text)):
        return Region(None, [Bracketed("[]", [point, point]) for point in points])
    return None


def _all_but(point: str) -> list[Bracketed]:
    return [Bracketed("()", [f"-{_INFINITY}", point]), Bracketed("()", [point, _INFINITY])]


def ascending(text: str) -> tuple[list[str], list[str]] | None:
    """The terms of a chain of inequalities from least to greatest, and the signs between them."""
    terms, signs = split(text, "[<>≤≥]"), re.findall("[<>≤≥]", text)
    if not signs or len(terms) != len(signs) + 1 or members(text):
        return None
    if set(signs) <= set(">≥"):
        return terms[::-1], ["<" if sign == ">" else "≤" for sign in reversed(signs)]
    return (terms, signs) if set(signs) <= set("<≤") else None


def _inequality(text: str) -> Region | None:
    if len(bounds := split(text, r"\band\b")) == 2:  # x > 1 and x < 2
        chains = [chain for bound in bounds if (chain := ascending(bound)) and len(chain[0]) == 2]
        for (low, low_sign), (high, high_sign) in itertools.permutations(chains, 2):
            if low[1] == high[0] and re.fullmatch(VARIABLE, low[1]):
                return _inequality(f"{low[0]}{low_sign[0]}{low[1]}{high_sign[0]}{high[1]}")
        return None
    if unequal := re.fullmatch(rf"({VARIABLE}) ?≠ ?([^,]+)", text):
        return Region(unequal[1], _all_but(unequal[2]))
    if not (chain := ascending(text)):
        return None
    terms, signs = chain
    if len(terms) == 2:
        named = [bool(re.fullmatch(VARIABLE, term)) and term != "e" for term in terms]
        if all(named):
            return None
        terms = [f"-{_INFINITY}", *terms] if named[0] else [*terms, _INFINITY]
        signs = ["<", *signs] if named[0] else [*signs, "<"]
    if len(terms) != 3 or not re.fullmatch(VARIABLE, terms[1]):
        return None
    brackets = ("(" if signs[0] == "<" else "[") + (")" if signs[1] == "<" else "]")
    return Region(terms[1], [Bracketed(brackets, [terms[0], terms[2]])])

"""Parsing a tidied expression into a tree. Model text is only ever read by this grammar, never executed."""

import functools
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from ponder.verify.latex import FUNCTIONS, plain

MAX_TOKENS = 300
MAX_DEPTH = 40

GREEK = (
    "alpha|beta|gamma|delta|epsilon|varepsilon|zeta|eta|theta|kappa|lambda|mu|nu|xi|rho|sigma|tau|phi|varphi"
    "|chi|psi|omega|Delta|Theta|Lambda|Sigma|Phi|Psi|Omega|hbar|ell"
)
SUBSCRIPT = r"(?: ?_ ?(?:\{(?:[^{}]|\{[^{}]*\})*\}|\\[A-Za-z]+|\w))"
VARIABLE = rf"(?:[A-Za-z]|\\(?:{GREEK})(?![A-Za-z])){SUBSCRIPT}?'*"

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,4}(?![0-9]))?"
_TOKEN = re.compile(rf"{_NUMBER}|{VARIABLE}|\\[A-Za-z]+|!!|\S")
_CLOSERS = {"(": ")", "[": "]", "{": "}", "|": "|", r"\lfloor": r"\rfloor", r"\lceil": r"\rceil"}
_ENCLOSING = {"|": "abs", r"\lfloor": "floor", r"\lceil": "ceil"}
_FUNCTIONS = {f"\\{name}" for name in FUNCTIONS.split("|")} - {r"\sqrt"}
_CONSTANTS = {r"\pi": "pi", "e": "e", "i": "i"}


class Apply(NamedTuple):
    operation: str
    operands: tuple["Tree", ...] = ()


Tree: TypeAlias = Fraction | str | Apply  # a number, a variable, or an operation


class Unreadable(Exception):
    """The text is not an expression of this grammar."""


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Tree | None:
    """The tree of the whole text, or None if it is not an expression."""
    try:
        parser = _Parser(_tokens(text))
        tree = parser.sum()
    except Unreadable:
        return None
    return None if parser.peek() else tree


def walk(tree: Tree) -> Iterator[Tree]:
    stack = [tree]
    while stack:
        yield (node := stack.pop())
        stack.extend(node.operands if isinstance(node, Apply) else ())


def variables(tree: Tree) -> set[str]:
    return {node for node in walk(tree) if isinstance(node, str)}


def _tokens(text: str) -> list[str]:
    text = re.sub(SUBSCRIPT, lambda m: "_{" + re.sub(r"\\text|[{}_ ]", "", m[0]) + "}", text)
    text = re.sub(rf"(\^ ?(?:\w|\{{[^{{}}]*\}}))({SUBSCRIPT})", r"\2\1", plain(text))  # v^2_0 is v_0^2
    text = re.sub(r"\^ ?(?:\{ ?\\prime ?\}|\\prime)", "'", text)
    if re.search(r"(?<![\\A-Za-z])[A-Za-z]{5}", re.sub(SUBSCRIPT, "", text)):
        raise Unreadable  # a word, not a product of letters
    # \frac12 takes one digit an argument.
    text = re.sub(r"(\\frac|\\binom) ?(\d)", r"\1{\2}", text)
    text = re.sub(r"(\\(?:frac|binom) ?\{(?:[^{}]|\{[^{}]*\})*\}) ?(\d)", r"\1{\2}", text)
    text = re.sub(r"\{([^{}]+)\\over(?![a-z])([^{}]+)\}|^([^{}]+)\\over(?![a-z])([^{}]+)$", r"{(\1\3)/(\2\4)}", text)
    text = re.sub(r"(?<![\d.^])(\d+)(?: ?\\frac ?\{ ?(\d+) ?\} ?\{ ?(\d+) ?\}| (\d+)/(\d+))", r"(\1+\2\4/\3\5)", text)
    text = re.sub(r"(?<!\d)(\d*)\.(\d*)\\(?:overline|bar|dot) ?(?:\{(\d+)\}|(\d))", _repeating, text)
    tokens = _TOKEN.findall(text)
    if len(tokens) > MAX_TOKENS:
        raise Unreadable
    return tokens


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match[1] or "0", match[2], match[3] or match[4]
    return f"({whole}.{fixed}+{period}/{'9' * len(period)}{'0' * len(fixed)})"


def _is_number(token: str) -> bool:
    return re.fullmatch(_NUMBER, token) is not None


def _apply(operation: str, *operands: Tree) -> Apply:
    return Apply(operation, operands)


class _Parser:
    """Recursive descent: sum > product > signed > power > atom."""

    def __init__(self, tokens: list[str]) -> None:
        self.tokens = tokens
        self.at = 0
        self.open: list[str] = []  # what each unfinished atom began with

    def peek(self) -> str:
        return self.tokens[self.at] if self.at < len(self.tokens) else ""

    def take(self, *wanted: str) -> str:
        token = self.peek()
        if wanted and token not in wanted:
            return ""
        self.at += 1
        return token

    def sum(self) -> Tree:
        tree = self.product()
        while sign := self.take("+", "-"):
            tree = _apply(sign, tree, self.product())
        return tree

    def product(self) -> Tree:
        tree = self.signed()
        while (sign := self.take("*", "/")) or self.juxtaposed():
            tree = _apply(sign or "*", tree, self.signed())
        return tree

    def juxtaposed(self) -> bool:
        """Whether a factor follows with no sign before it, as in 2x. Two numbers in a row are a list."""
        token = self.peek()
        if _is_number(token):
            return not self.tokens[self.at - 1][-1].isalnum() or self.tokens[self.at - 1][0] == "\\"
        if token == "|":
            return "|" not in self.open
        return bool(re.match(r"[A-Za-z(\[{\\]", token)) and token not in _CLOSERS.values()

    def signed(self) -> Tree:
        sign = self.take("+", "-")
        return _apply("negate", self.power()) if sign == "-" else self.power()

    def power(self) -> Tree:
        tree = self.atom()
        while mark := self.take("!", "!!", "°"):
            tree = _apply(mark, tree)
        return _apply("^", tree, self.signed()) if self.take("^") else tree

    def atom(self) -> Tree:
        self.open.append(token := self.take())
        if len(self.open) > MAX_DEPTH:
            raise Unreadable
        tree = self.begun_by(token)
        self.open.pop()
        return tree

    def begun_by(self, token: str) -> Tree:
        if _is_number(token):
            return Fraction(token)
        if token in _CONSTANTS:
            return _apply(_CONSTANTS[token])
        if token == r"\infty" or re.fullmatch(VARIABLE, token):
            return token
        if token in _CLOSERS:
            tree = self.sum()
            if not self.take(_CLOSERS[token]):
                raise Unreadable
            return _apply(_ENCLOSING[token], tree) if token in _ENCLOSING else tree
        if token in (r"\frac", r"\binom"):
            return _apply("/" if token == r"\frac" else "binom", self.atom(), self.atom())
        if token == r"\sqrt":
            degree = self.atom() if self.peek() == "[" else Fraction(2)
            return _apply("^", self.atom(), _apply("/", Fraction(1), degree))
        if token in _FUNCTIONS:
            return self.function(token[1:])
        raise Unreadable

    def function(self, name: str) -> Tree:
        base = self.atom() if name == "log" and self.take("_") else Fraction(10)
        exponent = self.atom() if self.take("^") else None
        if exponent == _apply("negate", Fraction(1)) and name in ("sin", "cos", "tan"):
            name, exponent = f"arc{name}", None
        if self.peek() == "(":
            argument = self.atom()
        else:  # \sin 2x \cos x
            argument = self.signed()
            while self.juxtaposed() and self.peek() not in _FUNCTIONS:
                argument = _apply("*", argument, self.power())
        tree = _apply(name, argument)
        if name in ("log", "lg"):
            tree = _apply("/", _apply("ln", argument), _apply("ln", base))
        return tree if exponent is None else _apply("^", tree, exponent)

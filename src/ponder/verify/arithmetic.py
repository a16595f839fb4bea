"""Evaluating expression trees at a bounded cost: exactly where rational, otherwise to 80 digits."""

import functools
import math
import operator
import random
import threading
from fractions import Fraction
from typing import Any

import mpmath

from ponder.verify.expression import Apply, Tree, variables

Number = Any  # a Fraction, or one of mpmath's real or complex numbers

MAX_BITS = 20_000  # of a constant: 2000! fits
MAX_BITS_AT_A_POINT = 2_000  # of a formula, which is evaluated many times

# Formulas are compared at fixed points, as (least, most, denominator). Fractions tell polynomials
# apart, negative values tell x from |x|, and integers serve n! and (-1)^n.
_POINTS = [(0, 1, 9973), (1, 9, 9973), (9, 99, 9973), (-1, 1, 9973), (-9, 0, 9973), (-99, 99, 9973)] * 2
_POINTS += [(1, 9, 1), (1, 30, 1), (1, 30, 1)] * 4

_mp = mpmath.MPContext()  # our own, so that the user's precision and ours stay apart
_mp.dps = 80
_NOISE = _mp.mpf(10) ** -60
_lock = threading.RLock()  # mpmath's functions change their context's precision as they work

_BINARY = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


class Undefined(ArithmeticError):
    """There is no value here, or it is too large to work out."""


def equal(a: Tree, b: Tree) -> bool:
    """Whether two constants have one value, or two formulas agree wherever both are defined."""
    if isinstance(a, Fraction) and isinstance(b, Fraction):
        return a == b
    if a == b:
        return True
    if variables(a) != variables(b):
        return False
    agreed = 0
    with _lock:
        for point in range(len(_POINTS)) if variables(a) else [None]:
            if (x := value(a, point)) is not None and (y := value(b, point)) is not None:
                if not _close(x, y):
                    return False
                agreed += 1
    return agreed >= (3 if variables(a) else 1)


def proportional(a: Tree, b: Tree, positively: bool = False) -> bool:
    """Whether a = 0 and b = 0 (or, `positively`, a < 0 and b < 0) say the same: their ratio is one number."""
    ratios: list[Number] = []
    with _lock:
        for point in range(len(_POINTS)):
            if ratio := value(Apply("/", (a, b)), point):
                if ratios and not _close(ratio, ratios[0]):
                    return False
                ratios.append(ratio)
    return len(ratios) >= 3 and (not positively or bool(ratios[0].real > 0))


@functools.lru_cache(maxsize=4096)
def value(tree: Tree, point: int | None = None) -> Number | None:
    """The value of a constant, or of a formula at one of the fixed points. None if it has none."""
    try:
        with _lock:
            return _evaluate(tree, point)
    except (ArithmeticError, ValueError):
        return None


def _evaluate(tree: Tree, point: int | None) -> Number:
    limit = MAX_BITS if point is None else MAX_BITS_AT_A_POINT
    if isinstance(tree, Fraction):
        result = tree
    elif isinstance(tree, str):
        if point is None:
            raise Undefined
        result = _coordinate(tree, point)
    else:
        operands = []
        for operand in tree.operands:
            operands.append(_evaluate(operand, point))
        result = _operate(tree.operation, operands, limit)
        if point is not None and result.imag and tree.operands and not any(x.imag for x in operands):
            raise Undefined  # outside the formula's real domain, where the laws of roots and logarithms fail
    if _bits(result) > limit:
        raise Undefined
    return result


@functools.lru_cache(maxsize=4096)
def _coordinate(name: str, point: int) -> Fraction:
    least, most, denominator = _POINTS[point]
    return Fraction(random.Random(f"{name} {point}").randint(least * denominator, most * denominator), denominator)


def _operate(operation: str, operands: list[Number], limit: int) -> Number:
    call: tuple[Any, ...] = (operation, *operands)
    match call:
        case "+" | "-" | "*" | "/", Fraction() as x, Fraction() as y:
            return _BINARY[operation](x, y)
        case "+" | "-", x, y:
            if x and y and abs(_mp.mag(_inexact(x)) - _mp.mag(_inexact(y))) > 190:
                raise Undefined  # the smaller would vanish, and 1 + e^-200 is not 1
            return _denoise(_BINARY[operation](_inexact(x), _inexact(y)), abs(_inexact(x)))
        case "*" | "/", x, y:
            return _denoise(_BINARY[operation](_inexact(x), _inexact(y)))
        case "^", x, y:
            return _power(x, _denoise(y), limit)
        case "negate", x:
            return -x
        case "abs", x:
            return abs(x)
        case "floor", x if not x.imag:
            return Fraction(math.floor(x) if isinstance(x, Fraction) else int(_mp.floor(x)))
        case "ceil", x if not x.imag:
            return Fraction(math.ceil(x) if isinstance(x, Fraction) else int(_mp.ceil(x)))
        case "!" | "!!", x:
            return Fraction(math.prod(range(_natural(x, limit // 8), 0, -len(operation))))
        case "binom", x, y:
            n, k = _natural(x, 2**64), _natural(y, 2**64)
            if min(k, n - k) * n.bit_length() > limit:
                raise Undefined
            return Fraction(math.comb(n, k))
        case "°", x:
            return _inexact(x) * _mp.pi / 180
        case ("pi" | "e" | "i",):
            return _mp.j if operation == "i" else +getattr(_mp, operation)
        case "ln", x:
            return _denoise(_mp.ln(_inexact(x)))
        case name, x if abs(x) < limit and name not in ("floor", "ceil"):
            result = getattr(_mp, name.replace("arc", "a"))(_inexact(x))
            return _denoise(result, 0 if name == "exp" else min(1, abs(_inexact(x))))
    raise Undefined


def _power(base: Number, exponent: Number, limit: int) -> Number:
    if isinstance(exponent, Fraction) and exponent.denominator == 1 and base in (1, -1):
        return base ** (exponent.numerator % 2)
    if abs(exponent) > limit:
        raise Undefined
    if isinstance(exponent, Fraction):
        if isinstance(base, Fraction) and exponent.denominator == 1:
            if abs(exponent) * (_bits(base) - 1) > limit:
                raise Undefined
            return base**exponent.numerator
        if exponent.denominator % 2 and not base.imag and base < 0:  # the real cube root of -8
            return _denoise((-1) ** (exponent.numerator % 2) * _inexact(-base) ** _inexact(exponent))
    if abs(_inexact(exponent)) * (_bits(base) - 1) > 100 * limit:
        raise Undefined
    return _denoise(_inexact(base) ** _inexact(exponent))


def _natural(x: Number, most: int) -> int:
    if not isinstance(x, Fraction) or x.denominator != 1 or not 0 <= x <= most:
        raise Undefined
    return x.numerator


def _bits(x: Number) -> float:
    if isinstance(x, Fraction):
        return max(x.numerator.bit_length(), x.denominator.bit_length())
    return float(abs(_mp.mag(x))) if x else 0


def _inexact(x: Number) -> Number:
    return _mp.mpf(x.numerator) / x.denominator if isinstance(x, Fraction) else x


def _denoise(x: Number, scale: Number = 0) -> Number:
    """Drops rounding error, so that sin(pi) is 0, i^2 is real and floor(log_2 8) is 3."""
    if isinstance(x, Fraction):
        return x
    if not _mp.isfinite(x):
        raise Undefined
    if abs(x) <= _NOISE * scale:
        return Fraction(0)
    if abs(x.imag) > _NOISE * abs(x):
        return x
    whole = _mp.nint(x.real)
    return Fraction(int(whole)) if abs(whole) < 1e30 and _close(whole, x.real) else x.real


def _close(x: Number, y: Number) -> bool:
    if isinstance(x, Fraction) and isinstance(y, Fraction):
        return x == y
    return bool(abs(_inexact(x) - _inexact(y)) <= _NOISE * abs(_inexact(x)))

"""Countdown: reach the target with + - * /, using each number exactly once."""

import re
from collections.abc import Sequence
from fractions import Fraction

from ponder.verify.arithmetic import value
from ponder.verify.compare import MAX_ANSWER
from ponder.verify.expression import Apply, Tree, parse, walk
from ponder.verify.latex import split, tidy

_ALLOWED = {"+", "-", "*", "/", "negate"}


def solves(answer: str, numbers: Sequence[int], target: Fraction) -> bool:
    """Whether the answer is such an expression. Whatever it is said to equal must be the target too."""
    if len(answer) > MAX_ANSWER:
        return False
    sides = [parse(side) for side in split(re.sub(r"(?<![\\A-Za-z])[xX](?![A-Za-z])", "*", tidy(answer)), "=")]
    trees = [tree for tree in sides if tree is not None and value(tree) == target]
    return len(trees) == len(sides) and any(_uses_exactly(tree, numbers) for tree in trees)


def _uses_exactly(tree: Tree, numbers: Sequence[int]) -> bool:
    nodes = list(walk(tree))
    operations = {node.operation for node in nodes if isinstance(node, Apply)}
    return operations <= _ALLOWED and sorted(n for n in nodes if isinstance(n, Fraction)) == sorted(numbers)

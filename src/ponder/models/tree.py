"""Sequences merged into a prefix tree, so that whatever they share is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

Run = tuple[list[int], int]  # a path, and how many nodes at its end are its own


@dataclass(frozen=True)
class Tree:
    """Nodes are laid out flat. Each sequence adds a run of them: the part that no earlier one has."""

    tokens: list[int]
    positions: list[int]
    paths: list[list[int]]  # for each sequence, the node of each of its tokens
    runs: list[Run]  # in layout order


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of the prefix that two sequences have in common."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def merge(sequences: Sequence[list[int]]) -> Tree:
    tree = Tree([], [], [[] for _ in sequences], [])
    previous: list[int] = []
    path: list[int] = []
    # In sorted order, a sequence shares most with the one before it.
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        added = len(sequence) - shared
        path = [*path[:shared], *range(len(tree.tokens), len(tree.tokens) + added)]
        tree.paths[index] = path
        tree.tokens.extend(sequence[shared:])
        tree.positions.extend(range(shared, len(sequence)))
        if added:
            tree.runs.append((path, added))
        previous = sequence
    return tree

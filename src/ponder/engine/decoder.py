"""What the scheduler needs of a decoder."""

from collections.abc import Collection, Hashable, Sequence
from typing import Protocol

from torch import Tensor


class Decoder(Protocol):
    """A batch of rows, each with a history of tokens. Both ways of feeding it return states for the head."""

    can_undo: bool
    extra_tokens: int  # that one step can be fed, beyond one for each row

    def seats(self, running: int) -> int:
        """How many more traces may start now."""

    def kind(self, length: int) -> Hashable:
        """Only prompts of one kind may start together."""
        return None

    def expired(self) -> Collection[int]:
        """The rows that must start again before they are fed another token."""
        return ()

    def start(self, prompts: list[list[int]]) -> Tensor:
        """Add a row for each prompt."""

    def advance(self, parents: list[int], runs: Sequence[Sequence[int]], undo: Sequence[int] = ()) -> Tensor:
        """Row i becomes row parents[i], less its last undo[i] tokens, and then the tokens of runs[i].

        A row with children is its own parent, or leaves.
        """

    def clear(self) -> None:
        """Drop all rows."""

"""Noticing that a reply is only repeating itself."""

from array import array

SHORTEST = 96  # tokens; less than this can be a table or a long number
REPEATS = 4
REACH = 2048  # so a repeated passage may have up to 512 tokens


def is_looping(tokens: list[int]) -> bool:
    """Whether the tokens end with one passage, repeated exactly, often enough and for long enough."""
    recent = array("I", tokens[-REACH:]).tobytes()
    earlier = recent.rfind(recent[-4 * SHORTEST :], 0, len(recent) - 1)
    period = len(recent) - 4 * SHORTEST - earlier
    return earlier >= 0 and recent.endswith(recent[-period:] * REPEATS)

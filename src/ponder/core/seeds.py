"""Randomness as a function of names, so that no generator's state ever needs saving."""

from hashlib import blake2b


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on the parts alone, in every process and on every platform."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1

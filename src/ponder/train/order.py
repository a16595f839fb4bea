"""Which items a step gets: a function of the seed and the step, so a resumed run repeats and skips none."""

import random
from functools import lru_cache

from ponder.core.seeds import derive_seed


def choose(size: int, count: int, step: int, seed: int | None) -> list[int]:
    """The indices for a step, counted from 1. One epoch runs on into the next; with a seed, each is shuffled."""
    places = range((step - 1) * count, step * count)
    if seed is None:
        return [place % size for place in places]
    return [_shuffled(size, derive_seed(seed, "epoch", place // size))[place % size] for place in places]


@lru_cache(maxsize=8)
def _shuffled(size: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(size), size)

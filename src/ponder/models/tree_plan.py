"""Each node attends to its ancestors. Work follows the sequences' lengths, not the tree's size squared."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ponder.models import sizes, varlen
from ponder.models.attention import Layer, Plan
from ponder.models.blocks import Blocks
from ponder.models.compiled import library
from ponder.models.compiled import tree as compiled
from ponder.models.tree import Tree


class TreePlan:
    """It takes the fastest way that suits the layer and the device."""

    def __init__(self, tree: Tree, device: torch.device, past: Sequence[Tensor] = (), *, record: bool = False) -> None:
        """`past` was recorded for a sequence that the whole tree follows. Its nodes come first, and have no queries."""
        self.recorded: list[Tensor] | None = [] if record else None  # for each layer [2, heads, nodes, width]
        self.past, self.start = iter(past), past[0].shape[2] if past else 0
        runs = tree.runs
        if start := self.start:
            runs = [([*range(start), *(start + node for node in path)], count) for path, count in runs]
        self.runs, self.prepared = runs, cache(lambda way: way(runs, device))

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.recorded is not None:
            self.recorded.append(torch.cat([key, value]))
        if self.start:
            past = next(self.past).to(key.dtype).chunk(2)  # KV memory may be wider
            key, value = (torch.cat(pair, 2) for pair in zip(past, (key, value), strict=True))
        if not layer.softcap and varlen.suits(self.runs, query, key):
            plan: Plan = self.prepared(varlen.Varlen)
        else:
            plan = self.prepared(compiled.Tiles if not layer.softcap and compiled.suits(query) else Blocks)
        return plan.attend(layer, query, key, value)


def most_extra_bytes(config: Any, like: Tensor) -> int:
    """What a node of a long or branching tree may take in the backward pass, beyond one of a short sequence."""
    if not varlen.has_kernel(like):
        return 4 * compiled.spare_numbers(sizes.head_width(config)) if library.suits(like) else 0
    # A tree that is left to blocks copies its own keys, and as many of a prefix, for each query head.
    heads: int = config.num_attention_heads
    copies = max(varlen.MOST_COPIES, 2 * heads // (getattr(config, "num_key_value_heads", None) or heads))
    return (copies - 1) * sizes.keys_and_values(config) * like.itemsize

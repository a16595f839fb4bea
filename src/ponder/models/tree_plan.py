"""Each node attends to its ancestors. Work follows the sequences' lengths, not the tree's size squared."""

from functools import cache

import torch
from torch import Tensor

from ponder.models import tiles, varlen
from ponder.models.attention import Layer, Plan
from ponder.models.blocks import Blocks
from ponder.models.tree import Tree


class TreePlan:
    """It takes the fastest way that suits the layer and the device."""

    def __init__(self, tree: Tree, device: torch.device, *, record: bool = False) -> None:
        self.recorded: list[Tensor] | None = [] if record else None  # for each layer [2, heads, nodes, width]
        self.runs = tree.runs
        self.prepared = cache(lambda way: way(tree.runs, device))

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.recorded is not None:
            self.recorded.append(torch.cat([key, value]))
        if varlen.suits(self.runs, layer, query, key):
            plan: Plan = self.prepared(varlen.Varlen)
        else:
            plan = self.prepared(tiles.Tiles if tiles.suits(layer, query) else Blocks)
        return plan.attend(layer, query, key, value)

"""A tree's attention on a CPU that multiplies in bfloat16, where PyTorch's own is several times slower.

Queries go a tile at a time, against only the keys that the tile can see. Scores are float32, since some models
have keys so large that bfloat16 would lose the differences between them. The other five products are bfloat16.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ponder.models.attention import Layer, mask_bias
from ponder.models.blocks import bundle
from ponder.models.device import has_bfloat16
from ponder.models.tree import Run

QUERIES = 96  # in a tile
KEPT = 512  # a tile with more keys makes its probabilities again, so that memory grows with the tokens alone


def suits(like: Tensor) -> bool:
    return like.is_cpu and like.dtype == torch.bfloat16 and has_bfloat16(like.device)


class Tiles:
    def __init__(self, runs: list[Run], device: torch.device) -> None:
        self.blocks = bundle([piece for path, count in runs for piece in _cut(torch.tensor(path), count)], QUERIES)
        self.tiles: dict[int | None, list[_Tile]] = {}  # for each window

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.window not in self.tiles:
            self.tiles[layer.window] = list(self._mask(layer.window))
        # Heads that share keys go in as that many queries: [key heads, nodes, group, width].
        grouped = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2)
        inputs = [each.contiguous() for each in (grouped, key[0], value[0])]
        settings = self.tiles[layer.window], layer.scale or query.shape[-1] ** -0.5, torch.is_grad_enabled()
        out: Tensor = _Tiled.apply(*inputs, *settings)  # type: ignore[no-untyped-call]
        return out.transpose(0, 1).flatten(1, 2).transpose(0, 1)[None]

    def _mask(self, window: int | None) -> Iterator["_Tile"]:
        start = 0
        for block in self.blocks:
            bias = mask_bias(block.distance(), window, torch.float32)
            visible = bias == 0
            seen = visible.any(0)
            common = int(visible.all(0)[seen].cumprod(0).sum())
            yield _Tile(slice(start, start + len(bias)), block.keys[seen], bias[:, seen][:, None, common:].clone())
            start += len(bias)


def _cut(path: Tensor, count: int) -> list[tuple[Tensor, int]]:
    """A run as even runs that each fit a tile."""
    cuts = -(-count // QUERIES)
    ends = [len(path) - count + count * cut // cuts for cut in range(cuts + 1)]
    return [(path[:end], end - start) for start, end in pairwise(ends)]


@dataclass(frozen=True)
class _Tile:
    queries: slice
    keys: Tensor
    bias: Tensor  # [queries, 1, the last keys]. Every query sees those before them.

    def probabilities(self, query: Tensor, key: Tensor) -> Tensor:
        scores = query[:, self.queries].flatten(1, 2) @ key.index_select(1, self.keys).mT
        count, _, masked = self.bias.shape
        scores.unflatten(1, (count, -1))[..., len(self.keys) - masked :] += self.bias
        return scores.softmax(-1).bfloat16()


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: Sequence[_Tile], scale: float, keep: bool
    ) -> Tensor:
        wide, outputs, kept = (query.float(), key.float() * scale), [], []
        for tile in tiles:
            chances = tile.probabilities(*wide)
            outputs.append(chances @ value.index_select(1, tile.keys))
            kept.append(chances if keep and len(tile.keys) <= KEPT else None)
        ctx.save_for_backward(query, key, value, *kept)
        ctx.tiles, ctx.scale = tiles, scale
        return torch.cat(outputs, 1).view(query.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        wide = (query.float(), key.float() * ctx.scale) if any(each is None for each in kept) else ()
        # A query's scores have gradients that sum to zero, but not once rounded. So what all keys share is taken out.
        centred = key - key.mean(1, keepdim=True)
        for_query, (for_key, for_value) = [], key.new_zeros(2, *key.shape, dtype=torch.float32)
        for tile, chances in zip(ctx.tiles, kept, strict=True):
            chances = tile.probabilities(*wide) if chances is None else chances
            above = gradient[:, tile.queries].flatten(1, 2)
            for_chances = above @ value.index_select(1, tile.keys).mT
            for_scores = torch._softmax_backward_data(for_chances, chances, -1, chances.dtype)
            for_query.append(for_scores @ centred.index_select(1, tile.keys))
            for_key.index_add_(1, tile.keys, (for_scores.mT @ query[:, tile.queries].flatten(1, 2)).float())
            for_value.index_add_(1, tile.keys, (chances.mT @ above).float())
        scaled = torch.cat(for_query, 1).view(query.shape).mul_(ctx.scale), for_key.mul_(ctx.scale)
        return *scaled, for_value, None, None, None

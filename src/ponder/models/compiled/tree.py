"""A tree's attention on a CPU, by the kernels of tree.c."""

from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ponder.models.attention import Layer
from ponder.models.compiled import library
from ponder.models.compiled.library import NO_WINDOW, call
from ponder.models.tree import Run

COLUMNS, BLOCK = 192, 64  # tree.c's most queries in a tile, and what it pads a number of keys or a width to


def suits(query: Tensor) -> bool:
    return library.suits(query, "tree", query.shape[-1])


def spare_numbers(width: int) -> int:
    """The float32 numbers that the backward pass needs for each node of the longest path."""
    return torch.get_num_threads() * 2 * (width + -width % BLOCK)


class Tiles:
    def __init__(self, runs: list[Run], device: torch.device) -> None:
        self.paths = torch.tensor([node for path, _ in runs for node in path], device=device)
        self.past, self.own = len(runs[0][0]) - runs[0][1], sum(count for _, count in runs)
        self.longest = max(len(path) for path, _ in runs)
        self.tiles = cache(partial(_tiles, runs))  # for each number of query heads that share a key head

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        inputs = [each.transpose(1, 2).to(query.dtype).contiguous() for each in (query, key, value)]
        key_heads, group = key.shape[1], query.shape[1] // key.shape[1]
        assert key.shape == value.shape == (1, key_heads, self.past + self.own, query.shape[3])
        assert query.shape[:3] == (1, key_heads * group, self.own)
        tiles, window = self.tiles(group), min(layer.window or NO_WINDOW, NO_WINDOW)
        shape = self.paths, self.past, tiles, len(tiles), key_heads, group, window, layer.scale
        out: Tensor = _Tiled.apply(*inputs, self.longest, shape)  # type: ignore[no-untyped-call]
        return out.transpose(1, 2)


def _tiles(runs: list[Run], group: int) -> Tensor:
    """Each tile's path's place among all paths, and its own start and count on that path."""
    most, offsets = COLUMNS // group, accumulate((len(path) for path, _ in runs), initial=0)
    tiles = [
        (offset, start, min(most, len(path) - start))
        for (path, count), offset in zip(runs, offsets, strict=False)
        for start in range(len(path) - count, len(path), most)
    ]
    # Threads wait for each other's tiles in the backward pass, so neighbours should cost the same.
    return torch.tensor(sorted(tiles, key=lambda tile: -(tile[1] + tile[2]) * tile[2]))


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, longest: int, shape: tuple[Any, ...]) -> Tensor:
        out, log_sums = torch.empty_like(query), query.new_empty(query.shape[:-1], dtype=torch.float32)
        call("tree.tree", query.dtype, out, log_sums, query, key, value, *shape, width=query.shape[-1])
        ctx.save_for_backward(out, log_sums, query, key, value)
        ctx.longest, ctx.shape = longest, shape
        return out

    @staticmethod
    def backward(ctx: Any, above: Tensor) -> tuple[Tensor | None, ...]:
        *_, query, key, _ = saved = ctx.saved_tensors
        for_query, (for_key, for_value) = torch.empty_like(query), key.new_zeros(2, *key.shape, dtype=torch.float32)
        room, width = ctx.longest + BLOCK, key.shape[-1]
        spare = for_key.new_empty(room * spare_numbers(width)), torch.get_num_threads(), room
        results = for_query, for_key, for_value
        call("tree.tree_back", key.dtype, *results, *spare, above.contiguous(), *saved, *ctx.shape, width=width)
        return *results, None, None

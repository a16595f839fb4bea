"""A tree's attention on any device, as PyTorch's own on a block of nodes at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ponder.models.attention import Layer, attend, mask_bias, working_dtype
from ponder.models.tree import Run

NODES = 256  # runs shorter than this share one masked call
SCORES = (2**25, 2**22)  # the most numbers in a call's mask or capped scores, on a GPU and on anything else
FEWEST_NODES = 16

_Run = tuple[Tensor, int]


class Blocks:
    def __init__(self, runs: list[Run], device: torch.device) -> None:
        self.longest = max(len(path) for path, _ in runs)
        self.blocks = cache(partial(_blocks, [(torch.tensor(path, device=device), count) for path, count in runs]))

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.window and layer.window >= self.longest:
            layer = replace(layer, window=None)
        fitting = SCORES[not query.is_cuda] // (layer.window or self.longest)
        most = fitting // query.shape[1] if layer.softcap else min(fitting, NODES)
        blocks = self.blocks(layer.window, bool(layer.softcap), max(most, FEWEST_NODES))
        queries = query.split([sum(block.counts) for block in blocks], dim=2)
        parts = [block.attend(layer, q, key, value) for block, q in zip(blocks, queries, strict=True)]
        return torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)  # laid out as the model wants it


@dataclass
class Block:
    """Consecutive runs of a tree, and the nodes that any of them can see. It serves one kind of layer."""

    paths: list[Tensor]
    counts: list[int]
    keys: Tensor
    bias: Tensor | None = None

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if query.requires_grad and (layer.softcap or len(self.keys) > query.shape[2] + NODES):
            # Capped scores, and each block's copy of a long prefix, are too large to keep for the backward pass.
            out: Tensor = checkpoint(self._attend, layer, query, key, value, use_reentrant=False)
            return out
        return self._attend(layer, query, key, value)

    def _attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = key.index_select(2, self.keys), value.index_select(2, self.keys)
        if not (layer.softcap or query.is_cpu):  # a GPU's kernels for masks want a key head for each query head
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        alone, long = len(self.paths) == 1, len(self.keys) > 2 * NODES
        causal = alone and _is_causal(self.keys, query.shape[2], layer.window, bool(layer.softcap))
        if causal and (long or not query.is_cpu):  # a CPU skips no work in a shorter causal run
            prefix = len(self.keys) - query.shape[2]
            return attend(layer, functional.pad(query, (0, 0, prefix, 0)), key, value, None)[:, :, prefix:]
        bias = mask_bias(self.distance(), layer.window, working_dtype(query)) if self.bias is None else self.bias
        self.bias = None if alone and long else bias  # those of a long run's pieces would add up to its square
        return attend(layer, query, key, value, bias)

    def distance(self) -> Tensor:
        """How far each key lies behind each query along the query's path; negative if it is not on it."""
        rows = []
        for path, count in zip(self.paths, self.counts, strict=True):
            along = torch.arange(len(path), device=path.device, dtype=torch.int32)
            place = torch.full_like(self.keys, len(path), dtype=torch.int32)
            place[torch.searchsorted(self.keys, path)] = along
            rows.append(along[-count:, None] - place)
        return torch.cat(rows)


def _is_causal(path: Tensor, count: int, window: int | None, capped: bool) -> bool:
    """Whether a run needs no mask, once it has blank queries for its prefix, which are no more than its own."""
    return not capped and len(path) <= min(2 * count, window or math.inf)


def _blocks(runs: list[_Run], window: int | None, capped: bool, most: int) -> list[Block]:
    """A run that needs a mask is cut into pieces of `most` nodes, and short neighbours share a block."""
    bundles: list[tuple[list[Tensor], list[int]]] = []
    for run in runs:
        for path, count in [run] if _is_causal(*run, window, capped) else _cut(*run, window, most):
            if not bundles or sum(bundles[-1][1]) + count > min(most, NODES):
                bundles.append(([], []))
            bundles[-1][0].append(path)
            bundles[-1][1].append(count)
    return [Block(paths, counts, torch.cat(paths).unique() if paths[1:] else paths[0]) for paths, counts in bundles]


def _cut(path: Tensor, count: int, window: int | None, most: int) -> Iterator[_Run]:
    """Shorter runs, each with the part of the path that it can see."""
    for start in range(len(path) - count, len(path), most):
        end = min(start + most, len(path))
        yield path[max(start + 1 - window, 0) if window else 0 : end], end - start

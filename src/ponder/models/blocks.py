"""A tree's attention on any device, as PyTorch's own on a block of nodes at a time."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ponder.models.attention import Layer, attend, mask_bias, working_dtype
from ponder.models.tree import Run

NODES = 256  # runs shorter than this share one masked call


class Blocks:
    def __init__(self, runs: list[Run], device: torch.device) -> None:
        self.blocks = bundle([(torch.tensor(path, device=device), count) for path, count in runs], NODES)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries = query.split([sum(block.counts) for block in self.blocks], dim=2)
        parts = [block.attend(layer, q, key, value) for block, q in zip(self.blocks, queries, strict=True)]
        return torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)  # laid out as the model wants it


@dataclass
class Block:
    """Consecutive runs of a tree, and the nodes that any of them can see."""

    paths: list[Tensor]
    counts: list[int]
    keys: Tensor
    biases: dict[int | None, Tensor] = field(default_factory=dict)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.window and layer.window >= max(map(len, self.paths)):
            layer = replace(layer, window=None)
        if query.requires_grad and (layer.softcap or len(self.keys) > query.shape[2] + NODES):
            # Capped scores, and each block's copy of a long prefix, are too large to keep for the backward pass.
            out: Tensor = checkpoint(self._attend, layer, query, key, value, use_reentrant=False)
            return out
        return self._attend(layer, query, key, value)

    def _attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = key.index_select(2, self.keys), value.index_select(2, self.keys)
        if layer.softcap or not query.is_cpu:  # a GPU's kernels for masks want a key head for each query head
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        prefix = len(self.keys) - query.shape[2]
        long = len(self.keys) > 2 * NODES or not query.is_cpu  # a CPU skips no work in a shorter causal run
        if long and len(self.paths) == 1 and prefix <= query.shape[2] and not (layer.window or layer.softcap):
            # A long run needs no quadratic mask: blank queries for its prefix make it plainly causal.
            query = functional.pad(query, (0, 0, prefix, 0))
            return attend(layer, query, key, value, None)[:, :, prefix:]
        if layer.window not in self.biases:
            self.biases[layer.window] = mask_bias(self.distance(), layer.window, working_dtype(query))
        return attend(layer, query, key, value, self.biases[layer.window])

    def distance(self) -> Tensor:
        """How far each key lies behind each query along the query's path; negative if it is not on it."""
        rows = []
        for path, count in zip(self.paths, self.counts, strict=True):
            along = torch.arange(len(path), device=path.device, dtype=torch.int32)
            place = torch.full_like(self.keys, len(path), dtype=torch.int32)
            place[torch.searchsorted(self.keys, path)] = along
            rows.append(along[-count:, None] - place)
        return torch.cat(rows)


def bundle(runs: list[tuple[Tensor, int]], most: int) -> list[Block]:
    """Neighbouring runs share a block while they add at most this many nodes."""
    bundles: list[tuple[list[Tensor], list[int]]] = []
    for path, count in runs:
        if not bundles or sum(bundles[-1][1]) + count > most:
            bundles.append(([], []))
        bundles[-1][0].append(path)
        bundles[-1][1].append(count)
    return [Block(paths, counts, torch.cat(paths).unique()) for paths, counts in bundles]

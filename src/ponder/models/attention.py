"""The attention function that ponder registers with transformers.

Stock modules project and rotate; a `Plan`, passed down as a keyword argument, says who attends to whom.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from ponder.models.tree import Tree

NAME = "ponder"
BLOCK = 256  # runs shorter than this share one masked call


@dataclass(frozen=True)
class Layer:
    index: int
    scale: float | None
    window: int | None
    softcap: float | None


class Plan(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Takes and returns [batch, heads, tokens, width]."""


def working_dtype(like: Tensor) -> torch.dtype:
    """What attention computes in, and the pool stores. A CPU's attention is several times slower in bfloat16."""
    return torch.promote_types(like.dtype, torch.float32) if like.is_cpu else like.dtype


def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    """softmax(cap(q·k * scale) + bias) · v. No bias means a causal mask, which the capped form cannot do."""
    if query.dtype != (dtype := working_dtype(query)):
        return attend(layer, query.to(dtype), key.to(dtype), value.to(dtype), bias).to(query.dtype)
    if layer.softcap is None or bias is None:
        return functional.scaled_dot_product_attention(
            query, key, value, bias, is_causal=bias is None, scale=layer.scale, enable_gqa=query.shape[1] > key.shape[1]
        )
    scores = query @ key.mT * (layer.scale or query.shape[-1] ** -0.5)
    scores = torch.tanh(scores / layer.softcap) * layer.softcap + bias
    return scores.softmax(-1, dtype=torch.promote_types(query.dtype, torch.float32)).to(query.dtype) @ value


def mask_bias(distance: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """Zero where a key lies from 0 to `window` - 1 places behind its query, and minus infinity elsewhere."""
    hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
    return torch.zeros_like(distance, dtype=dtype).masked_fill_(hidden, -torch.inf)


@dataclass
class _Block:
    """Consecutive runs of a tree, and the nodes that any of them can see."""

    paths: list[Tensor]
    counts: list[int]
    keys: Tensor
    biases: dict[int | None, Tensor] = field(default_factory=dict)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.window and layer.window >= max(map(len, self.paths)):
            layer = replace(layer, window=None)
        if query.requires_grad and (layer.softcap or len(self.keys) > query.shape[2] + BLOCK):
            # Capped scores, and each block's copy of a long prefix, are too large to keep for the backward pass.
            out: Tensor = checkpoint(self._attend, layer, query, key, value, use_reentrant=False)
            return out
        return self._attend(layer, query, key, value)

    def _attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = key.index_select(2, self.keys), value.index_select(2, self.keys)
        if layer.softcap or not query.is_cpu:  # a GPU's kernels for masks want a key head for each query head
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        prefix = len(self.keys) - query.shape[2]
        long = len(self.keys) > 2 * BLOCK or not query.is_cpu  # a CPU skips no work in a shorter causal run
        if long and len(self.paths) == 1 and prefix <= query.shape[2] and not (layer.window or layer.softcap):
            # A long run needs no quadratic mask: blank queries for its prefix make it plainly causal.
            query = functional.pad(query, (0, 0, prefix, 0))
            return attend(layer, query, key, value, None)[:, :, prefix:]
        if layer.window not in self.biases:
            self.biases[layer.window] = mask_bias(self._distance(), layer.window, working_dtype(query))
        return attend(layer, query, key, value, self.biases[layer.window])

    def _distance(self) -> Tensor:
        """How far each key lies behind each query along the query's path; negative if it is not on it."""
        rows = []
        for path, count in zip(self.paths, self.counts, strict=True):
            along = torch.arange(len(path), device=path.device, dtype=torch.int32)
            place = torch.full_like(self.keys, len(path), dtype=torch.int32)
            place[torch.searchsorted(self.keys, path)] = along
            rows.append(along[-count:, None] - place)
        return torch.cat(rows)


class TreePlan:
    """Each node attends to its ancestors. Work follows the sequences' lengths, not the tree's size squared."""

    def __init__(self, tree: Tree, device: torch.device, *, record: bool = False) -> None:
        self.recorded: list[Tensor] | None = [] if record else None  # for each layer [2, heads, nodes, width]
        bundles: list[list[tuple[int, int]]] = []
        for run in tree.runs:
            if not bundles or sum(count for _, count in bundles[-1]) + run[1] > BLOCK:
                bundles.append([])
            bundles[-1].append(run)
        self.blocks = []
        for bundle in bundles:
            paths = [torch.tensor(tree.paths[sequence], device=device) for sequence, _ in bundle]
            self.blocks.append(_Block(paths, [count for _, count in bundle], torch.cat(paths).unique()))

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.recorded is not None:
            self.recorded.append(torch.cat([key, value]))
        queries = query.split([sum(block.counts) for block in self.blocks], dim=2)
        parts = [block.attend(layer, q, key, value) for block, q in zip(self.blocks, queries, strict=True)]
        return torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)  # laid out as the model wants it


def _window(config: Any, index: int, passed: int | None) -> int | None:
    # The config comes first: stock masks are made from it, and some models never pass their window on.
    if kinds := getattr(config, "layer_types", None):
        return config.sliding_window if kinds[index] == "sliding_attention" else None
    return config.sliding_window if hasattr(type(config), "sliding_window") else passed


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **kwargs: Any
) -> tuple[Tensor, None]:
    if kwargs.get("s_aux") is not None:
        raise NotImplementedError("it has attention sinks")
    if attention_mask is not None or kwargs.get("position_bias") is not None:
        raise NotImplementedError("it adds a bias of its own to attention")
    if "plan" not in kwargs:
        raise NotImplementedError("it does not pass arguments on to attention")
    index: Any = module.layer_idx
    window = _window(module.config, index, kwargs.get("sliding_window"))
    layer = Layer(index, kwargs.get("scaling"), window or None, kwargs.get("softcap"))
    return kwargs["plan"].attend(layer, query, key, value).transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, _attention)

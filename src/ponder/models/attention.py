"""The attention function that ponder registers with transformers.

Stock modules project and rotate; a `Plan`, passed down as a keyword argument, says who attends to whom.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

NAME = "ponder"


@dataclass(frozen=True)
class Layer:
    index: int
    scale: float
    window: int | None
    softcap: float | None


class Plan(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Takes and returns [batch, heads, tokens, width]."""


def working_dtype(like: Tensor) -> torch.dtype:
    """What PyTorch's attention computes in. On a CPU it is several times slower in bfloat16."""
    return torch.promote_types(like.dtype, torch.float32) if like.is_cpu else like.dtype


def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    """softmax(cap(q·k * scale) + bias) · v. No bias means a causal mask, which the capped form cannot do."""
    if query.dtype != (dtype := working_dtype(query)):
        return attend(layer, query.to(dtype), key.to(dtype), value.to(dtype), bias).to(query.dtype)
    if layer.softcap is None or bias is None:
        return functional.scaled_dot_product_attention(
            query, key, value, bias, is_causal=bias is None, scale=layer.scale, enable_gqa=query.shape[1] > key.shape[1]
        )
    grouped = (*key.shape[:2], -1)  # heads that share keys go in as more queries, so that the keys are not copied
    scores = (query.reshape(*grouped, query.shape[3]) @ key.mT).view(*query.shape[:3], -1) * layer.scale
    scores = torch.tanh(scores / layer.softcap) * layer.softcap + bias
    weights = scores.softmax(-1, dtype=torch.promote_types(query.dtype, torch.float32)).to(query.dtype)
    return (weights.view(*grouped, key.shape[2]) @ value).view(query.shape)


def mask_bias(distance: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """Zero where a key lies from 0 to `window` - 1 places behind its query, and minus infinity elsewhere."""
    hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
    return torch.zeros_like(distance, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _window(config: Any, index: int, passed: int | None) -> int | None:
    # The config comes first: stock masks are made from it, and some models never pass their window on.
    if kinds := getattr(config, "layer_types", None):
        return config.sliding_window if kinds[index] == "sliding_attention" else None
    return config.sliding_window if hasattr(type(config), "sliding_window") else passed


def describe(module: Any, width: int, **passed: Any) -> Layer:
    """From an attention module, the width of its heads, and what it passes to its attention function."""
    window = _window(module.config, module.layer_idx, passed.get("sliding_window"))
    return Layer(module.layer_idx, float(passed.get("scaling") or width**-0.5), window or None, passed.get("softcap"))


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **kwargs: Any
) -> tuple[Tensor, None]:
    if kwargs.get("s_aux") is not None:
        raise NotImplementedError("it has attention sinks")
    if attention_mask is not None or kwargs.get("position_bias") is not None:
        raise NotImplementedError("it adds a bias of its own to attention")
    if "plan" not in kwargs:
        raise NotImplementedError("it does not pass arguments on to attention")
    layer = describe(module, query.shape[-1], **kwargs)
    return kwargs["plan"].attend(layer, query, key, value).transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, _attention)

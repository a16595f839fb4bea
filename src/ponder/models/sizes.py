"""A model's shape: its layers, and how many numbers one token takes up in memory."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def keys_and_values(config: Any) -> int:
    total = 0
    for layer in _layer_configs(config):
        heads = getattr(layer, "num_attention_heads", None) or 1
        total += 2 * (getattr(layer, "num_key_value_heads", None) or heads) * head_width(layer)
    return total


def activations(config: Any) -> int:
    """The most that a pass without gradients holds at once, from above: that is in an MLP, or in its chosen experts."""
    layer = _layer_configs(config)[-1]
    inner, chosen = (getattr(layer, name, None) for name in ("intermediate_size", "num_experts_per_tok"))
    inner = getattr(layer, "moe_intermediate_size", inner) if chosen else inner
    inner = inner if isinstance(inner, int) else 4 * layer.hidden_size
    return int((chosen or 1) * (4 * inner + 2 * layer.hidden_size) + 4 * layer.hidden_size)


def head_width(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", None) or 1
    return int(getattr(config, "head_dim", None) or config.hidden_size // heads)


def _layer_configs(config: Any) -> Sequence[Any]:
    differ = getattr(config, "is_heterogeneous", False)
    return [config.per_layer_config[index] if differ else config for index in range(config.num_hidden_layers)]

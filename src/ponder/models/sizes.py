"""A model's shape: its layers, and how many numbers one token takes up in KV memory."""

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


def head_width(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", None) or 1
    return int(getattr(config, "head_dim", None) or config.hidden_size // heads)


def _layer_configs(config: Any) -> Sequence[Any]:
    differ = getattr(config, "is_heterogeneous", False)
    return [config.per_layer_config[index] if differ else config for index in range(config.num_hidden_layers)]

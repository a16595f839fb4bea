"""Llama's attention and MLP, which Qwen and Mistral copy, in fewer operations.

A decoding step is bound more by the number of its operations than by their size.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ponder.models.attention import Layer, Plan, describe
from ponder.models.compiled import rows
from ponder.models.shortcuts import Forwards

# By name, since a short probe could miss what a look-alike does differently.
FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")

Product = Callable[[Tensor], Tensor]
Products = Callable[[Tensor], Sequence[Tensor]]  # of several linear layers with one input
Projection = Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]  # from states and angles to queries, keys and values
Join = Callable[..., Product | None]  # from such layers, to one product with their results side by side


def suits(model: Any) -> bool:
    return type(model.base_model).__name__.removesuffix("Model") in FAMILIES


def siblings(layer: Any) -> list[list[Any]]:
    """A decoder layer's linear layers, in four groups that each have one input."""
    heads, mlp = layer.self_attn, layer.mlp
    return [[heads.q_proj, heads.k_proj, heads.v_proj], [heads.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]


def layers(model: Any, join: Join = lambda *siblings: None) -> Forwards:
    """For a model that runs on ponder's attention. `join` may offer one product in place of several."""
    if not suits(model):
        return {}

    rotary = model.base_model.rotary_emb
    forwards: dict[nn.Module, Callable[..., Any]] = {rotary: partial(_angles, rotary)}
    for layer in model.base_model.layers:
        heads, mlp, (project, [mix], widen, [narrow]) = layer.self_attn, layer.mlp, siblings(layer)
        described = describe(heads, heads.head_dim, scaling=heads.scaling)
        forwards[heads] = partial(_attention, heads, described, _projection(heads, project, join(*project)))
        forwards[mlp] = partial(_mlp, mlp, model.config.hidden_act == "silu", _products(widen, join(*widen)))
        forwards |= {single: product for single in (mix, narrow) if (product := join(single))}
    return forwards


def _products(group: Sequence[Any], joined: Product | None) -> Products:
    if not joined:
        return partial(_apart, group)  # no closure, which would lead a copy of the model to the original's layers
    sizes = [layer.out_features for layer in group]
    return lambda x: joined(x).split_with_sizes(sizes, -1)


def _apart(group: Sequence[nn.Module], x: Tensor) -> list[Tensor]:
    return [layer(x) for layer in group]


def _projection(module: Any, group: Sequence[Any], joined: Product | None) -> Projection:
    if joined and "q_norm" not in module._modules:
        return partial(_rotated_together, module, joined, module.k_proj.out_features // module.head_dim)
    return partial(_rotated_apart, module, _products(group, joined))


def _rotated_apart(module: Any, products: Products, x: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
    query, key, value = [each.unflatten(-1, (-1, module.head_dim)) for each in products(x)]
    if "q_norm" in module._modules:
        query, key = module.q_norm(query), module.k_norm(key)
    return _rotate(query, cos, sin), _rotate(key, cos, sin), value


def _rotated_together(module: Any, joined: Product, keys: int, x: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
    """Queries and keys lie side by side, so one rotation does both."""
    both, value = joined(x).unflatten(-1, (-1, module.head_dim)).tensor_split([-keys], -2)
    return *_rotate(both, cos, sin).tensor_split([-keys], -2), value


def _angles(rotary: Any, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """Cosines and sines for all heads. The sines take the rotation's sign, once for all layers."""
    cos, sin = type(rotary).forward(rotary, *arguments, **options)
    first, second = sin.chunk(2, -1)
    return cos[:, :, None], torch.cat([-first, second], -1)[:, :, None]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if rows.suits(x):
        return rows.rotate(x, cos, sin)
    return (x * cos).addcmul_(x.roll(x.shape[-1] // 2, -1), sin)


def _attention(
    module: Any,
    layer: Layer,
    project: Projection,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    plan: Plan,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = project(hidden_states, *position_embeddings)
    out = plan.attend(layer, query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
    return module.o_proj(out.transpose(1, 2).flatten(2)), None


def _mlp(module: Any, silu: bool, products: Products, x: Tensor) -> Tensor:
    gate, up = products(x)
    out: Tensor = module.down_proj(rows.gated(gate, up) if silu and rows.suits(gate) else module.act_fn(gate) * up)
    return out

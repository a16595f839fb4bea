"""Llama's layers for a decoding step, as lists of kernel calls on fixed tensors.

The weights push Python out of the processor's caches at every layer, so the less of it runs, the better.
"""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ponder.models.attention import Layer, Plan, describe
from ponder.models.compiled.library import Call, bind
from ponder.models.compiled.products import Packed
from ponder.models.fused import Join, siblings
from ponder.models.shortcuts import Forwards
from ponder.models.stacks import Stacked

Compiled = Packed | Stacked


def forwards(backbone: Any, join: Join) -> Forwards:
    """For a backbone of fused.FAMILIES, if all of its products are compiled."""
    products: list[list[Any]] = [[join(*group) for group in siblings(layer)] for layer in backbone.layers]
    firsts = (each.first if isinstance(each, Stacked) else each for own in products for each in own)
    if backbone.config.hidden_act != "silu" or not all(isinstance(each, Packed) for each in firsts):
        return {}
    return {backbone: partial(_forward, backbone, lru_cache(1)(partial(_Chain, backbone, products)))}


def _forward(backbone: Any, chain: Callable[[int], "_Chain"], input_ids: Tensor, **given: Any) -> Any:
    if input_ids.shape[1] > 1:  # a prompt gains nothing, and its tensors are too large to keep
        return type(backbone).forward(backbone, input_ids=input_ids, **given)
    x = backbone.embed_tokens(input_ids)
    cos, sin = backbone.rotary_emb(x, given["position_ids"])
    return (backbone.norm(chain(len(x)).run(x, cos, sin, given["plan"])),)


class _Chain:
    """The calls before and after each layer's attention. All layers work in the same tensors."""

    def __init__(self, backbone: Any, products: list[list[Compiled]], count: int) -> None:
        config, first = backbone.config, backbone.layers[0]
        new: Callable[..., Tensor] = first.input_layernorm.weight.new_empty
        self.count, self.width, self.inner = count, first.self_attn.head_dim, config.intermediate_size
        counts = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        self.x, self.spare = (new(count, 1, config.hidden_size) for _ in range(2))
        self.cos, self.sin = new(2, count, 1, 1, self.width)
        self.joined = new(count, 1, sum(counts), self.width)
        self.parts = self.joined.split(counts, 2)
        self.query, self.key, self.value, self.attended = (new(self.parts[i].shape) for i in (0, 1, 2, 0))
        self.gates, self.gated = new(self.count, 2, self.inner), new(self.count, self.inner)
        self.room = cache(partial(new, count))  # for a stack's first product, by its width
        self.layers = [
            (
                list(self._before(layer, own[0])),
                describe(layer.self_attn, self.width, scaling=layer.self_attn.scaling),
                list(self._after(layer, *own[1:])),
            )
            for layer, own in zip(backbone.layers, products, strict=True)
        ]
        self.plan: Plan | None = None
        self.calls: list[Call] = []  # all of them, for that plan

    def run(self, x: Tensor, cos: Tensor, sin: Tensor, plan: Plan) -> Tensor:
        for fixed, given in (self.x, x), (self.cos, cos), (self.sin, sin):
            fixed.copy_(given)
        if plan is not self.plan:
            self.plan, self.calls = plan, []
            tensors = [each.transpose(1, 2) for each in (self.attended, self.query, self.key, self.value)]
            attention = getattr(plan, "bind", partial(_unbound, plan))
            for before, layer, after in self.layers:
                self.calls += [*before, attention(layer, *tensors), *after]
        for call in self.calls:
            call()
        return self.x

    def _before(self, layer: Any, project: Compiled) -> Iterator[Call]:
        yield _norm(self.spare, self.x, layer.input_layernorm)
        yield from self._product(project, self.joined, self.spare)
        for out, part, name in (self.query, self.parts[0], "q_norm"), (self.key, self.parts[1], "k_norm"):
            stride = self.joined[0, 0].numel()
            if norm := getattr(layer.self_attn, name, None):
                yield partial(out.copy_, part)
                part, stride = self.attended, out[0, 0].numel()  # which is not in use yet
                yield _norm(part, out, norm)
            sizes = self.count, out.shape[2], self.width
            yield bind("rows.rotate", out.dtype, out, part, stride, self.cos, self.sin, *sizes)
        yield partial(self.value.copy_, self.parts[2])

    def _after(self, layer: Any, mix: Compiled, up: Compiled, down: Compiled) -> Iterator[Call]:
        add, (gate, value), stride = partial(self.x.add_, self.spare), self.gates.unbind(1), 2 * self.inner
        yield from self._product(mix, self.spare, self.attended)
        yield add
        yield _norm(self.spare, self.x, layer.post_attention_layernorm)
        yield from self._product(up, self.gates, self.spare)
        yield bind("rows.gated", gate.dtype, self.gated, gate, stride, value, stride, self.count, self.inner)
        yield from self._product(down, self.spare, self.gated)
        yield add

    def _product(self, product: Compiled, out: Tensor, x: Tensor) -> list[Call]:
        if isinstance(product, Packed):
            return [product.bind(out, x)]
        assert isinstance(product.first, Packed)
        both = self.room(product.first.columns)
        second = partial(torch.addmm, *product.parts(both), product.second.T, out=out.view(self.count, -1))
        return [product.first.bind(both, x), second]


def _unbound(plan: Plan, layer: Layer, out: Tensor, *inputs: Tensor) -> Call:
    return lambda: out.copy_(plan.attend(layer, *inputs))


def _norm(out: Tensor, x: Tensor, norm: Any) -> Call:
    width = x.shape[-1]
    assert (norm.weight.dtype, norm.weight.shape) == (x.dtype, (width,))
    return bind("rows.norm", x.dtype, out, x, norm.weight, x.numel() // width, width, float(norm.variance_epsilon))

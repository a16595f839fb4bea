"""Keeping less for the backward pass, and making the rest again. The gradient is the same."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from ponder.core.fields import Recompute
from ponder.models.compiled import nibbles, products
from ponder.models.shortcuts import replaced
from ponder.models.sizes import layers

_aten = torch.ops.aten
COSTLY = [
    products.OPERATOR,
    nibbles.OPERATOR,
    _aten.mm.default,
    _aten.addmm.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._flash_attention_forward.default,
]


def recomputing(model: nn.Module, level: Recompute) -> AbstractContextManager[None]:
    """`cheap` keeps the results of matrix products and PyTorch's attention; `layers` only each layer's input."""
    contexts = partial(create_selective_checkpoint_contexts, _keeps) if level == "cheap" else noop_context_fn
    wrap = partial(partial, checkpoint, use_reentrant=False, preserve_rng_state=False, context_fn=contexts)
    return replaced({} if level == "none" else {layer: wrap(layer.forward) for layer in layers(model)})


def _keeps(ctx: Any, operator: Any, *arguments: Any, **options: Any) -> CheckpointPolicy:
    # An adapter adds its thin product to a whole one, which has been kept already. A bias has one dimension.
    adapts = operator is _aten.addmm.default and arguments[0].ndim == 2
    costly = operator in COSTLY or operator.name() == "bitsandbytes::gemm_4bit"  # which may not be installed
    return CheckpointPolicy.MUST_SAVE if costly and not adapts else CheckpointPolicy.PREFER_RECOMPUTE

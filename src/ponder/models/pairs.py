"""A model's own attention may hold a mask, or every head's scores, for each pair of a sequence's tokens."""

import torch
from torch import Tensor

from ponder.models import memory
from ponder.models.policy import Policy

TOKENS = 37  # which is no model's width, so a tensor's shape tells whether it is for pairs


def bytes_per_pair(policy: Policy, length: int) -> float:
    """At the peak of a pass over so many tokens, and of its backward pass if gradients are on."""
    windowed = length > (getattr(policy.config, "sliding_window", None) or length)
    mask = policy.tensor([[0] + [1] * (TOKENS - 1)]) if windowed else None  # padding takes a mask, as a window does
    embeddings = policy.core.get_input_embeddings()
    zero = embeddings.weight.new_zeros((), requires_grad=True)  # a backward pass to it leaves the weights alone

    def work() -> None:
        with embeddings.register_forward_hook(lambda module, inputs, out: out + zero):
            states = policy.run(policy.tensor([[0] * TOKENS]), attention_mask=mask)
        if states.requires_grad:
            torch.autograd.grad(states.sum(), zero, allow_unused=True)

    return memory.peak_of(work, _is_for_pairs) / TOKENS**2


def _is_for_pairs(tensor: Tensor) -> bool:
    return tensor.shape[-2:] in ((TOKENS, TOKENS), (TOKENS, TOKENS + 1))  # the latter with a sink

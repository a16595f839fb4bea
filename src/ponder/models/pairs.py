"""A model's own attention may hold a mask, or every head's scores, for each pair of a sequence's tokens."""

from functools import partial

import torch
from torch import Tensor

from ponder.models import memory
from ponder.models.policy import Policy

TOKENS = 257  # more than a recurrent layer's chunk, and no model's width: so a tensor's shape tells if it is for pairs


def is_for_pairs(length: int, tensor: Tensor) -> bool:
    return sum(size in (length, length + 1) for size in tensor.shape) > 1  # one more is for a sink


def kept(policy: Policy, longest: int) -> float:
    """Bytes for each pair that the backward pass of a sequence this long is left with."""
    length = _length(policy)
    return memory.kept_by(partial(_states, policy, longest), partial(is_for_pairs, length)) / length**2


def at_peak(policy: Policy, longest: int) -> float:
    """Bytes for each pair at the peak of a pass, and of its backward pass if gradients are on."""
    length, embeddings = _length(policy), policy.core.get_input_embeddings()
    zero = embeddings.weight.new_zeros((), requires_grad=True)  # a backward pass to it leaves the weights alone

    def work() -> None:
        with embeddings.register_forward_hook(lambda module, inputs, out: out + zero):
            states = _states(policy, longest)
        if states.requires_grad:
            torch.autograd.grad(states.sum(), zero, allow_unused=True)

    return memory.peak_of(work, partial(is_for_pairs, length)) / length**2


def _length(policy: Policy) -> int:
    return min(TOKENS, policy.context or TOKENS)


def _states(policy: Policy, longest: int) -> Tensor:
    """A window that the longest sequence passes takes a mask. In this shorter one, padding does."""
    windowed = longest > (getattr(policy.config, "sliding_window", None) or longest)
    mask = policy.tensor([[0] + [1] * (_length(policy) - 1)])
    return policy.run(torch.zeros_like(mask), attention_mask=mask if windowed else None)

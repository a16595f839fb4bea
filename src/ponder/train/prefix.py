"""A long prefix that several batches share is computed once, forwards before them and backwards after them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ponder.models.policy import Policy


@contextmanager
def carried(policy: Policy, tokens: list[int]) -> Iterator[Sequence[Tensor]]:
    """Each layer's keys and values. The gradient that they gather meanwhile goes on to the weights at the end."""
    made = policy.keys_and_values(tokens) if tokens else []
    past = [each.detach().requires_grad_(each.requires_grad) for each in made]
    for each in past:
        each.grad_dtype = torch.promote_types(each.dtype, torch.float32)  # it may be a sum of hundreds
    yield past
    if reached := [index for index, each in enumerate(past) if each.grad is not None]:
        torch.autograd.backward([made[index] for index in reached], [past[index].grad for index in reached])

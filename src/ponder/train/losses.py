"""GRPO's equations, as in DeepSeekMath (section 4)."""

from collections.abc import Sequence
from statistics import fmean, stdev

import torch
from torch import Tensor

STD_FLOOR = 1e-4
MAX_EXPONENT = 20.0  # far past any healthy value, and its square still fits in float32


def teaches(rewards: Sequence[float | None]) -> bool:
    return len(set(rewards) - {None}) > 1


def advantages(rewards: Sequence[float | None]) -> list[float]:
    """A = (R - mean) / (std + δ), over the rewards that are known. Equal rewards give exactly zero."""
    if not teaches(rewards):
        return [0.0] * len(rewards)
    known = [reward for reward in rewards if reward is not None]
    centre, spread = fmean(known), stdev(known) + STD_FLOOR
    return [0.0 if reward is None else (reward - centre) / spread for reward in rewards]


def clipped_surrogate(log_probs: Tensor, old: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """-min(r·A, clip(r, 1 - ε, 1 + ε)·A), where r = π / π_old."""
    ratio = (log_probs - old).clamp(max=MAX_EXPONENT).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def kl_estimate(log_probs: Tensor, reference: Tensor) -> Tensor:
    """exp(d) - d - 1, where d = log π_ref - log π."""
    d = (reference - log_probs).clamp(max=MAX_EXPONENT)
    return d.expm1() - d

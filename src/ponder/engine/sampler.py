"""Drawing tokens so that each depends on its trace's seed and its place, and on nothing else in the batch."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_LOW_32 = 0xFFFFFFFF


def draw(log_probs: Tensor, rows: Tensor, seeds: Tensor, places: Tensor) -> Tensor:
    """For each seed, a token from its row of `log_probs`.

    Gumbel-max in two levels: first a block of the vocabulary, then a token in it. Unlike an inverse CDF it is
    hardly ever moved by rounding in the logits, and it takes 2√V random numbers in place of V.
    """
    side = math.isqrt(log_probs.shape[-1] - 1) + 1
    blocks = functional.pad(log_probs.exp(), (0, side * side - log_probs.shape[-1])).view(-1, side, side)
    noise = _exponential(seeds, places, 2 * side)
    block = (blocks.sum(-1)[rows] / noise[:, :side]).argmax(-1)
    return block * side + (blocks[rows, block] / noise[:, side:]).argmax(-1)


def confidence(logits: Tensor) -> Tensor:
    """DeepConf's: minus the mean log-probability of the 20 likeliest tokens. It is high where the model is sure."""
    return logits.logsumexp(-1) - logits.topk(min(20, logits.shape[-1])).values.mean(-1)


def _exponential(seeds: Tensor, places: Tensor, count: int) -> Tensor:
    """Exp(1) numbers from a hash of (seed, place, index): the same on every device, with no generator."""
    low = _mix((seeds & _LOW_32) ^ _mix(places + 1))
    high = _mix((seeds >> 32) & _LOW_32 ^ low)
    bits = _mix(_mix(low[:, None] ^ _mix(torch.arange(1, count + 1, device=seeds.device))) ^ high[:, None])
    uniform = ((bits >> 9) + 0.5) / 2**23  # strictly inside (0, 1), and exact in float32
    return -uniform.log()


def _mix(x: Tensor) -> Tensor:
    """Scramble 32 bits. The multipliers are odd, and small enough that int64 never overflows."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _LOW_32
    x = (x ^ (x >> 15)) * 0x735A2D97 & _LOW_32
    return x ^ (x >> 15)

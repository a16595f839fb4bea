"""Drawing tokens so that each depends on its trace's seed and its place, and on nothing else in the batch."""

import math
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

_LOW_32 = 0xFFFFFFFF
_Bits = TypeVar("_Bits", int, Tensor)


def key(seed: int, place: int) -> tuple[int, int]:
    """The two words that decide a draw. The host works them out, since a GPU would take a launch for each operation."""
    low = _mix((seed & _LOW_32) ^ _mix(place + 1))
    return low, _mix((seed >> 32) & _LOW_32 ^ low)


def draw(log_probs: Tensor, rows: Tensor, keys: Tensor) -> Tensor:
    """For each key, a token from its row of `log_probs`.

    Gumbel-max in two levels: first a block of the vocabulary, then a token in it. Unlike an inverse CDF it is
    hardly ever moved by rounding in the logits, and it takes 2√V random numbers in place of V.
    """
    side = math.isqrt(log_probs.shape[-1] - 1) + 1
    chances = log_probs.new_empty(len(log_probs), side * side)
    torch.exp(log_probs, out=chances[:, : log_probs.shape[-1]])
    chances[:, log_probs.shape[-1] :] = 0
    blocks = chances.view(-1, side, side)
    noise = _exponential(keys, 2 * side)
    block = (blocks.sum(-1)[rows] / noise[:, :side]).argmax(-1)
    return block * side + (blocks[rows, block] / noise[:, side:]).argmax(-1)


def confidence(logits: Tensor) -> Tensor:
    """DeepConf's: minus the mean log-probability of the 20 likeliest tokens. It is high where the model is sure."""
    return logits.logsumexp(-1) - logits.topk(min(20, logits.shape[-1])).values.mean(-1)


def _exponential(keys: Tensor, count: int) -> Tensor:
    """Exp(1) numbers from a hash of (key, index): the same on every device, with no generator."""
    bits = _mix(_mix(keys[:, :1] ^ _indices(count, keys.device)) ^ keys[:, 1:])
    uniform = ((bits >> 9).float() + 0.5) / 2**23  # strictly inside (0, 1), and exact in float32
    return -uniform.log()


@cache
def _indices(count: int, device: torch.device) -> Tensor:
    return _mix(torch.arange(1, count + 1)).to(device)


def _mix(x: _Bits) -> _Bits:
    """Scramble 32 bits. The multipliers are odd, and small enough that int64 never overflows."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _LOW_32
    x = (x ^ (x >> 15)) * 0x735A2D97 & _LOW_32
    return x ^ (x >> 15)

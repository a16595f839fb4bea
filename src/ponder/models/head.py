"""From hidden states to the distribution over next tokens. The sampler and the trainer share both steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ponder.core.records import Sampling
from ponder.models.compiled import rows

FLAT_PARTS = 8  # sorting a whole row takes about 8 times its size, so only this share of the rows goes at a time


@dataclass(frozen=True)
class Head:
    """What a causal model does after its backbone, apart from it, so that it can run on a few rows at a time."""

    project: Callable[[Tensor], Tensor]
    scale: float = 1.0
    softcap: float | None = None
    dtype: torch.dtype | None = None  # that the states are rounded to: Mamba's come in float32

    def __call__(self, states: Tensor) -> Tensor:
        return self._finish(self.project(states.to(dtype=self.dtype)))

    def chosen(self, states: Tensor, tokens: Tensor, sampling: Sampling) -> Tensor:
        """The log-probability of one token in each row. Its gradient can be taken once."""
        logits = self.project(states.to(dtype=self.dtype))
        if rows.suits(logits) and not (self.softcap or sampling.top_k or sampling.top_p < 1):
            return rows.chosen_log_probs(logits, tokens, self.scale / (sampling.temperature or 1))
        logits = self._finish(logits)
        values: Tensor = _Chosen.apply(logits, tokens[:, None], sampling)  # type: ignore[no-untyped-call]
        return values

    def _finish(self, logits: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


def candidate_heads(model: Any) -> Iterator[Head]:
    """The heads that the config allows. It does not say whether a scale multiplies or divides."""
    config = model.config.get_text_config()
    names = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
    scales = [scale for name in names if (scale := getattr(config, name, None))]
    names = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap", "softcap")
    caps = [cap for name in names if (cap := getattr(config, name, None))]
    scales += [*(1 / scale for scale in scales), 1.0]
    for dtype, scale, softcap in product([None, model.dtype], scales, [*caps, None]):
        yield Head(model.get_output_embeddings(), scale, softcap, dtype)


def log_probs(logits: Tensor, sampling: Sampling, keep: Tensor | None = None) -> Tensor:
    """Log-probabilities after temperature, top-k and top-p.

    `keep` names a token in each row that the filters spare: one that was drawn stays possible, though
    rounding or an update has since pushed it over the edge.
    """
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    if sampling.top_k or sampling.top_p < 1:
        dropped = logits < _least_kept(logits.detach(), sampling)
        if keep is not None:
            dropped.scatter_(-1, keep[:, None], False)
        logits = logits.masked_fill(dropped, -torch.inf)
    return logits.log_softmax(-1)


def _least_kept(logits: Tensor, sampling: Sampling) -> Tensor:
    top = _largest(logits, sampling.top_k) if sampling.top_k else logits
    return _edge(top, sampling.top_p, parts=FLAT_PARTS) if sampling.top_p < 1 else top[:, -1:]


def _largest(logits: Tensor, count: int) -> Tensor:
    return logits.topk(min(count, logits.shape[-1])).values


def _edge(logits: Tensor, share: float, count: int = 256, parts: int = 1) -> Tensor:
    """The least of the fewest logits that hold this share of the probability. Most rows need only a few sorted."""
    top = _largest(logits, count)
    held = (top - top[:, :1]).exp().cumsum(-1) * logits.softmax(-1).amax(-1, True)
    place = (held < share).sum(-1, True)
    edge = top.gather(-1, place.clamp(max=top.shape[-1] - 1))
    if count < logits.shape[-1] and len(flat := (place[:, 0] == count).nonzero()[:, 0]):
        for some in flat.split(-(-len(logits) // parts)):
            edge[some] = _edge(logits[some], share, 16 * count)
    return edge


class _Chosen(torch.autograd.Function):
    """The gradient is (one-hot - probabilities) / temperature, made in place where autograd takes three copies."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, sampling: Sampling) -> Tensor:
        distribution = log_probs(logits, sampling, tokens[:, 0])
        ctx.save_for_backward(distribution, tokens)
        ctx.temperature = sampling.temperature or 1
        return distribution.gather(1, tokens)[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        distribution, tokens = ctx.saved_tensors
        slope = gradient[:, None] / ctx.temperature
        return distribution.exp_().mul_(-slope).scatter_add_(1, tokens, slope), None, None

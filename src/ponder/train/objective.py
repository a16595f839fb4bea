"""GRPO's loss over one rollout."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ponder.core.records import Group
from ponder.core.run import Row
from ponder.train.batch import Example
from ponder.train.losses import advantages, clipped_surrogate, kl_estimate
from ponder.train.passes import Passes
from ponder.train.reference import Reference


class GrpoObjective:
    """loss = mean over replies of the mean over their tokens of (clipped surrogate + β·KL)"""

    def __init__(
        self, groups: Sequence[Group], passes: Passes, *, clip: float, kl: float, mask_truncated: bool = False
    ) -> None:
        self.passes, self.clip, self.kl = passes, clip, kl
        counted = [
            (trace, advantage)
            for group in groups
            for trace, score, advantage in zip(
                group.traces, group.scores, advantages([score.reward for score in group.scores]), strict=True
            )
            if score.reward is not None and not all(trace.forced)
            if not (mask_truncated and trace.stop == "length")
        ]
        self.teaching = sum(advantage != 0 for _, advantage in counted)
        # Without KL, a reply with no advantage has no gradient. It counts in the mean, but is never run.
        needed = [(trace, advantage) for trace, advantage in counted if advantage or kl]
        self.examples = [Example(trace.prompt, trace.tokens, trace.forced) for trace, _ in needed]
        if not needed:
            return
        self.advantage = passes.per_token(self.examples, [advantage for _, advantage in needed])
        self.weight = passes.per_token(self.examples, [1 / len(counted) / len(e.scored) for e in self.examples])
        self.sampled = self.weight.new_tensor(
            [value for t, _ in needed for value, forced in zip(t.logprobs, t.forced, strict=True) if not forced]
        )
        self.old: Tensor | None = None
        self.reference: Tensor | None = None

    def compare_with(self, reference: Reference, tick: Callable[[], None]) -> None:
        with reference.swapped_in():
            self.reference = self.passes.run(self.examples, tick=tick)

    def backward(self, tick: Callable[[], None] = lambda: None) -> Row:
        """Add the loss's gradient to the weights', and describe it."""
        log_probs = self.passes.run(self.examples, self._loss, tick)
        # The first pass runs the policy that sampled, so it gives π_old at no cost.
        self.old = log_probs if self.old is None else self.old
        ratio = (log_probs - self.old).exp()
        clipped = ((ratio - 1) * self.advantage.sign() > self.clip).float()
        return {
            "loss": _finite(self._loss(log_probs, slice(None))),
            "kl": None if self.reference is None else _finite(kl_estimate(log_probs, self.reference).mean()),
            "clipped": _finite(clipped.mean()),
            "sampler_gap": _finite((self.old - self.sampled).abs().mean()),
        }

    def _loss(self, log_probs: Tensor, places: Tensor | slice) -> Tensor:
        old = log_probs.detach() if self.old is None else self.old[places]
        losses = clipped_surrogate(log_probs, old, self.advantage[places], self.clip)
        if self.reference is not None:
            losses = losses + self.kl * kl_estimate(log_probs, self.reference[places])
        return (losses * self.weight[places]).sum()


def _finite(value: Tensor) -> float | None:
    return float(value) if value.isfinite() else None

"""Forward and backward passes over examples, which never hold more than a chunk of logits."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ponder.core.records import Sampling
from ponder.models.head import log_probs
from ponder.models.policy import Policy
from ponder.train.batch import Example, pack

CHUNK_LOGITS = 2**24  # numbers in one chunk; a GPU takes 8 times as many

# Takes log-probabilities, and the place of each among all scored tokens. Returns their share of the loss.
Objective = Callable[[Tensor, Tensor], Tensor]


class Passes:
    """Results are flat: one value for each scored token, example after example."""

    def __init__(self, policy: Policy, sampling: Sampling, batch_tokens: int) -> None:
        self.policy, self.sampling, self.batch_tokens = policy, sampling, batch_tokens
        vocabulary = policy.sample.logits[0].shape[-1]
        self.chunk = max(1, CHUNK_LOGITS * (8 if policy.device.type == "cuda" else 1) // vocabulary)
        self.dtype = torch.promote_types(policy.core.dtype, torch.float32)

    def run(
        self,
        examples: Sequence[Example],
        objective: Objective | None = None,
        tick: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """The log-probabilities. Given an objective, its gradient is added to the weights' on the way."""
        starts = [0, *accumulate(len(example.scored) for example in examples)]
        result = torch.zeros(starts[-1], device=self.policy.device, dtype=self.dtype)
        for batch in pack(examples, self.batch_tokens, self.policy):
            tick()
            if places := [place for index in batch for place in range(starts[index], starts[index + 1])]:
                with torch.set_grad_enabled(objective is not None):
                    self._batch([examples[i] for i in batch], self.policy.tensor(places), objective, result, tick)
        return result

    def per_token(self, examples: Sequence[Example], values: Sequence[float]) -> Tensor:
        """A value for each example, repeated for each of its scored tokens."""
        counts = self.policy.tensor([len(example.scored) for example in examples])
        return torch.tensor(values, device=self.policy.device, dtype=self.dtype).repeat_interleave(counts)

    def rehearse(self, length: int) -> None:
        """Run the largest batch that training can meet, so that lack of memory shows now and not hours in."""
        rows = range(max(1, self.batch_tokens // (length + 1)))
        self.run([Example([row % 100], [row // 100 % 100] * length) for row in rows], lambda values, _: values.sum())

    def _batch(
        self,
        examples: list[Example],
        places: Tensor,
        objective: Objective | None,
        result: Tensor,
        tick: Callable[[], None],
    ) -> None:
        states, rows = self.policy.states([example.tokens[:-1] for example in examples])
        # A prediction is a row of states and the token after it. Replies that start alike share predictions.
        numbers: dict[tuple[int, int], int] = {}
        prediction_of = self.policy.tensor(
            [
                numbers.setdefault((row[len(example.prompt) + place - 1], example.completion[place]), len(numbers))
                for example, row in zip(examples, rows, strict=True)
                for place in example.scored
            ]
        )
        sources, targets = self.policy.tensor(list(numbers)).T
        inputs = states.index_select(0, sources)

        # The graph is cut above the backbone: each chunk's logits are made, differentiated and dropped.
        gradients = []
        for start in range(0, len(numbers), self.chunk):
            tick()
            chunk = inputs[start : start + self.chunk].detach().requires_grad_(objective is not None)
            wanted = targets[start : start + self.chunk]
            values = log_probs(self.policy.head(chunk), self.sampling, wanted).gather(1, wanted[:, None])[:, 0]
            inside = (prediction_of >= start) & (prediction_of < start + self.chunk)
            values = values.index_select(0, prediction_of[inside] - start)
            result[places[inside]] = values.detach()
            if objective:
                objective(values, places[inside]).backward()
                gradients.append(chunk.grad)
        if objective:
            inputs.backward(torch.cat(gradients))  # type: ignore[arg-type]

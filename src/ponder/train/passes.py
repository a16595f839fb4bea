"""Forward and backward passes over examples, which never hold more than a chunk of logits."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from ponder.core import team
from ponder.core.events import log
from ponder.core.interrupts import Tick
from ponder.core.records import Sampling
from ponder.models import memory
from ponder.models.policy import Policy
from ponder.models.recompute import recomputing
from ponder.train import prefixes
from ponder.train.batch import Example, deal, pack
from ponder.train.batching import Batching

HEAD_SHARE = 4  # logits are made for one in this many of a batch's tokens at a time
MOST_ROWS = 1024  # in a chunk of logits, which is enough to keep a GPU busy

# Takes log-probabilities, and the place of each among all scored tokens. Returns their share of the loss.
Objective = Callable[[Tensor, Tensor], Tensor]


class Batch(NamedTuple):
    examples: list[Example]
    places: list[int]
    batching: Batching


class Passes:
    """Results are flat: one value for each scored token, example after example."""

    def __init__(
        self, policy: Policy, sampling: Sampling, batching: Batching, discard: Callable[[], None] | None = None
    ) -> None:
        """`discard` drops the gradient, wherever it is being summed."""
        self.policy, self.sampling, self.batching = policy, sampling, batching
        self.discard = discard or policy.model.zero_grad
        self.dtype = torch.promote_types(policy.core.dtype, torch.float32)

    def run(
        self,
        examples: Sequence[Example],
        objective: Objective | None = None,
        tick: Tick = lambda: None,
    ) -> Tensor:
        """The log-probabilities. Given an objective, its gradient is made on the way; there must be none before.

        Every rank is given all of the examples, and gets all of the results. It computes its own share.
        """
        examples = [part for example in examples for part in example.cut(self.policy.switch)]
        starts = [0, *accumulate(len(example.scored) for example in examples)]
        result = torch.zeros(starts[-1], device=self.policy.device, dtype=self.dtype)
        own = [index for index in deal(examples, team.size())[team.rank()] if starts[index] < starts[index + 1]]

        def batches() -> list[Batch]:
            packed = [
                ([part[i] for i in batch], batching)
                for batching, part in self.batching.parts(examples, own, shared=not self.policy.fallback).items()
                for batch in pack([examples[i] for i in part], batching.tokens, self.policy, self._long(batching))
            ]
            return [
                Batch([examples[i] for i in each], [p for i in each for p in range(*starts[i : i + 2])], batching)
                for each, batching in packed
            ]

        (self._in_step if self.policy.sharded else self._apart)(batches, objective, result, tick)
        if team.size() > 1:
            dist.all_reduce(result)
        return result

    def predict(self, states: Tensor, tokens: Tensor) -> Tensor:
        return self.policy.head.chosen(states, tokens, self.sampling)

    def per_token(self, examples: Sequence[Example], values: Sequence[float]) -> Tensor:
        """A value for each example, repeated for each of its scored tokens."""
        counts = self.policy.tensor([len(example.scored) for example in examples])
        return torch.tensor(values, device=self.policy.device, dtype=self.dtype).repeat_interleave(counts)

    def rehearse(self, length: int) -> None:
        """Run the largest batches that training can meet, so that lack of memory shows now and not hours in."""
        kinds = self.policy.sample.vocabulary
        for longest in [length + 1] + [self.batching.above] * (1 < self.batching.above <= length):
            lengths = self.batching.fullest(longest, bool(self.policy.fallback)) * team.size()
            examples = [Example([row % kinds], [row // kinds % kinds] * (each - 1)) for row, each in enumerate(lengths)]
            self.run(examples, lambda values, _: values.sum())
            self.discard()

    def _long(self, batching: Batching) -> float:
        return prefixes.shortest(self.policy, batching.tokens, batching.recompute)

    @team.apart()
    def _apart(
        self, batches: Callable[[], list[Batch]], objective: Objective | None, result: Tensor, tick: Tick
    ) -> None:
        while True:
            work = batches()
            try:
                for batching, alike in groupby(work, key=lambda batch: batch.batching):
                    rest = iter(part := list(alike))
                    for prefix, count in prefixes.find([batch.examples for batch in part], self._long(batching)):
                        self._run(list(islice(rest, count)), objective, result, tick, prefix)
                return
            except RuntimeError as error:
                longest = max(len(each.tokens) for batch in work for each in batch.examples)
                if not (memory.is_exhausted(error) and (smaller := self.batching.smaller(batching, longest))):
                    raise
            self.batching = smaller
            self.discard()  # the batch that failed may have added part of its share
            log.warning("Memory ran out, so the pass starts again with %s.", smaller)

    def _in_step(
        self, batches: Callable[[], list[Batch]], objective: Objective | None, result: Tensor, tick: Tick
    ) -> None:
        """A batch needs every rank's shards, so a rank that has run out of work runs one token that teaches nothing."""
        work, idle = batches(), Batch([Example([0], [0])], [0], self.batching)
        try:
            for number in range(max(team.gather(len(work)))):
                with team.apart():
                    tick()
                if number < len(work):
                    self._run([work[number]], objective, result)
                else:
                    self._run([idle], objective and (lambda values, _: 0 * values.sum()), result.new_zeros(1))
        finally:
            self.policy.rest()

    def _run(
        self,
        work: list[Batch],
        objective: Objective | None,
        result: Tensor,
        tick: Tick = lambda: None,
        prefix: Sequence[int] = (),
    ) -> None:
        with (
            torch.set_grad_enabled(objective is not None),
            recomputing(self.policy.model, work[0].batching.recompute if objective else "none"),
            prefixes.carried(self.policy, list(prefix)) as past,
        ):
            for batch in work:
                tick()
                rests = [replace(example, prompt=example.prompt[len(prefix) :]) for example in batch.examples]
                self._batch(batch._replace(examples=rests), past, objective, result, tick)

    def _batch(
        self, batch: Batch, past: Sequence[Tensor], objective: Objective | None, result: Tensor, tick: Tick
    ) -> None:
        examples = batch.examples
        states, rows = self.policy.states([example.tokens[:-1] for example in examples], past)
        # A prediction is a row of states and the token after it. Replies that start alike share predictions.
        numbers: dict[tuple[int, int], int] = {}
        made = [
            numbers.setdefault((row[len(example.prompt) + place - 1], example.completion[place]), len(numbers))
            for example, row in zip(examples, rows, strict=True)
            for place in example.scored
        ]
        # Sorted, so that the host knows each chunk's tokens without waiting for a GPU.
        order = sorted(range(len(made)), key=made.__getitem__)
        made = [made[index] for index in order]
        prediction_of, places = self.policy.tensor(made), self.policy.tensor([batch.places[index] for index in order])
        sources, targets = self.policy.tensor(list(numbers)).T
        inputs = states.index_select(0, sources)

        # The graph is cut above the backbone: each chunk's logits are made, differentiated and dropped.
        rows_at_once = max(1, min(batch.batching.tokens // HEAD_SHARE, MOST_ROWS))
        gradients = []
        for start in range(0, len(numbers), rows_at_once):
            tick()
            end = start + rows_at_once
            chunk = inputs[start:end].detach().requires_grad_(objective is not None)
            inside = slice(bisect_left(made, start), bisect_left(made, end))
            values = self.predict(chunk, targets[start:end])
            values = values.index_select(0, prediction_of[inside] - start)
            result[places[inside]] = values.detach()
            if objective:
                objective(values, places[inside]).backward()
                gradients.append(chunk.grad)
        if objective:
            inputs.backward(torch.cat(gradients))  # type: ignore[arg-type]

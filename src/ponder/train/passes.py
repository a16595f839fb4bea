"""Forward and backward passes over examples, which never hold more than a chunk of logits."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, islice

import torch
from torch import Tensor
from torch import distributed as dist

from ponder.core import team
from ponder.core.events import log
from ponder.core.fields import Recompute
from ponder.core.interrupts import Tick
from ponder.core.records import Sampling
from ponder.models import memory
from ponder.models.policy import Policy
from ponder.models.recompute import recomputing
from ponder.train import prefixes
from ponder.train.batch import Example, deal, pack

HEAD_SHARE = 4  # logits are made for one in this many of a batch's tokens at a time
MOST_ROWS = 1024  # in a chunk of logits, which is enough to keep a GPU busy

# Takes log-probabilities, and the place of each among all scored tokens. Returns their share of the loss.
Objective = Callable[[Tensor, Tensor], Tensor]
Batch = tuple[list[Example], list[int]]  # with those places


class Passes:
    """Results are flat: one value for each scored token, example after example."""

    def __init__(
        self,
        policy: Policy,
        sampling: Sampling,
        batch_tokens: int,
        recompute: Recompute = "none",
        discard: Callable[[], None] | None = None,
    ) -> None:
        """`discard` drops the gradient, wherever it is being summed."""
        self.policy, self.sampling, self.batch_tokens, self.recompute = policy, sampling, batch_tokens, recompute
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
        starts = [0, *accumulate(len(example.scored) for example in examples)]
        result = torch.zeros(starts[-1], device=self.policy.device, dtype=self.dtype)
        own = [index for index in deal(examples, team.size())[team.rank()] if starts[index] < starts[index + 1]]

        def batches() -> list[Batch]:
            places = pack([examples[i] for i in own], self.batch_tokens, self.policy, self._long)
            packed = [[own[i] for i in batch] for batch in places]
            return [
                ([examples[i] for i in each], [p for i in each for p in range(*starts[i : i + 2])]) for each in packed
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
        """Run the largest batch that training can meet, so that lack of memory shows now and not hours in."""
        count, rest = divmod(max(self.batch_tokens, length + 1), length + 1)
        # A padded batch has no room for the rest, and is fullest with one more row.
        more = [self.batch_tokens // (count + 1) - 1] * (count + 1) if self.policy.fallback else [rest - 1]
        lengths = ([length] * count + more * (rest > 1)) * team.size()
        kinds = self.policy.sample.vocabulary
        examples = [Example([row % kinds], [row // kinds % kinds] * each) for row, each in enumerate(lengths)]
        self.run(examples, lambda values, _: values.sum())

    @property
    def _long(self) -> float:
        return prefixes.shortest(self.policy, self.batch_tokens, self.recompute)

    def _shrink(self, longest: int) -> bool:
        """Take the next step down in memory, if there is one. Below `longest`, only the chunks of logits shrink."""
        if self.batch_tokens <= longest and self.recompute != "layers":
            self.recompute = "layers"
        elif self.batch_tokens > min(longest, 64):
            self.batch_tokens //= 2
        else:
            return False
        return True

    @team.apart()
    def _apart(
        self, batches: Callable[[], list[Batch]], objective: Objective | None, result: Tensor, tick: Tick
    ) -> None:
        while True:
            work = batches()
            try:
                rest = iter(work)
                for prefix, count in prefixes.find([examples for examples, _ in work], self._long):
                    self._run(list(islice(rest, count)), objective, result, tick, prefix)
                return
            except RuntimeError as error:
                longest = max(len(each.tokens) for examples, _ in work for each in examples)
                if not (memory.is_exhausted(error) and self._shrink(longest)):
                    raise
            self.discard()  # the batch that failed may have added part of its share
            log.warning(
                "Memory ran out, so the pass starts again with --batch-tokens %d --recompute %s.",
                self.batch_tokens,
                self.recompute,
            )

    def _in_step(
        self, batches: Callable[[], list[Batch]], objective: Objective | None, result: Tensor, tick: Tick
    ) -> None:
        """A batch needs every rank's shards, so a rank that has run out of work runs one token that teaches nothing."""
        work, idle = batches(), ([Example([0], [0])], [0])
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
            recomputing(self.policy.model, self.recompute if objective else "none"),
            prefixes.carried(self.policy, list(prefix)) as past,
        ):
            for examples, places in work:
                tick()
                rests = [replace(example, prompt=example.prompt[len(prefix) :]) for example in examples]
                self._batch(rests, past, self.policy.tensor(places), objective, result, tick)

    def _batch(
        self,
        examples: list[Example],
        past: Sequence[Tensor],
        places: Tensor,
        objective: Objective | None,
        result: Tensor,
        tick: Tick,
    ) -> None:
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
        prediction_of, places = self.policy.tensor(made), places[self.policy.tensor(order)]
        sources, targets = self.policy.tensor(list(numbers)).T
        inputs = states.index_select(0, sources)

        # The graph is cut above the backbone: each chunk's logits are made, differentiated and dropped.
        rows_at_once = max(1, min(self.batch_tokens // HEAD_SHARE, MOST_ROWS))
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

"""The fast decoder: keys and values in one bounded pool, with a slot for each running row."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate, zip_longest

import torch
from torch import Tensor

from ponder.engine.decoder import Decoder
from ponder.engine.room import LARGEST_PIECE
from ponder.models.attention import Layer, Plan, attend, mask_bias, working_dtype
from ponder.models.policy import Policy
from ponder.models.tree import merge, shared_length
from ponder.models.tree_plan import TreePlan

CALL_BYTES = 2e6, 5e7  # of keys and values, which take about as long to read as a call: on a CPU, and elsewhere


class PooledDecoder(Decoder):
    """Row i lives in slot i, so attention reads the pool in place."""

    can_undo, extra_tokens, piece = True, 0, LARGEST_PIECE

    def __init__(self, policy: Policy, slots: int, length: int) -> None:
        self.policy = policy
        self.slots, self.length = slots, length
        self.pool = torch.empty(0)  # [layers, key or value, slots, heads, length, width], once shapes are known
        self.lengths: list[int] = []
        self._last: tuple[list[int], Tensor, Tensor] | None = None

    def seats(self, running: int) -> int:
        # Each prefill is a pass over all weights, so wait until it can seat several.
        free = self.slots - running
        return free if free >= self.slots // 8 else 0

    def start(self, prompts: list[list[int]]) -> Tensor:
        states = []
        waiting = prompts[::-1]
        # A group that was seated in part is the first to come back, and its prompt is still here.
        if self._last and self._last[0] == waiting[-1]:
            self.pool[:, :, len(self.lengths), :, : len(waiting[-1])] = self._last[1]
            self._seat(waiting.pop())
            states.append(self._last[2])
        while waiting:
            states += self._prefill(*self._gather(waiting))
        return torch.stack(states)

    def advance(self, parents: list[int], runs: Sequence[Sequence[int]], undo: Sequence[int] = ()) -> Tensor:
        self._move(parents)
        positions = [length - back for length, back in zip_longest(self.lengths, undo, fillvalue=0)]
        self.lengths = [position + len(run) for position, run in zip(positions, runs, strict=True)]
        return self._step([token for run in runs for token in run], positions)

    def clear(self) -> None:
        self.lengths = []

    def _move(self, parents: list[int]) -> None:
        self.lengths = [self.lengths[parent] for parent in parents]
        for row, (parent, used) in enumerate(zip(parents, self.lengths, strict=True)):
            if row != parent:
                self.pool[:, :, row, :, :used] = self.pool[:, :, parent, :, :used]

    def _step(self, tokens: list[int], positions: list[int]) -> Tensor:
        """`positions` has that of each row's first new token."""
        places = self.policy.tensor(positions)
        return self._forward(tokens, places, _Step(self.pool, places, self.lengths))

    def _forward(self, tokens: list[int], positions: Tensor, plan: Plan) -> Tensor:
        inputs = self.policy.tensor(tokens)[:, None]
        return self.policy.run(inputs, position_ids=positions[:, None], plan=plan)[:, 0]

    def _gather(self, waiting: list[list[int]]) -> tuple[list[list[int]], int]:
        """The prompts for one prefill, from the end of a list, and how many tokens all share with the last seated."""
        last = self._last[0] if self._last else []
        batch = [waiting.pop()]
        merged, known = len(batch[0]), shared_length(last, batch[0][:-1])  # a prompt's last token gives its state
        while waiting:
            merged += len(waiting[-1]) - shared_length(batch[-1], waiting[-1])
            if merged - (common := min(known, shared_length(last, waiting[-1][:-1]))) > self.piece:
                break
            batch.append(waiting.pop())
            known = common
        return batch, known

    def _prefill(self, prompts: list[list[int]], known: int) -> list[Tensor]:
        """Several short prompts in one pass, or a long one in pieces. The first `known` tokens are only copied."""
        first = len(self.lengths)
        if self._last:
            self.pool[:, :, first : first + len(prompts), :, :known] = self._last[1][:, :, None, :, :known]
        self._last = None
        for done in range(known, len(prompts[0]), self.piece):
            states = self._piece([prompt[done : done + self.piece] for prompt in prompts], first, done)
        for prompt in prompts:
            self._seat(prompt)
        last = prompts[-1]
        if len(last) <= self.piece or self.slots >= 4:  # or else the copy is large beside the pool
            self._last = last, self.pool[:, :, len(self.lengths) - 1, :, : len(last)].clone(), states[-1]
        return list(states)

    def _piece(self, pieces: list[list[int]], first: int, done: int) -> Tensor:
        """Add to the slots from `first` on, which hold `done` tokens. Returns each piece's last state."""
        policy, tree = self.policy, merge(pieces)
        past = self.pool[:, :, first, :, :done].unbind() if done else ()
        plan = TreePlan(tree, policy.device, past, record=True)
        states, recorded = policy.run_tree(tree, plan), plan.recorded or []
        if not self.pool.numel():
            if len(recorded) > policy.config.num_hidden_layers:
                raise NotImplementedError("it attends more than once in a layer")
            _, heads, _, width = recorded[0].shape
            self.pool = self._new_pool(recorded[0], (len(recorded), 2, self.slots, heads, self.length, width))
        for slot, path in enumerate(map(policy.tensor, tree.paths), first):
            for layer, keys_values in enumerate(recorded):
                self.pool[layer, :, slot, :, done : done + len(path)] = keys_values.index_select(2, path)
        return states[policy.tensor([path[-1] for path in tree.paths])]

    def _seat(self, prompt: list[int]) -> None:
        self.lengths.append(len(prompt))

    def _new_pool(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return like.new_zeros(shape, dtype=working_dtype(like))


class _Step:
    """One new token in each row attends to its slot. All are read to one length, but for a few far longer ones."""

    def __init__(self, pool: Tensor, positions: Tensor, lengths: Sequence[int]) -> None:
        self.pool, self.positions = pool, positions
        self.rows = torch.arange(len(positions), device=pool.device)
        self.span = _common_span(lengths, CALL_BYTES[not pool.is_cpu] / pool[0, :, 0, :, 0].nbytes)
        self.long = [(slice(row, row + 1), length) for row, length in enumerate(lengths) if length > self.span]
        distance = positions[:, None, None, None] - torch.arange(max(lengths), device=pool.device)
        self.bias = cache(partial(mask_bias, distance, dtype=pool.dtype))  # for each window

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.pool[layer.index, :, : len(query)]
        keys[self.rows, :, self.positions] = key[:, :, 0].to(keys.dtype)
        values[self.rows, :, self.positions] = value[:, :, 0].to(keys.dtype)
        # Heads that share keys go in as that many queries, so that the keys are read once and never copied.
        grouped = query.reshape(len(query), keys.shape[1], -1, query.shape[-1])
        bias = self.bias(layer.window)

        def read(rows: slice, span: int) -> Tensor:
            return attend(layer, grouped[rows], keys[rows, :, :span], values[rows, :, :span], bias[rows, ..., :span])

        result = read(slice(None), self.span)
        for row, length in self.long:
            result[row] = read(row, length)
        return result.reshape(query.shape)


def _common_span(lengths: Sequence[int], call: float) -> int:
    """The one that takes least time, if each longer row has a call of its own. A call costs as `call` tokens do."""
    order = sorted(lengths, reverse=True)
    alone = accumulate((call + length for length in order), initial=0)
    return min((len(order) * span + extra, span) for span, extra in zip(order, alone, strict=False))[1]

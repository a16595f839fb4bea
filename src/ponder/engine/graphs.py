"""Decoding steps as CUDA graphs, so that a token costs one launch and not a thousand."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakSet

import torch
from torch import Tensor

from ponder.engine.pooled import PooledDecoder
from ponder.models.attention import Layer
from ponder.models.policy import Policy
from ponder.models.shortcuts import replaced

FEWEST_ROWS = 8  # reading the weights takes as long for 8 rows as for 1

Replay = Callable[[], Tensor]  # does recorded work again, on what its tensors hold now
Record = Callable[[Callable[[], Tensor]], Replay]


class Recorder:
    """Records graphs that share their memory, so a result must be copied before another is replayed."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.living: WeakSet[torch.cuda.CUDAGraph] = WeakSet()  # their shared memory goes with the last

    def __call__(self, work: Callable[[], Tensor]) -> Replay:
        self.stream.wait_stream(torch.cuda.current_stream())
        with (
            torch.cuda.stream(self.stream),
            warnings.catch_warnings(action="ignore"),
        ):  # that the mode below is a prototype
            work()  # compiles and loads kernels, which a recording may not
            # A model that waits for the GPU, as some mixtures of experts do, must fail before it spoils a recording.
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        graph, memory = torch.cuda.CUDAGraph(), next((each.pool() for each in self.living), None)
        with torch.cuda.graph(graph, memory, self.stream, capture_error_mode="thread_local"):
            result = work()
        self.living.add(graph)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class Graphs:
    """One recorded step for each power of two of rows. They outlive the pool, which training gives back.

    They are only ever dropped together: from torch 2.13, one that goes frees the cuBLAS workspace that all use.
    """

    def __init__(self, policy: Policy, record: Record) -> None:
        self.policy, self.record = policy, record
        self.pool = policy.tensor([0, 0, 0])  # see kernels.attend
        self.steps: dict[int, tuple[Tensor, Replay]] = {}
        self.addresses: list[int] = []

    def refresh(self) -> None:
        """A graph reads weights by address: those of a sharded run move at every step, and adapters are copies."""
        self.policy.stacked()
        addresses = [weight.data_ptr() for weight in self.policy.model.parameters()]
        if addresses != self.addresses:
            self.addresses, self.steps = addresses, {}

    def use(self, pool: Tensor) -> None:
        self.pool.copy_(self.policy.tensor([pool.data_ptr(), pool.shape[2], pool.shape[4]]))

    def step(self, tokens: Tensor, positions: list[int]) -> Tensor:
        rows = max(FEWEST_ROWS, 1 << (len(tokens) - 1).bit_length())
        given = self.policy.tensor([[0] * rows, positions + [-1] * (rows - len(tokens))])
        given[0, : len(tokens)] = tokens
        if rows not in self.steps:
            others, self.steps = self.steps, {}  # a recording that fails takes them with it
            with replaced(self.policy.stacked()):
                self.steps = others | {rows: (given, self.record(lambda: self._run(given)))}
        inputs, replay = self.steps[rows]
        inputs.copy_(given)
        return replay()[: len(tokens)].clone()

    def _run(self, inputs: Tensor) -> Tensor:
        tokens, positions = inputs[:, :, None]
        return self.policy.run(tokens, position_ids=positions.clamp(min=0), plan=_Plan(self.pool, positions))[:, 0]


class GraphedDecoder(PooledDecoder):
    def __init__(self, policy: Policy, slots: int, length: int, graphs: Graphs) -> None:
        super().__init__(policy, slots, length)
        self.graphs = graphs
        self.ahead: tuple[Callable[[], list[int]], Tensor] | None = None  # each row's guessed token, and its state
        graphs.refresh()

    def start(self, prompts: list[list[int]]) -> Tensor:
        self.ahead, states = None, super().start(prompts)
        self.graphs.use(self.pool)
        return states

    def guess(self, tokens: Tensor, fetched: Callable[[], list[int]]) -> None:
        """Feed each row a token that the host has not seen yet, so that the GPU works while the host reads it."""
        if len(tokens) == len(self.lengths) and max(self.lengths) < self.length:
            self.ahead = fetched, self.graphs.step(tokens, self.lengths)

    def advance(self, parents: list[int], runs: Sequence[Sequence[int]], undo: Sequence[int] = ()) -> Tensor:
        ahead, self.ahead = self.ahead, None
        if ahead and not any(undo):
            guesses, states = ahead[0](), ahead[1]
            if all([guesses[parent]] == list(run) for parent, run in zip(parents, runs, strict=True)):
                self.lengths = [length + 1 for length in self.lengths]
                self._move(parents)
                return states[self.policy.tensor(parents)]
        return super().advance(parents, runs, undo)  # a wrong guess lies past its row's end, and is written over

    def _step(self, tokens: list[int], positions: list[int]) -> Tensor:
        return self.graphs.step(self.policy.tensor(tokens), positions)


@dataclass(frozen=True)
class _Plan:
    pool: Tensor
    positions: Tensor

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        from ponder.engine import kernels  # only PyTorch's CUDA builds for Linux bring Triton

        return kernels.attend(layer, query, key, value, self.pool, self.positions)

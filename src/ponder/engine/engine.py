"""The engine: it draws tokens, and leaves the order of the work to the scheduler."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ponder.core.errors import PonderError
from ponder.core.events import counted, log
from ponder.core.interrupts import Tick
from ponder.core.records import Sampling, Trace
from ponder.engine import waves
from ponder.engine.compiled import CompiledDecoder
from ponder.engine.decoder import Decoder
from ponder.engine.decoders import choose_decoder, packs_exactly
from ponder.engine.graphs import GraphedDecoder
from ponder.engine.pooled import PooledDecoder
from ponder.engine.room import ENOUGH_ROWS, Room, StockRoom
from ponder.engine.sampler import confidence, draw, key
from ponder.engine.scheduler import schedule
from ponder.engine.stock import StockDecoder
from ponder.models import adapters, linear, memory
from ponder.models.attention import working_dtype
from ponder.models.device import fetch
from ponder.models.head import log_probs
from ponder.models.policy import Policy
from ponder.models.shortcuts import Forwards, replaced
from ponder.thinking.budget import Budget, longest_reply
from ponder.thinking.sweep import Sweep

FIRST_TOKENS, GROWTH = 256, 4  # of a reply in a short slot, and from one such slot to the next

# Sees a trace so far and the token just drawn for it. Returns a token to force in its place, or None.
Steer = Callable[[Trace, int], int | None]


@dataclass(frozen=True)
class Request:
    """A prompt, and a seed for each trace wanted of it."""

    prompt: list[int]
    seeds: Sequence[int]
    budget: Budget | None = None


class Engine:
    def __init__(self, policy: Policy, kv_bytes: int | None = None, free: float = math.inf) -> None:
        self.policy = policy
        self.decoder_kind = choose_decoder(policy)
        like = policy.core.get_input_embeddings().weight
        width = (like.dtype if self.decoder_kind is CompiledDecoder else working_dtype(like)).itemsize
        kind = StockRoom if self.decoder_kind is StockDecoder else Room
        self.room = kind(policy, memory.total(policy.device) // 4 if kv_bytes is None else kv_bytes, width, free)
        self._packs_exactly: bool | None = None  # until it is first tried

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        steer: Steer | None = None,
        tick: Tick = lambda: None,
        done: Callable[[int, Trace], None] = lambda request, trace: None,
    ) -> list[list[Trace]]:
        """The traces of each request. `tick` is called between steps, and may raise to abandon the work."""
        groups = [
            [Sweep(each.prompt, seed, [each.budget], self.policy.chat, sampling.max_tokens) for seed in each.seeds]
            for each in requests
        ]
        owners = {sweep: index for index, group in enumerate(groups) for sweep in group}
        self.run(list(owners), sampling, steer, tick, lambda sweep: done(owners[sweep], sweep.traces[0]))
        return [[sweep.traces[0] for sweep in group] for group in groups]

    def run(
        self,
        sweeps: Sequence[Sweep],
        sampling: Sampling,
        steer: Steer | None = None,
        tick: Tick = lambda: None,
        done: Callable[[Sweep], None] = lambda sweep: None,
    ) -> None:
        """Write every sweep to its end. Each takes one slot, however many budgets it has."""
        if not sweeps:
            return
        budgets = {sweep.budgets[0] for sweep in sweeps}
        reply = max(longest_reply(self.policy.chat, sampling.max_tokens, each) for each in budgets)
        self.room.require_prefill(max(len(sweep.prompt) for sweep in sweeps))
        self.room.packed = linear.packed_bytes(self.policy.core)  # which training may have doubled
        if self.decoder_kind is StockDecoder:  # whose batches are padded
            sweeps = sorted(sweeps, key=lambda sweep: -len(sweep.prompt))

        def write(some: list[Sweep], slots: int, span: int) -> None:
            def extend(rows: list[list[Sweep]], states: Tensor) -> None:
                self.draw(decoder, sampling, steer, rows, self.policy.head(states))

            with self.decoding(slots, span) as decoder:
                schedule(decoder, self.room, some, extend, tick, done, length=span)

        def length(some: Sequence[Sweep]) -> int:
            return max(len(sweep.prompt) for sweep in some) + reply

        def steps(some: Sequence[Sweep]) -> float:
            return self.room.steps([sweep.prompt for sweep in some], reply, self._span(some, length(some)))

        for wave in waves.by_length(sweeps, steps):
            self._fit(wave, length(wave), write)

    def _fit(self, sweeps: Sequence[Sweep], length: int, write: Callable[[list[Sweep], int, int], None]) -> None:
        """Have them written, in as many slots as there is room for."""
        # Sweeps that outgrow their slots wait for the others, and an interruption would lose them all.
        size = 2 * ENOUGH_ROWS if self._span(sweeps, length) < length else len(sweeps)
        for start in range(0, len(sweeps), size):
            while unfinished := [sweep for sweep in sweeps[start : start + size] if not sweep.finished]:
                span = self._span(unfinished, length)
                slots = min(self.room.slots(span), len(unfinished))
                try:
                    write(unfinished, slots, span)
                except RuntimeError as error:
                    # Every trace has its own seed, so fewer at a time give the same ones. A prefill shrinks too.
                    slot, fewer = self.room.slot(span), counted(max(slots // 2, 1), "trace")
                    if not memory.is_exhausted(error) or slot >= self.room.limit:
                        raise
                    self.room.limit = slots // 2 * slot or max(self.room.limit // 2, slot)
                    log.warning("Memory ran out, so sampling goes on with %s at a time.", fewer)

    def _span(self, sweeps: Sequence[Sweep], length: int) -> int:
        """The length of the slots. If few whole ones fit, shorter ones come first: most replies end early."""
        if self.policy.fallback or self.room.slots(length) >= min(len(sweeps), ENOUGH_ROWS):
            return length
        prompt = max(len(sweep.prompt) for sweep in sweeps)  # which is read again, so a longer one waits longer
        span = prompt + max(FIRST_TOKENS, prompt, *(GROWTH * len(sweep.draft.trace.tokens) for sweep in sweeps))
        return span if 2 * self.room.slot(span) <= self.room.slot(length) else length

    @contextmanager
    def decoding(self, slots: int, length: int) -> Iterator[Decoder]:
        with torch.no_grad(), replaced(self._packed(spare=self.room.limit - slots * self.room.slot(length))):
            decoder = self.decoder_kind(self.policy, slots, length)
            if isinstance(decoder, PooledDecoder):
                decoder.piece = self.room.piece
            yield decoder

    def _packed(self, spare: int) -> Forwards:
        # Builds without oneDNN, such as Apple's, have a BLAS that needs no help.
        if not (torch.backends.mkldnn.is_available() and 0 < self.room.packed <= spare):
            return {}
        pack = cache(self.policy.packed)
        if self._packs_exactly is None:
            self._packs_exactly = packs_exactly(self.policy, self.decoder_kind, pack)
            if adapters.is_adapted(self.policy.model):
                pack.cache_clear()  # that copy has the check's own adapter
        return pack() if self._packs_exactly else {}

    def draw(
        self, decoder: Decoder, sampling: Sampling, steer: Steer | None, rows: list[list[Sweep]], logits: Tensor
    ) -> None:
        """Give each of these sweeps its next token."""
        running = [(index, sweep) for index, row in enumerate(rows) for sweep in row]
        table = self.policy.tensor([(index, *key(each.seed, each.draft.known)) for index, each in running])
        owners, keys = table[:, 0], table[:, 1:]
        distribution = log_probs(logits, sampling)
        drawn = draw(distribution, owners, keys) if sampling.temperature else distribution.argmax(-1)[owners]
        drawn = drawn.clamp(max=distribution.shape[-1] - 1)  # NaN can point at the padding
        sure_of = fetch(confidence(logits)[owners]) if sampling.confidence else lambda: [None] * len(running)
        tokens_of, chances_of = fetch(drawn), fetch(distribution[owners, drawn])
        if isinstance(decoder, GraphedDecoder):
            decoder.guess(drawn, tokens_of)
        tokens, chances, sureness = tokens_of(), chances_of(), sure_of()
        if not math.isfinite(sum(chances)):
            raise PonderError("The model's logits are not finite. Try --dtype float32, or a lower --lr.")
        for (_, sweep), token, chance, sure in zip(running, tokens, chances, sureness, strict=True):
            if steer and (forced := steer(sweep.draft.trace, token)) is not None:
                sweep.draft.take(forced, forced=True)
            else:
                sweep.draft.take(token, chance, sure)

"""Continuous batching. Traces with the same history share one row, and part when they draw different tokens."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ponder.core.errors import PonderError
from ponder.core.events import log
from ponder.core.records import Sampling, Stop, Trace
from ponder.engine.decoders import Decoder, choose_decoder, packs_exactly
from ponder.engine.lookups import LookupDecoder, whole_pages
from ponder.engine.sampler import draw
from ponder.models import linear, memory, sizes
from ponder.models.attention import working_dtype
from ponder.models.head import log_probs
from ponder.models.policy import Policy
from ponder.models.shortcuts import Forwards, replaced

MAX_ROWS = 256

# Sees a trace so far and the token just drawn for it. Returns a token to force in its place, or None.
Steer = Callable[[Trace, int], int | None]


@dataclass(frozen=True)
class Request:
    """A prompt, and a seed for each trace wanted of it."""

    prompt: list[int]
    seeds: Sequence[int]


_Row = list[tuple[Trace, int]]  # traces that are the same so far, with their seeds


class Engine:
    def __init__(self, policy: Policy, kv_bytes: int | None = None) -> None:
        self.policy = policy
        self.kv_bytes = kv_bytes or memory.total(policy.device) // 4
        self.decoder_kind = choose_decoder(policy)
        width = working_dtype(policy.core.get_input_embeddings().weight).itemsize
        self._token_bytes = sizes.keys_and_values(policy.config) * width

    def slots(self, length: int) -> int:
        """How many sequences of this length fit in KV memory at once."""
        needed = self._slot_bytes(length)
        if needed > self.kv_bytes:
            raise PonderError(
                f"One sequence of {length} tokens needs {needed / 1e9:.2g} GB for its keys and values, and the "
                f"limit is {self.kv_bytes / 1e9:.2g} GB. Lower --max-tokens, or allow more with --memory or --kv-gb."
            )
        return int(min(self.kv_bytes // needed, MAX_ROWS))

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        steer: Steer | None = None,
        tick: Callable[[], None] = lambda: None,
    ) -> list[list[Trace]]:
        """The traces of each request. `tick` is called between steps, and may raise to abandon the work."""
        length = max((len(request.prompt) for request in requests), default=0) + sampling.max_tokens
        while True:
            slots = min(self.slots(length), sum(len(request.seeds) for request in requests))
            try:
                with torch.no_grad(), replaced(self._packed(spare=self.kv_bytes - slots * self._slot_bytes(length))):
                    return self._run(self.decoder_kind(self.policy, slots, length), requests, sampling, steer, tick)
            except RuntimeError as error:
                if not memory.is_exhausted(error) or slots <= 1:
                    raise
            # Every trace has its own seed, so fewer at a time give the same ones.
            self.kv_bytes = slots // 2 * self._slot_bytes(length)
            log.warning("Memory ran out, so sampling starts again with %d traces at a time.", slots // 2)

    def _slot_bytes(self, length: int) -> int:
        return (whole_pages(length) if self.decoder_kind is LookupDecoder else length) * self._token_bytes

    def _packed(self, spare: int) -> Forwards:
        fits = 0 < linear.packed_bytes(self.policy.core) <= spare
        return linear.packed(self.policy.core) if fits and self._packs_exactly else {}

    @cached_property
    def _packs_exactly(self) -> bool:
        # Builds without oneDNN, such as Apple's, have a BLAS that needs no help.
        return torch.backends.mkldnn.is_available() and packs_exactly(self.policy, self.decoder_kind)

    def _run(
        self,
        decoder: Decoder,
        requests: Sequence[Request],
        sampling: Sampling,
        steer: Steer | None,
        tick: Callable[[], None],
    ) -> list[list[Trace]]:
        groups = [[(Trace(request.prompt), seed) for seed in request.seeds] for request in requests]
        waiting = deque(group for group in groups if group)
        rows: list[_Row] = []
        states: list[Tensor] = []
        while rows or waiting:
            tick()
            # Every trace holds a slot, shared row or not, so that a fork always has somewhere to go.
            if joining := _take(waiting, decoder.room(sum(map(len, rows)))):
                states.append(decoder.start([row[0][0].prompt for row in joining]))
                rows += joining
            self._extend(rows, torch.cat(states), sampling, steer)
            parents, rows = _regroup(rows)
            if rows:
                states = [decoder.advance(parents, [row[0][0].tokens[-1] for row in rows])]
            else:
                states = []
                decoder.clear()
        return [[trace for trace, _ in group] for group in groups]

    def _extend(self, rows: list[_Row], states: Tensor, sampling: Sampling, steer: Steer | None) -> None:
        """Give every running trace its next token."""
        running = [(index, trace, seed) for index, row in enumerate(rows) for trace, seed in row]
        owners, seeds, places = self.policy.tensor([(i, seed, len(t.tokens)) for i, t, seed in running]).T
        distribution = log_probs(self.policy.head(states), sampling)
        drawn = draw(distribution, owners, seeds, places) if sampling.temperature else distribution.argmax(-1)[owners]
        drawn = drawn.clamp(max=distribution.shape[-1] - 1)  # NaN can point at the padding
        chances = distribution[owners, drawn].tolist()  # the one place in a step that waits for a GPU
        if not math.isfinite(sum(chances)):
            raise PonderError("The model's logits are not finite. Try --dtype float32, or a lower --lr.")
        for (_, trace, _), token, chance in zip(running, drawn.tolist(), chances, strict=True):
            forced = steer(trace, token) if steer else None
            trace.tokens.append(token if forced is None else forced)
            trace.logprobs.append(chance if forced is None else 0.0)
            trace.forced.append(forced is not None)
            trace.stop = self._stop(trace.tokens, sampling)

    def _stop(self, tokens: list[int], sampling: Sampling) -> Stop | None:
        chat = self.policy.chat
        if tokens[-1] in chat.stop_ids:
            return "eos"
        if chat.stop_text and chat.stop_text in chat.decode(tokens[-len(chat.stop_text) :]):
            return "stop"
        return "length" if len(tokens) >= sampling.max_tokens else None


def _take(waiting: deque[_Row], room: int) -> list[_Row]:
    """The next `room` traces. The rest of a group that does not fit stays at the front."""
    taken = []
    while waiting and room:
        group = waiting.popleft()
        taken.append(group[:room])
        if group[room:]:
            waiting.appendleft(group[room:])
        room -= len(taken[-1])
    return taken


def _regroup(rows: list[_Row]) -> tuple[list[int], list[_Row]]:
    """Drop finished traces and split rows by their new token. Returns each new row's parent, and the rows.

    Moving a row copies its keys and values, so as many as possible stay where they are.
    """
    children: dict[tuple[int, int], _Row] = {}
    for parent, row in enumerate(rows):
        for trace, seed in row:
            if trace.stop is None:
                children.setdefault((parent, trace.tokens[-1]), []).append((trace, seed))
    staying = {key[0]: key for key in children if key[0] < len(children)}
    moving = (key for key in children if staying.get(key[0]) != key)
    order = [staying.get(index) or next(moving) for index in range(len(children))]
    return [parent for parent, _ in order], [children[key] for key in order]

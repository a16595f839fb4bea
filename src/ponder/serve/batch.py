"""The engine as a running batch, which samples join and leave."""

import queue
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ponder.core.errors import PonderError
from ponder.core.events import log
from ponder.core.records import Sampling
from ponder.engine import Engine
from ponder.engine.decoder import Decoder
from ponder.engine.scheduler import schedule
from ponder.serve.sample import Alternatives, Sample
from ponder.thinking.sweep import Sweep

ROWS = 256  # of a prompt's logits at a time, at most


class Batch:
    def __init__(self, engine: Engine, context: int, most: int) -> None:
        self.engine, self.context = engine, context
        self.chat, self.vocabulary = engine.policy.chat, engine.policy.vocabulary
        self.slots = min(most, engine.room.slots(context))
        self._arriving: queue.SimpleQueue[Sequence[Sample] | None] = queue.SimpleQueue()
        self._running: dict[Sweep, Sample] = {}
        self._closed = False

    def start(self, samples: Sequence[Sample]) -> None:
        self._arriving.put(samples)

    def close(self) -> None:
        for sample in list(self._running.values()):
            sample.abandoned = True
        self._arriving.put(None)

    def run(self) -> None:
        """Call it from the thread that loaded the model. On a CPU, a second one's kernels are much slower."""
        while not self._closed:
            try:
                with self.engine.decoding(self.slots, self.context) as decoder:
                    while not self._closed:
                        arrived = self._admit(wait=True)
                        extend = partial(self._extend, decoder)
                        schedule(decoder, self.engine.room, arrived, extend, self._tick, arrivals=self._admit)
                        self._tick()
            except Exception as error:  # such as a lack of memory; later requests may yet be served
                # Only its text is passed on: its traceback would keep the KV memory and graphs alive.
                log.error("The batch failed: %s", repr(error))
                for sample in self._running.values():
                    sample.fail(RuntimeError(str(error)))
                self._running.clear()

    def _admit(self, wait: bool = False) -> list[Sweep]:
        samples: list[Sample] = []
        with suppress(queue.Empty):
            while (more := self._arriving.get(block=wait and not samples)) is not None:
                samples += more
            self._closed = True
        self._running |= {sample.sweep: sample for sample in samples}
        for sample in samples:
            if sample.echo and sample.alternatives is not None:
                self._score_prompt(sample)
            sample.advance()
        return [sample.sweep for sample in samples if not sample.ended]

    def _tick(self) -> None:
        for sweep, sample in list(self._running.items()):
            if sample.abandoned or sample.trace.tokens:
                sample.advance()
            if sample.ended:
                del self._running[sweep]

    def _extend(self, decoder: Decoder, rows: list[list[Sweep]], states: Tensor) -> None:
        """One pass of the head serves all. Each way of sampling then draws for its own."""
        logits = self.engine.policy.head(states)
        ways: dict[Sampling, dict[int, list[Sweep]]] = defaultdict(lambda: defaultdict(list))
        for index, row in enumerate(rows):
            for sweep in row:
                ways[self._running[sweep].sampling][index].append(sweep)
        for sampling, own in ways.items():
            watched = [(i, self._running[s], len(s.draft.trace.tokens)) for i, row in own.items() for s in row]
            try:
                self.engine.draw(
                    decoder, sampling, None, list(own.values()), logits if len(own) == len(rows) else logits[list(own)]
                )
            except PonderError as error:
                for _, sample, _ in watched:
                    sample.fail(error)
            for index, sample, place in watched:
                if sample.alternatives is not None and place < len(sample.trace.tokens):
                    [sample.logprobs[place]] = _alternatives(logits[index, None], [sample.trace.tokens[place]], sample)

    def _score_prompt(self, sample: Sample) -> None:
        policy, prompt = self.engine.policy, sample.trace.prompt
        if not (history := prompt[:-1]):
            return
        states = policy.states([history])[0]
        if len(history) > policy.switch:
            states[: int(policy.switch)] = policy.states([history[: int(policy.switch)]])[0]
        rows = min(ROWS, 1 + self.engine.room.spare // self.engine.room.logits)
        for start in range(0, len(states), rows):
            found = _alternatives(
                policy.head(states[start : start + rows]), prompt[start + 1 : start + 1 + rows], sample
            )
            sample.logprobs |= enumerate(found, start + 1 - len(prompt))


def _alternatives(logits: Tensor, tokens: list[int], sample: Sample) -> list[Alternatives]:
    """The model's own log-probabilities, before temperature and filters."""
    values = logits.log_softmax(-1).clamp(min=-9999)
    ids = torch.cat(
        [torch.tensor(tokens, device=logits.device)[:, None], values.topk(sample.alternatives or 0).indices], 1
    )
    return [list(zip(*pair, strict=True)) for pair in zip(ids.tolist(), values.gather(1, ids).tolist(), strict=True)]

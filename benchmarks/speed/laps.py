"""A trainer in a process of its own, which takes one step when it is told to and reports on it."""

import multiprocessing
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from ponder import PonderError


@dataclass(frozen=True)
class Lap:
    seconds: float
    phases: dict[str, float]
    peak_bytes: int
    replies: list[tuple[tuple[int, ...], int]]  # each reply's prompt and length

    @property
    def lengths(self) -> list[int]:
        return [length for _, length in self.replies]

    @property
    def tokens(self) -> int:
        return sum(self.lengths)


class Stopwatch:
    """The trainer's side."""

    def __init__(self, pipe: Connection, device: str, alone: bool) -> None:
        self.pipe, self.device, self.alone = pipe, device, alone
        self.phases: Counter[str] = Counter()
        self.replies: list[tuple[tuple[int, ...], int]] = []
        self.lengths: list[int] | None = None  # those that this step's replies must have, if it is not up to them
        self.began = 0.0

    def timed(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **options: Any) -> Any:
            began = self._now()
            result = function(*arguments, **options)
            self.phases[phase] += self._now() - began
            return result

        return run

    def start(self) -> None:
        if not self.alone:
            torch.cuda.empty_cache()  # the other trainer needs the room, though getting it back takes time
        self.pipe.send("ready")
        self.lengths = self.pipe.recv()
        self.phases, self.replies, self.began = Counter(), [], self._now()

    def stop(self) -> None:
        self.pipe.send(Lap(self._now() - self.began, dict(self.phases), self._peak(), self.replies))

    def _now(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def _peak(self) -> int:
        if self.device == "cuda":
            return torch.cuda.max_memory_reserved()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Runner:
    """The referee's side. `train` takes a stopwatch and then `arguments`. If it crashes, EOFError is raised."""

    def __init__(self, train: Callable[..., None], device: str, *arguments: Any, alone: bool = True) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_train, args=(train, Stopwatch(theirs, device, alone), *arguments))
        self.process.start()
        theirs.close()
        self.pipe.recv()

    def step(self, lengths: list[int] | None, timeout: float | None = None) -> Lap:
        """Returns only when the trainer is idle again, so that it takes no time from the other."""
        self.pipe.send(lengths)
        if not self.pipe.poll(timeout):
            raise TimeoutError
        lap = self.pipe.recv()
        self.pipe.recv()
        return lap

    def close(self) -> None:
        self.process.kill()
        self.process.join()


def _train(train: Callable[..., None], *arguments: Any) -> None:
    try:
        train(*arguments)
    except PonderError as error:
        print(error, file=sys.stderr, flush=True)

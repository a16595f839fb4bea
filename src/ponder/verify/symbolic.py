"""Symbolic equality, from math-verify and SymPy in a process that can be killed."""

import atexit
import contextlib
import functools
import json
import os
import re
import select
import subprocess
import sys
import threading
from pathlib import Path

CPU_SECONDS = 0.5  # for one comparison; processor time, so that a busy machine changes no verdict
PATIENCE_SECONDS = 60.0  # for a worker that is stuck, start-up included

_SCRIPT = Path(__file__).with_name("worker.py")
_NOTATION = re.compile(
    r"\\(?:sum|prod|int|lim|det|gcd|lcm|max|min|Gamma|partial|cap|setminus|mod|bmod|choose|begin)(?![a-z])"
)


class CheckerError(Exception):
    """The checker broke down, which says nothing about the answer."""


class TooExpensive(Exception):
    """The comparison met its deadline."""


def suits(gold: str) -> bool:
    """Whether the gold uses notation that SymPy reads and our own grammar does not."""
    return _NOTATION.search(gold) is not None


@functools.lru_cache(maxsize=4096)
def equal(answer: str, gold: str) -> bool:
    """Raises TooExpensive at the deadline, and CheckerError if the worker fails."""
    verdict = worker().ask(answer, gold)
    if verdict == b"T":
        raise TooExpensive
    return verdict == b"1"


class Worker:
    """One subprocess, started when first needed and shared by every thread."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def start(self) -> None:
        """Let it warm up in the background. A failure is reported when it is first asked."""
        with self._lock, contextlib.suppress(OSError):
            self._running()

    def ask(self, answer: str, gold: str) -> bytes:
        with self._lock:
            try:
                return self._exchange(json.dumps([answer, gold]).encode() + b"\n")
            except BaseException as error:  # Ctrl-C too, or the next question would get this one's verdict
                self.close()
                if isinstance(error, OSError):
                    raise CheckerError(f"the symbolic worker failed: {error}") from error
                raise

    def _running(self) -> subprocess.Popen[bytes]:
        if self.process is None or self.process.poll() is not None:
            self.close()
            # A script of its own, so that the user's __main__ is not imported again, in a session of its
            # own, so that Ctrl-C does not reach it. It exits when its input closes, however we die.
            self.process = subprocess.Popen(
                [sys.executable, "-P", _SCRIPT, str(CPU_SECONDS)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
        return self.process

    def _exchange(self, question: bytes) -> bytes:
        process = self._running()
        assert process.stdin and process.stdout
        process.stdin.write(question)
        poll = select.poll()
        poll.register(process.stdout, select.POLLIN)
        verdict = process.stdout.read(1) if poll.poll(1000 * PATIENCE_SECONDS) else b""
        if verdict not in (b"0", b"1", b"T"):
            raise OSError("it gave no verdict")
        return verdict

    def close(self) -> None:
        if process := self.process:
            self.process = None
            with contextlib.suppress(OSError), process:
                process.kill()


_workers: dict[int, Worker] = {}  # by process id: a forked process must not share its parent's pipes


def worker() -> Worker:
    return _workers.setdefault(os.getpid(), Worker())


atexit.register(lambda: worker().close())

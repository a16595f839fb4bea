"""From a program and its tests to a verdict. There is a sandbox for each core, and each is kept warm."""

import atexit
import functools
import queue
import threading
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from typing import Any

from ponder.core import team
from ponder.core.errors import PonderError
from ponder.core.records import Limits, Status, Tests
from ponder.sandbox import walls
from ponder.sandbox.cell import Cell, Exceeded
from ponder.sandbox.packed import cases_in
from ponder.sandbox.script import prepare

MOST_CELLS = 16
IDLE = 60  # seconds, after which a sandbox is closed
SLOWER = 10  # times the limit, for tests that use libraries and mocks


@dataclass(frozen=True)
class Result:
    status: Status
    share: float = 0  # of the tests that passed
    detail: str = ""


class Pool:
    def __init__(self) -> None:
        import loky  # which every command would otherwise wait for

        self._jobs: queue.SimpleQueue[tuple[dict[str, Any], Tests, Future[Result]]] = queue.SimpleQueue()
        self._cells: set[Cell] = set()
        # A sandbox dies with the thread that started it, so each has one that lasts.
        for _ in range(min(loky.cpu_count() // team.neighbours() + 1, MOST_CELLS)):
            threading.Thread(target=self._work, name="ponder-sandbox", daemon=True).start()
        atexit.register(self._kill)

    def submit(self, program: str, tests: Tests) -> Future[Result]:
        job = {"program": program, "setup": tests.setup, "entry": tests.entry_point, "script": "", "together": False}
        if tests.script:
            script = prepare(tests.script, tests.setup, tests.entry_point)
            job |= asdict(script) | {"script": script.source, "source": None}
        future: Future[Result] = Future()
        self._jobs.put((job, tests, future))
        return future

    def _work(self) -> None:
        cell: Cell | None = None
        while True:
            try:
                job, tests, future = self._jobs.get(timeout=IDLE if cell else None)
            except queue.Empty:
                cell = self._close(cell)
                continue
            for attempt in range(3):
                try:
                    cell = cell if cell and cell.limits == tests.limits else self._open(cell, tests.limits)
                    result = _judge(cell, job, tests)
                except Exception as error:
                    result = Result("fault", detail=str(error) or "the sandbox died")
                cell = cell if cell and cell.clean else self._close(cell)
                if result is None:
                    job = job | {"together": True}
                elif result.status != "fault" or attempt:
                    break
            future.set_result(result or Result("fault", detail="the tests could not be run"))

    def _kill(self) -> None:
        for cell in list(self._cells):
            cell.kill()

    def _open(self, old: Cell | None, limits: Limits) -> Cell:
        self._close(old)
        self._cells.add(cell := Cell(limits))
        return cell

    def _close(self, cell: Cell | None) -> Any:
        if cell in self._cells:
            self._cells.discard(cell)
            cell.close()


@functools.cache
def pool() -> Pool:
    return Pool()


@functools.cache
def require(limits: Limits) -> None:
    """Refuse now, and not after hours of sampling, if programs cannot be run safely."""
    walls.interpreter(limits.python)
    result = pool().submit("print(input())", Tests(cases=(("1", "1"),), limits=limits)).result()
    if result.status != "passed":
        cause = f"A program that prints its input gets the verdict {result.status}: {result.detail}. Check the limits."
        raise PonderError(result.detail if result.status == "fault" else cause)


def _judge(cell: Cell, job: dict[str, Any], tests: Tests) -> Result | None:
    """None if the tests turn out to need the program's process. Once a program has started, nothing is a fault."""
    cases = [*tests.cases, *(cases_in(tests.packed, bool(tests.entry_point)) if tests.packed else ())]
    total, passed = job.get("cases", len(cases)), 0
    failures: list[tuple[Status, str]] = []
    seen: dict[str, Any] = {}
    try:
        for message in cell.run(job | {"cases": cases}, tests.limits.seconds * (SLOWER if job["together"] else 1)):
            seen |= message
            total += message.get("more", 0)
            passed += message.get("case") == "passed"
            if message.get("case", "passed") != "passed":
                failures.append((message["case"], message["detail"]))
    except Exceeded as exceeded:
        failures.insert(0, exceeded.args)
    except ValueError:  # the program killed the tester in the middle of a line
        pass
    if "inseparable" in seen:
        return None
    if "started" not in seen:
        return Result("fault", detail=seen.get("fault") or f"the tests did not start: {failures[:1]}")
    if not failures and ("done" not in seen or passed < total):
        failures.append(("error", "the tests did not run to their end"))
    if failures:
        return Result(failures[0][0], passed / max(total, passed + 1), failures[0][1])
    return Result("passed", 1) if passed else Result("fault", detail="every test was skipped")

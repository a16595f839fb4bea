"""The loop under SFT and GRPO: step, log, evaluate, checkpoint, and pick up where a run left off."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

from ponder.core import team
from ponder.core.disk import WriteError, replacing
from ponder.core.errors import PonderError
from ponder.core.estimates import difference, stated
from ponder.core.events import Stepped, Working, log
from ponder.core.interrupts import Interrupted, Tick, deferred_signals
from ponder.core.records import Group
from ponder.core.run import Row, RunFolder
from ponder.core.samples import group_row
from ponder.core.settings import Training
from ponder.models.policy import Policy
from ponder.train import checkpoint
from ponder.train.optimiser import Optimiser
from ponder.train.passes import Passes
from ponder.train.tracking import Track, tracking

SAVE_SECONDS = 300

Evaluate = Callable[[Tick], tuple[Row, list[Group]]]


@dataclass(frozen=True)
class Halt:
    """Why a run should go no further."""

    reason: str
    failed: bool = True


class Method(Protocol):
    passes: Passes
    optimiser: Optimiser
    state: dict[str, checkpoint.Stateful]
    steps: int
    longest: int  # the most tokens that one sequence can have

    def step(self, number: int, tick: Tick) -> tuple[Row, list[Group]]:
        """Learn for one step; give its metrics and samples. Once weights have changed, it must not tick."""

    def review(self, history: list[Row]) -> Halt | None:
        """Whether the metrics so far call for an early end."""


class Loop:
    def __init__(self, method: Method, settings: Training, folder: RunFolder, evaluate: Evaluate | None) -> None:
        self.method, self.settings, self.folder, self.evaluate = method, settings, folder, evaluate
        self.step = checkpoint.restore(folder, method.state)
        self.history, self.evaluations = (
            team.leading(list[Row])(folder.read(log)) for log in ("metrics", "evaluations")
        )
        self.halt: Halt | None = None
        self.saved, self.saved_at = folder.sizes(), time.monotonic()
        self.eval_every = settings.eval_every or method.steps
        self.evaluation_seconds = 0.0

    def run(self, facts: Row) -> Row:
        """Train to the end, write the model, and return the summary, which begins with `facts`."""
        if self.step:
            log.info("Resuming after step %d.", self.step)
        trackers = [] if team.rank() else self.settings.track
        with deferred_signals() as tick, tracking(trackers, self.folder, self.step) as track:
            try:
                self.halt = self._train(tick, track)
            except WriteError:
                raise
            except (Interrupted, PonderError):
                # Both come from sampling, scoring or a tick, on every rank, so the weights are a whole step's.
                if self.step:
                    self._save_with_model()
                    log.warning("Saved at step %d. Run the same command to resume.", self.step)
                raise
            self._save_with_model()
            return self.folder.finish(facts | self._summary())

    def _train(self, tick: Tick, track: Track) -> Halt | None:
        method, every = self.method, self.settings.save_every
        # A CPU's passes are too slow to rehearse for nothing, and step 1 is as large unless a sequence is larger.
        untried = not self.step and method.longest > method.passes.batching.tokens
        if untried or method.passes.policy.device.type != "cpu":
            log.info(Working("trying the largest batch"))
            method.passes.rehearse(method.longest)
        while True:
            halt = method.review(self.history)
            last = self.step >= method.steps or halt is not None
            overdue = self.step % every == 0 if every else time.monotonic() - self.saved_at > SAVE_SECONDS
            if any(team.gather(overdue)):
                self._save()
            if last or self.step % self.eval_every == 0:
                self._evaluate(tick, track)
            if last:
                return halt
            self._step(tick, track)

    def _step(self, tick: Tick, track: Track) -> None:
        with team.apart():
            tick()
        log.info(Working("training", self.step, self.method.steps))
        began = time.monotonic()
        metrics, groups = self.method.step(self.step + 1, tick)
        self.step += 1
        self.history.append({"step": self.step, "seconds": time.monotonic() - began, **metrics})
        self.folder.append("samples", (group_row(group, "train", self.step) for group in groups))
        self.folder.append("metrics", self.history[-1:])
        track(self.step, self.history[-1])

        left = self.method.steps - self.step
        seconds = left * fmean(row["seconds"] for row in self.history[-10:])
        seconds += (left // self.eval_every + 1) * self.evaluation_seconds
        log.info(Stepped(self.history[-1], self.method.steps, seconds))

    def _evaluate(self, tick: Tick, track: Track) -> None:
        if not self.evaluate or (self.evaluations and self.evaluations[-1]["step"] == self.step):
            return
        log.info(Working("evaluating", self.step, self.method.steps))
        began = time.monotonic()
        with self.method.passes.policy.gathered():
            result, groups = self.evaluate(tick)
        self.evaluation_seconds = time.monotonic() - began
        self.evaluations.append({"step": self.step, **result})
        self.folder.append("samples", (group_row(group, "eval", self.step) for group in groups))
        self.folder.append("evaluations", self.evaluations[-1:])
        track(self.step, {f"eval/{name}": value for name, value in result.items()})

    def _save(self) -> None:
        if self.step and self.folder.sizes() != self.saved:
            log.info(Working("saving", self.step, self.method.steps))
            checkpoint.save(self.folder, self.step, self.method.state)
            self.saved, self.saved_at = self.folder.sizes(), time.monotonic()

    def _save_with_model(self) -> None:
        self._save()
        with self.method.passes.policy.gathered() as policy:
            self._write_model(policy)

    @team.leading
    def _write_model(self, policy: Policy) -> None:
        with replacing(self.folder.path / "model") as draft:
            policy.save(draft)

    @team.leading
    def _summary(self) -> Row:
        return {
            "model": str(self.folder.path / "model"),
            "steps": self.step,
            "stopped": self.halt.reason if self.halt else None,
            "seconds": sum(row["seconds"] for row in self.history),
            "updated_steps": sum(row["grad_norm"] is not None for row in self.history),
            "skipped_updates": sum(row["skipped_updates"] for row in self.history),
            "last_step": self.history[-1],
            "evaluations": self.evaluations,
            "change": self._change(),
        }

    def _change(self) -> Row | None:
        """Held-out accuracy after training less that before, problem by problem."""
        verdicts: dict[int, list[bool | None]] = {0: [], self.step: []}
        for row in self.folder.read("samples") if self.evaluations else ():
            if row["phase"] == "eval" and row["step"] in verdicts:
                verdicts[row["step"]].append(row["samples"][0]["correct"])
        pairs = zip(verdicts[0], verdicts[self.step], strict=False)
        if not (gains := [after - before for before, after in pairs if before is not None and after is not None]):
            return None
        change = difference(gains)
        if change.value < 0:
            log.warning("The model got worse: held-out accuracy fell by %.1f points.", -100 * change.value)
        return {**stated(change, "difference"), "worse": change.value < 0}

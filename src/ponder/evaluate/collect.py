"""Sampling whatever an evaluation still lacks, and appending it to the run folder as it comes."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from ponder.core import team
from ponder.core.errors import SomeUnanswered, Unanswered
from ponder.core.events import Working, log
from ponder.core.records import Group, Problem, Reply, Trace
from ponder.core.run import Row, RunFolder
from ponder.core.samples import group_row
from ponder.core.seeds import derive_seed
from ponder.evaluate.outcomes import Samples, gather
from ponder.thinking.sweep import Budgets, Order, Writer
from ponder.thinking.voting import confidence
from ponder.verify import Rewards, begin

Sets = Mapping[str, Sequence[Problem]]
TELL_SECONDS = 60


@dataclass
class _Pending:
    """A problem with samples on their way. They are written together, so that its prompt is stored once a budget."""

    set_name: str
    problem: Problem
    awaited: int = 0
    checks: list[Future[Any]] = field(default_factory=list)
    replies: dict[int | None, list[tuple[int, Trace, Reply]]] = field(default_factory=lambda: defaultdict(list))


class Collector:
    """With `eager`, each reply is stored the moment that it comes, so that not even a kill wastes it."""

    def __init__(
        self,
        folder: RunFolder,
        sets: Sets,
        budgets: Budgets,
        samples: int,
        seed: int,
        scorer: Rewards | None = None,
        *,
        eager: bool = False,
    ) -> None:
        self.folder, self.scorer, self.eager = folder, scorer, eager
        self.orders: list[Order] = []
        self.tokens = 0  # that have been written now
        self._owners: list[tuple[_Pending, int]] = []
        self._checking: list[_Pending] = []
        self._finished, self._told = 0, time.monotonic()
        self._stored = _stored(folder)
        # A problem's samples stay on one rank, unless there are too few problems to share out evenly.
        parts = min(samples, -(-4 * (team.size() - 1) // sum(map(len, sets.values()))) or 1)
        work: dict[tuple[str, int, int], dict[int, Order]] = defaultdict(dict)
        for name, problems in sets.items():
            for (index, problem), sample in product(enumerate(problems), range(samples)):
                if missing := [b for b in budgets if (name, problem.id, b and b.most, sample) not in self._stored]:
                    order = Order(problem, derive_seed(derive_seed(seed, "eval"), index, sample), missing)
                    work[name, index, sample % parts][sample] = order
        keys = list(work)
        for name, index, part in (keys[place] for place in team.deal([len(each) for each in work.values()])):
            orders = work[name, index, part]
            pending = _Pending(name, sets[name][index], awaited=len(orders))
            self.orders += orders.values()
            self._owners += [(pending, sample) for sample in orders]

    def run(self, writer: Writer, skip_failed: bool) -> None:
        self.folder.reopen("samples")
        more = sum(team.gather(sum(len(each.budgets) for each in self.orders)))
        if self._stored and more:
            log.info("Keeping %d replies, and writing %d more.", len(self._stored), more)
        log.info(Working("sampling", 0, len(self.orders)))
        try:
            writer.write(self.orders, self._done)
        except (Unanswered, KeyboardInterrupt) as error:
            for pending, _ in self._owners:
                self._flush(pending)
            skippable = isinstance(error, SomeUnanswered)
            if isinstance(error, KeyboardInterrupt):
                raise
            if not (skippable and skip_failed):
                cure = "Run the same command to ask again" + ", or add --skip-failed" * skippable
                raise Unanswered(f"{error} None was scored. {cure}.") from None
            log.warning("%s", error)
        for pending in self._checking:
            self._flush(pending)
        self.tokens = sum(team.gather(self.tokens))
        self.folder.merge("samples")

    def _done(self, place: int, replies: list[tuple[Trace, Reply]]) -> None:
        pending, sample = self._owners[place]
        for budget, (trace, reply) in zip(self.orders[place].budgets, replies, strict=True):
            pending.replies[budget.most if budget else None].append((sample, trace, reply))
        pending.awaited -= 1
        pending.checks += filter(None, (begin(reply) for _, reply in replies))
        # Sampling goes on while programs run.
        waiting, self._checking = [*self._checking, *[pending] * (self.eager or not pending.awaited)], []
        for each in waiting:
            if all(check.done() for check in each.checks):
                self._flush(each)
            else:
                self._checking.append(each)
        self._finished += 1
        self.tokens += replies[0][0].size
        log.info(Working(f"sampling: {self.tokens:,} tokens", self._finished, len(self.orders)))
        if time.monotonic() - self._told > TELL_SECONDS:
            self._told = time.monotonic()
            log.info("%d of %d replies, %s tokens.", self._finished, len(self.orders), f"{self.tokens:,}")

    def _flush(self, pending: _Pending) -> None:
        replies, pending.replies = pending.replies, defaultdict(list)
        if replies:
            rows = [_row(pending, most, each, self.scorer) for most, each in replies.items()]
            self.folder.append_own("samples", rows)


@team.leading
def _stored(folder: RunFolder) -> set[tuple[str, str, int | None, int]]:
    return {
        (row["set"], row["id"], row["budget"], s["sample"]) for row in folder.read("samples") for s in row["samples"]
    }


def _row(pending: _Pending, budget: int | None, written: list[tuple[int, Trace, Reply]], scorer: Rewards | None) -> Row:
    numbers, traces, replies = map(list, zip(*sorted(written, key=lambda each: each[0]), strict=True))
    row = group_row(Group(pending.problem, traces, replies, Rewards().score(replies), budget), "eval", 0)
    for sample, number, trace, reply in zip(row["samples"], numbers, traces, replies, strict=True):
        sample |= {"sample": number, "confidence": confidence(trace.confidences), "opened": reply.opened}
        sample["prompt_tokens"] = len(trace.prompt) or trace.counted_prompt
    return _scored({"set": pending.set_name, **row}, pending.problem, scorer)


def _scored(row: Row, problem: Problem, scorer: Rewards | None) -> Row:
    replies = [Reply(problem, each["response"], each["token_ids"], each["opened"]) for each in row["samples"]]
    scores = [each.reward for each in scorer.score(replies)] if scorer else [None] * len(replies)
    samples = [each | {"score": score} for each, score in zip(row["samples"], scores, strict=True)]
    return row | {"samples": samples}


@team.leading
def rescore(folder: RunFolder, sets: Sets, scorer: Rewards | None) -> None:
    """Stored scores are never trusted, since a scorer may depend on files and values that have changed."""
    problems = {(name, problem.id): problem for name, each in sets.items() for problem in each}

    def is_stale(row: Row) -> bool:
        scored = scorer or any(each["score"] is not None for each in row["samples"])
        return bool(scored) and (row["set"], row["id"]) in problems

    if any(map(is_stale, folder.read("samples"))):
        rows = folder.read("samples")
        folder.rewrite("samples", (_scored(r, problems[r["set"], r["id"]], scorer) if is_stale(r) else r for r in rows))


def complete(folder: RunFolder, sets: Sets, budgets: Budgets, count: int) -> Samples:
    """The samples that are asked for now, of the problems that have them all. The folder may hold others."""
    stored = gather(folder.read("samples"))
    ceilings = [budget.most if budget else None for budget in reversed(budgets)]
    samples: Samples = {most: {} for most in ceilings}
    for key in sorted((name, problem.id) for name, each in sets.items() for problem in each):
        groups = {most: [s for s in stored.get(most, {}).get(key, ()) if s["sample"] < count] for most in ceilings}
        for most in ceilings if all(len(group) == count for group in groups.values()) else ():
            samples[most][key] = groups[most]
    if not samples[ceilings[0]]:
        raise Unanswered("No problem got all of its replies.")
    return samples

"""Sampling whatever an evaluation still lacks, and appending it to the run folder as it comes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ponder.core.errors import Unanswered
from ponder.core.events import Working, log
from ponder.core.records import Group, Problem, Reply, Trace
from ponder.core.run import Row, RunFolder
from ponder.core.samples import group_row
from ponder.core.seeds import derive_seed
from ponder.evaluate.outcomes import Samples, gather
from ponder.thinking.sweep import Budgets, Order, Writer
from ponder.thinking.voting import confidence
from ponder.verify import Rewards

Sets = Mapping[str, Sequence[Problem]]


@dataclass
class _Pending:
    """A problem with samples on their way. They are written together, so that its prompt is stored once a budget."""

    set_name: str
    problem: Problem
    awaited: int = 0
    replies: dict[int | None, list[tuple[int, Trace, Reply]]] = field(default_factory=lambda: defaultdict(list))


def collect(
    writer: Writer,
    folder: RunFolder,
    sets: Sets,
    budgets: Budgets,
    samples: int,
    seed: int,
    scorer: Rewards | None,
) -> None:
    stored = {
        (row["set"], row["id"], row["budget"], each["sample"])
        for row in folder.read("samples")
        for each in row["samples"]
    }
    orders: list[Order] = []
    owners: list[tuple[_Pending, int]] = []
    for name, problems in sets.items():
        for index, problem in enumerate(problems):
            pending = _Pending(name, problem)
            for sample in range(samples):
                if missing := [
                    each for each in budgets if (name, problem.id, each and each.most, sample) not in stored
                ]:
                    orders.append(Order(problem, derive_seed(derive_seed(seed, "eval"), index, sample), missing))
                    owners.append((pending, sample))
                    pending.awaited += 1
    if stored and orders:
        log.info("Keeping %d replies, and writing %d more.", len(stored), sum(len(each.budgets) for each in orders))
    finished = 0

    def flush(pending: _Pending) -> None:
        replies, pending.replies = pending.replies, defaultdict(list)
        folder.append("samples", [_row(pending, most, each, scorer) for most, each in replies.items()])

    def done(place: int, replies: list[tuple[Trace, Reply]]) -> None:
        nonlocal finished
        pending, sample = owners[place]
        for budget, (trace, reply) in zip(orders[place].budgets, replies, strict=True):
            pending.replies[budget.most if budget else None].append((sample, trace, reply))
        pending.awaited -= 1
        if not pending.awaited:
            flush(pending)
        finished += 1
        log.info(Working("evaluating", finished, len(orders)))

    log.info(Working("evaluating", 0, len(orders)))
    try:
        writer.write(orders, done)
    except (Unanswered, KeyboardInterrupt):
        for pending, _ in owners:
            if pending.replies:
                flush(pending)
        raise


def _row(pending: _Pending, budget: int | None, written: list[tuple[int, Trace, Reply]], scorer: Rewards | None) -> Row:
    numbers, traces, replies = map(list, zip(*sorted(written, key=lambda each: each[0]), strict=True))
    row = group_row(Group(pending.problem, traces, replies, Rewards().score(replies), budget), "eval", 0)
    for sample, number, trace, reply in zip(row["samples"], numbers, traces, replies, strict=True):
        sample |= {"sample": number, "confidence": confidence(trace.confidences), "opened": reply.opened}
    return _scored({"set": pending.set_name, **row}, pending.problem, scorer)


def _scored(row: Row, problem: Problem, scorer: Rewards | None) -> Row:
    replies = [Reply(problem, each["response"], each["token_ids"], each["opened"]) for each in row["samples"]]
    scores = [each.reward for each in scorer.score(replies)] if scorer else [None] * len(replies)
    samples = [each | {"score": score} for each, score in zip(row["samples"], scores, strict=True)]
    return row | {"scorer": scorer and scorer.fingerprint(), "samples": samples}


def rescore(folder: RunFolder, sets: Sets, scorer: Rewards | None) -> None:
    """Bring stored replies up to date with a scorer that is new, or has been edited."""
    problems = {(name, problem.id): problem for name, each in sets.items() for problem in each}
    current = scorer and scorer.fingerprint()

    def is_stale(row: Row) -> bool:
        return row["scorer"] != current and (row["set"], row["id"]) in problems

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

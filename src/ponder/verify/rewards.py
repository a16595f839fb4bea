"""Rewards: the built-in two, the user's own, and their weighted sum."""

import math
from collections.abc import Sequence
from typing import Any

from ponder.core.errors import PonderError, suggest
from ponder.core.records import Reply, Score
from ponder.core.seeds import derive_seed
from ponder.verify import custom, reach
from ponder.verify.checker import Verdict, judge_all
from ponder.verify.custom import RewardFunction
from ponder.verify.extract import thinks_first
from ponder.verify.language import consistency

# Default weights. Format's is small, so that a tidy wrong reply never outranks an untidy right one.
BUILT_IN = {"accuracy": 1.0, "format": 0.1, "tests": 1.0, "language": 1.0}
DEFAULT = ("accuracy", "format")


class Rewards:
    """Scores replies. A spec is "accuracy", "format", "path/my.py:fn", "package.module:fn" or a callable."""

    def __init__(self, specs: Sequence[str | RewardFunction] = (), weights: Sequence[float] = ()) -> None:
        self.names: list[str] = []
        self._functions: dict[str, RewardFunction] = {}
        self._code: list[str] = []  # read as they load, since the files may be edited later
        for spec in specs or DEFAULT:
            self._add(spec)
        if weights and len(weights) != len(self.names):
            raise PonderError(f"{len(weights)} reward weights were given for {', '.join(self.names)}: give one each.")
        if not all(map(math.isfinite, weights)):
            raise PonderError(f"Reward weights must be finite numbers, not {list(weights)}.")
        self.weights = list(weights) or [BUILT_IN.get(name, 1.0) for name in self.names]
        self.needs_gold = not {"accuracy", "tests"}.isdisjoint(self.names)
        # What the functions passed to log_metric (averaged) and log_extra in the latest call of score().
        self.metrics: dict[str, float] = {}
        self.extras: dict[str, list[Any]] = {}

    def _add(self, spec: str | RewardFunction) -> None:
        if isinstance(spec, str) and spec in BUILT_IN:
            if spec in self.names:
                raise PonderError(f"Reward {spec!r} is named twice. Give it a larger weight instead.")
            self.names.append(spec)
            return
        if not callable(spec) and not (isinstance(spec, str) and ":" in spec.strip(":")):
            raise PonderError(
                f"Unknown reward {spec!r}: use {', '.join(BUILT_IN)}, model:ID, judge:ID, path/my.py:function or "
                f"package.module:function.{suggest(str(spec), BUILT_IN)}"
            )
        function = custom.load(spec) if isinstance(spec, str) else spec
        name = stem = custom.name_of(function)
        copies = 1
        while name in self.names or name in BUILT_IN:
            copies += 1
            name = f"{stem}_{copies}"
        self.names.append(name)
        self._functions[name] = function
        self._code += reach.code_of(function, spec)

    def fingerprint(self) -> str:
        """A hash of the user's code, by which an edit is noticed."""
        return f"{derive_seed(*self._code):x}"

    def score(
        self,
        replies: Sequence[Reply],
        *,
        step: int = 0,
        max_steps: int = 0,
        tokenizer: Any = None,
        chat: bool = True,
    ) -> list[Score]:
        """One score a reply. The tokenizer supplies `completion_ids` for replies that came as text alone."""
        theirs: dict[str, list[float | None]] = {}
        if self._functions and replies:
            state = custom.TrainerState(step, max_steps)
            theirs = self._call(custom.arguments(replies, tokenizer, chat) | {"trainer_state": state})
        return [
            self._combine(replies[i], verdict, {name: values[i] for name, values in theirs.items()})
            for i, verdict in enumerate(judge_all(replies))
        ]

    def _call(self, kwargs: dict[str, Any]) -> dict[str, list[float | None]]:
        logged: dict[str, list[float]] = {}
        self.extras = {}

        def log_metric(name: str, value: float) -> None:
            logged.setdefault(name, []).append(float(value))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            self.extras.setdefault(column, []).extend(values)

        results = custom.call(self._functions, kwargs | {"log_metric": log_metric, "log_extra": log_extra})
        self.metrics = {name: sum(values) / len(values) for name, values in logged.items()}
        return results

    def _combine(self, reply: Reply, verdict: Verdict, theirs: dict[str, float | None]) -> Score:
        known = theirs | {
            "accuracy": None if verdict.correct is None else float(verdict.correct),
            "tests": None if verdict.correct is None else float(verdict.correct or verdict.share),
            "language": consistency(reply) if "language" in self.names else None,
            "format": float(verdict.answer is not None and thinks_first(reply.text, reply.opened)),
        }
        parts = {name: known[name] for name in self.names}
        terms = [w * part for w, part in zip(self.weights, parts.values(), strict=True) if part is not None]
        # Without its accuracy a reply would rank as wrong, unless its row is one for the user's functions.
        for_theirs = not reply.problem.checkable and any(part is not None for part in theirs.values())
        unscorable = not terms or (self.needs_gold and verdict.correct is None and not for_theirs)
        return Score(
            None if unscorable else sum(terms), verdict.correct, verdict.answer, parts, verdict.status, verdict.detail
        )

"""An evaluation's summary: every figure comes from its samples alone."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import TypeVar

from ponder.core import estimates
from ponder.core.estimates import Estimate, stated
from ponder.core.run import Row
from ponder.core.statistics import mean
from ponder.evaluate.outcomes import Key, Outcome, Outcomes, Samples, Setting, outcomes

T = TypeVar("T")


def summarise(samples: Samples, least: int = 0) -> Row:
    """With several sets, each figure is the mean of theirs, and `sets` holds their own."""
    found = outcomes(samples)
    results = curve(samples, found)
    names = sorted({name for problems in samples.values() for name, _ in problems})
    sets = {
        name: [
            _result(budget, own, {setting: _of_set(each, name) for setting, each in found.items()})
            for budget, problems in samples.items()
            if (own := _of_set(problems, name))
        ]
        for name in names
        if len(names) > 1
    }
    return {"results": results, "sets": sets, **_s1(results, samples, least), **_choice(found)}


def curve(samples: Samples, found: Outcomes) -> list[Row]:
    return [_result(budget, problems, found) for budget, problems in samples.items()]


def paired(before: Mapping[Key, Outcome], after: Mapping[Key, Outcome]) -> Estimate | None:
    """The gain in accuracy, over the problems that both have."""
    gains = {key: after[key].score - before[key].score for key in before if key in after}
    return _over_sets(gains, estimates.difference)


def _result(budget: int | None, problems: Mapping[Key, list[Row]], found: Outcomes) -> Row:
    def average(figure: Callable[[Row], float | None]) -> float | None:
        return _mean({key: mean(map(figure, group)) for key, group in problems.items()})

    own = [_figures(setting, each) for setting, each in found.items() if setting.budget == budget and each]
    single = found.get(Setting(budget), {})
    return {
        "budget": budget,
        **stated(_accuracy(single)),
        "thinking_tokens": average(lambda each: each.get("thinking_tokens")),
        "total_tokens": average(lambda each: each.get("completion_tokens")),
        "truncated": average(lambda each: each.get("stop") == "length"),
        "forced": average(lambda each: each.get("closed") is not None),
        "unanswered": average(lambda each: each["answer"] is None),
        "problems": len(problems),
        "samples": min(map(len, problems.values())),
        "ungraded": sum(each["correct"] is None for group in problems.values() for each in group),
        "verdicts": dict(Counter(s["verdict"] for group in problems.values() for s in group if "verdict" in s)),
        "pass_at": [each for each in own if each["method"] == "pass"],
        "votes": [each for each in own if each["method"] not in ("single", "pass")],
    }


def _figures(setting: Setting, each: Mapping[Key, Outcome]) -> Row:
    tokens = _mean({key: outcome.tokens for key, outcome in each.items()})
    return {**setting._asdict(), **stated(_accuracy(each)), "total_tokens": tokens}


def _s1(results: Sequence[Row], samples: Samples, least: int) -> Row:
    """Control is the share of replies that kept their budget. Scaling is the mean slope between any two budgets."""
    kept = (
        min(least, budget) <= each["thinking_tokens"] <= budget
        for budget, problems in samples.items()
        if budget is not None
        for group in problems.values()
        for each in group
    )
    points = [(each["thinking_tokens"], each["accuracy"]) for each in results if each["accuracy"] is not None]
    slopes = ((f_b - f_a) / (b - a) for (a, f_a), (b, f_b) in combinations(points, 2) if a != b)
    return {"control": mean(kept), "scaling": mean(slopes)}


def _choice(found: Outcomes) -> Row:
    """The most accurate setting, and the cheapest one that it does not beat by more than the paired interval."""
    usable = {setting: _figures(setting, each) for setting, each in found.items() if setting.method != "pass"}
    by_cost = sorted(usable, key=lambda setting: usable[setting]["total_tokens"] or setting.samples)
    if len(by_cost) < 2:
        return {"best": None, "cheapest": None}
    best = max(by_cost, key=lambda setting: usable[setting]["accuracy"])
    gaps = ((setting, paired(found[setting], found[best])) for setting in by_cost)
    cheapest, gap = next((setting, gap) for setting, gap in gaps if gap and gap.low <= 0)
    return {"best": usable[best], "cheapest": usable[cheapest] | {"behind_best": stated(gap, "difference")}}


def _accuracy(each: Mapping[Key, Outcome]) -> Estimate | None:
    return _over_sets({key: outcome.score for key, outcome in each.items()}, estimates.accuracy)


def _over_sets(values: Mapping[Key, float], estimate: Callable[[Sequence[float]], Estimate]) -> Estimate | None:
    return estimates.average([estimate(each) for each in _by_set(values)]) if values else None


def _mean(values: Mapping[Key, float | None]) -> float | None:
    return mean(map(fmean, _by_set({key: value for key, value in values.items() if value is not None})))


def _by_set(values: Mapping[Key, float]) -> Iterable[list[float]]:
    sets = defaultdict(list)
    for (name, _), value in values.items():
        sets[name].append(value)
    return sets.values()


def _of_set(values: Mapping[Key, T], name: str) -> dict[Key, T]:
    return {key: value for key, value in values.items() if key[0] == name}

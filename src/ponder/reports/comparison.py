"""Several runs on one page, each against the first, problem by problem."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ponder.core.estimates import stated
from ponder.core.events import log
from ponder.core.fields import flag
from ponder.core.run import Row, RunFolder
from ponder.data.splits import digest, question_key
from ponder.evaluate.figures import curve, paired
from ponder.evaluate.outcomes import Key, Outcome, gather, outcomes
from ponder.reports import wording
from ponder.reports.charts import Chart, series
from ponder.reports.evaluation import BANDS, TOKENS
from ponder.reports.page import Page
from ponder.reports.samples import clip, question

MOST_FLIPS = 25  # shown for each direction


@dataclass(frozen=True)
class _Run:
    name: str
    folder: RunFolder
    sets: dict[str, str]  # the set of each question, as the first run that has it names it

    def rows(self) -> Iterator[Row]:
        """Its last evaluation. Problems go by their question, since ids depend on the source and the seed."""
        last = max((each["step"] for each in self.folder.read("evaluations")), default=0)
        added = question_key([{"role": "user", "content": self.folder.config().get("instruction") or ""}])
        for row in self.folder.read("samples"):
            if (row["phase"], row["step"]) == ("eval", last):
                asked = question_key(row["messages"]).removesuffix(added)
                name = digest(f"{asked}\n{row['gold']}")
                yield row | {"id": name, "set": self.sets.setdefault(name, row.get("set", ""))}


def add_comparison(page: Page, folders: Mapping[str, RunFolder]) -> list[Row]:
    """Returns the paired differences."""
    sets: dict[str, str] = {}
    runs = [_Run(name, folder, sets) for name, folder in folders.items()]
    samples = {run.name: gather(run.rows()) for run in runs}
    found = {name: outcomes(each, votes=False) for name, each in samples.items()}
    curves = {name: curve(each, found[name]) for name, each in samples.items() if each}
    steps = {run.name: list(run.folder.read("evaluations")) for run in runs}
    by_tokens = [series(name, results, "total_tokens", label="budget") for name, results in curves.items()]
    by_step = [series(name, rows, "step") for name, rows in steps.items()]
    page.plot(
        [
            Chart("thinking", "Accuracy against tokens", TOKENS, "accuracy", by_tokens, log=True, caption=BANDS),
            Chart("accuracy", "Held-out accuracy in training", "step", "accuracy", by_step, caption=BANDS),
        ]
    )
    page.table(wording.results_table("run, at its largest budget", {name: each[-1] for name, each in curves.items()}))
    scores = {name: {setting.budget: each for setting, each in own.items()} for name, own in found.items()}
    differences = []
    for other in runs[1:]:
        page.heading(f"{other.name} against {runs[0].name}")
        differences += _add_pair(page, runs[0], other, scores[runs[0].name], scores[other.name])
    return differences


_Scores = dict[int | None, dict[Key, Outcome]]


def _add_pair(page: Page, first: _Run, other: _Run, before: _Scores, after: _Scores) -> list[Row]:
    if not (before and after):
        return _unpaired(page, f"{(other if before else first).name} has no graded held-out replies: run ponder eval.")
    pairs = [(each, each) for each in before if each in after] or [(list(before)[-1], list(after)[-1])]
    differences: list[Row] = []
    table = [["budget", "problems", "difference (95% interval)", "gained", "lost"]]
    flips: dict[str, list[Key]] = {}
    for old, new in pairs:
        if not (gain := paired(before[old], after[new])):
            continue
        changes = {key: after[new][key].score - each.score for key, each in before[old].items() if key in after[new]}
        # With several samples, a problem flips if its share of right replies moves by a half or more.
        flips = {way: [k for k in changes if sign * changes[k] >= 0.5] for way, sign in (("gained", 1), ("lost", -1))}
        counts = {"problems": len(changes), **{way: len(keys) for way, keys in flips.items()}}
        about = {"run": other.name, "against": first.name, "budget": new, "against_budget": old}
        differences.append(about | stated(gain, "difference") | counts)
        name = " against ".join(dict.fromkeys(wording.budget({"budget": each}) for each in (new, old)))
        table.append([name, str(len(changes)), wording.points(differences[-1]), *(str(len(k)) for k in flips.values())])
    if not differences:
        return _unpaired(page, f"{other.name} and {first.name} have no problem in common, so nothing is paired.")
    last = differences[-1]
    verdict = "better" if last["ci_low"] > 0 else "worse" if last["ci_high"] < 0 else "not measurably different"
    page.say(f"{other.name} is {verdict}: {wording.points(last)} on {last['problems']} problems.", "verdict")
    theirs = first.folder.defaults()
    for name, value in other.folder.defaults().items():
        if theirs.get(name, value) != value:
            _caution(page, f"By default {other.name} had {flag(name)} {value}, and {first.name} had {theirs[name]}.")
    page.table(table)
    _add_flips(page, flips, [(first, last["against_budget"]), (other, last["budget"])])
    return differences


def _unpaired(page: Page, reason: str) -> list[Row]:
    _caution(page, reason)
    return []


def _caution(page: Page, text: str) -> None:
    page.say(text)
    log.warning("%s", text)


def _add_flips(page: Page, flips: dict[str, list[Key]], sides: list[tuple[_Run, int | None]]) -> None:
    wanted = {key[1] for keys in flips.values() for key in keys[:MOST_FLIPS]}
    rows = [{r["id"]: r for r in run.rows() if r["id"] in wanted and r["budget"] == budget} for run, budget in sides]
    for way, keys in flips.items():
        if keys:
            page.say(f"{len(keys)} {way}" + f", of which {MOST_FLIPS} are shown" * (len(keys) > MOST_FLIPS) + ":")
        for _, name in keys[:MOST_FLIPS]:
            quotes = [(f"Question. The gold: {rows[0][name]['gold']}", question(rows[0][name]))]
            for (run, _), own, right in zip(sides, rows, (way == "lost", way == "gained"), strict=True):
                sample = max(own[name]["samples"], key=lambda each: each["correct"] is right)
                quotes.append((f"{run.name}: {'right' if sample['correct'] else 'wrong'}", clip(sample["response"])))
            page.fold(quotes[0][1][:200], quotes)

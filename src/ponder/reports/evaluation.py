"""An evaluation's part of the page."""

from dataclasses import replace

from ponder.core.run import Row, RunFolder
from ponder.evaluate.figures import summarise
from ponder.evaluate.outcomes import gather
from ponder.reports import wording
from ponder.reports.charts import Chart, Series, series
from ponder.reports.page import Page

TOKENS = "tokens for each problem (log scale)"
BANDS = "Bands are 95% intervals over problems."


def summary_of(folder: RunFolder) -> Row | None:
    """A finished evaluation's figures, or those of a live one so far."""
    if summary := folder.summary():
        return summary
    samples = gather(folder.read("samples"))
    return summarise(samples, folder.config()["min_thinking"]) if samples else None


def add_evaluation(page: Page, folder: RunFolder) -> None:
    if not (summary := summary_of(folder)):
        page.say("No reply has been graded yet.")
        return
    if advice := wording.advice(summary):
        page.say(advice, "verdict")
    page.plot(
        [_thinking(summary), *([_voting(summary), _frontier(summary)] if summary["results"][-1]["votes"] else [])]
    )
    for heading, table in wording.evaluation_tables(summary).items():
        page.heading(heading)
        page.table(table)
    for note in wording.notes(summary):
        page.say(note, "note")


def _thinking(summary: Row) -> Chart:
    results = summary["results"]
    lines = [series("mean", results, "total_tokens", label="budget")]
    lines += [
        replace(series(name, each, "total_tokens"), band=(), look="dashed") for name, each in summary["sets"].items()
    ]
    budgeted = results[0]["budget"] is not None
    caption = f"One sample. {'Each point is labelled with its thinking budget. ' * budgeted}{BANDS}"
    return Chart(
        "thinking", "Thinking longer" if budgeted else "Accuracy", TOKENS, "accuracy", lines, True, caption=caption
    )


def _voting(summary: Row) -> Chart:
    largest = summary["results"][-1]
    lines = []
    for method, name in wording.METHODS.items():
        if rows := [each for each in largest["votes"] + largest["pass_at"] if each["method"] == method]:
            line = series(name, [largest | {"samples": 1}, *rows], "total_tokens", label="samples")
            plain = replace(line, band=(), labels=(), look="dashed" if method == "pass" else "line")
            lines.append(line if method == "majority" else plain)
    at = "" if largest["budget"] is None else f"At budget {largest['budget']}. "
    caption = f"{at}Labels count the samples. pass@k is a ceiling: it needs the gold to pick the right one."
    return Chart("voting", "Voting more", TOKENS, "accuracy", lines, True, caption=caption)


def _frontier(summary: Row) -> Chart:
    results = summary["results"]
    votes = [each for result in results for each in result["votes"]]
    frontier: list[Row] = []
    for each in sorted(results + votes, key=lambda each: each["total_tokens"]):
        if each["accuracy"] is not None and (not frontier or each["accuracy"] > frontier[-1]["accuracy"]):
            frontier.append(each)

    def dots(name: str, rows: list[Row]) -> Series:
        return replace(series(name, rows, "total_tokens"), band=(), look="dots")

    lines = [series("best for its cost", frontier, "total_tokens"), dots("one sample", results), dots("a vote", votes)]
    lines.append(replace(dots("cheapest that is good enough", [summary["cheapest"] or {}]), look="star"))
    caption = "Every budget with every way of voting. The line joins those that nothing cheaper beats."
    return Chart("frontier", "The frontier", TOKENS, "accuracy", lines, True, caption=caption)

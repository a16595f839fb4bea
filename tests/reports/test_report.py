import json
import os
import shutil
from xml.etree import ElementTree

import pytest
from runs import REWARDS

import ponder
from ponder.reports import samples
from ponder.reports.charts import Chart, Series, draw

HOSTILE = '</script><img src=x onerror="document.title=1"><script>document.title=2</script> $a_$ &lt; <!--'
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture(scope="module")
def runs(reasoner, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    shared = {"model": reasoner[0], "data": reasoner[1], "max_tokens": 12, "dtype": "float32"}
    ponder.eval(out=folder / "long", budgets="0,4,30", samples=4, **shared)
    ponder.eval(out=folder / "short $x_$ <b>", budgets="1", **shared)
    training = {"steps": 3, "kl": 0.01, "budget": 12, "reward": f"{REWARDS}:parity", "prompts_per_step": 2}
    ponder.grpo(out=folder / "grpo", **training, **shared)
    return folder


@pytest.fixture(scope="module")
def browser():
    if not (program := os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH, or named in CHROMIUM")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a file offline. The page may neither fail nor ask for anything."""
    page, troubles = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or troubles.append(request.url))
    yield lambda path: page.goto(path.as_uri()) and page
    assert not troubles


def rewrite(source, target, change):
    shutil.copytree(source, target)
    rows = [json.loads(line) for line in (target / "samples.jsonl").read_text().splitlines()]
    for row in rows:
        change(row)
    (target / "samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return target


def titles(page):
    return [each.get_attribute("aria-label") for each in page.locator("figure > svg").all()]


def test_an_evaluation_shows_its_curves_and_its_samples_can_be_filtered(runs, visit):
    page = visit(runs / "long/report.html")
    assert titles(page) == ["Thinking longer", "Voting more", "The frontier"]
    assert "Cheapest setting" in page.inner_text(".verdict")
    assert page.inner_text("#count") == "120 of 120"
    page.click("#more")
    assert page.locator("#samples details").count() == 120
    page.select_option("#where", "sums.jsonl, budget 30")
    page.fill("#search", "7+3?")
    assert page.inner_text("#count") == "4 of 120"
    page.select_option("#kind", "right")
    page.click("#samples summary")
    assert "<think>7 8 9 10</think>#### 10" in page.inner_text("#samples details")


def test_training_shows_its_curves_and_first_reflections_and_text_stays_text(runs, visit, tmp_path):
    def reflect(row):
        row["messages"][-1]["content"] = row["gold"] = HOSTILE
        row["samples"][0] |= {"response": "Wait, " * (row["step"] >= 2) + HOSTILE + "\ud800", "answer": HOSTILE}

    folder = rewrite(runs / "grpo", tmp_path / "run", reflect)
    ponder.report(runs=folder)
    page = visit(folder / "report.html")
    assert titles(page) == [
        *("Accuracy", "Accuracy against compute", "Reward", "Reply length", "Entropy"),
        *("KL from the starting model", "Replies with a reflection word"),
    ]
    assert "Step 2: “Wait”" in page.inner_text("details[open]")
    assert HOSTILE in page.inner_text("details[open]")
    page.click("#samples summary")
    assert page.inner_text("#samples details").count(HOSTILE) == 5
    assert (page.title(), page.locator("img").count()) == ("ponder grpo: run", 0)


def test_runs_are_compared_in_pairs_with_the_problems_that_flipped(runs, visit, tmp_path):
    def spoil(row):
        if row["gold"] in ("3", "4", "5"):
            row["samples"] = [each | {"correct": False, "response": HOSTILE} for each in row["samples"]]

    spoilt = rewrite(runs / "long", runs / "spoilt", spoil)
    summary = ponder.report(runs=[runs / "long", spoilt, runs / "short $x_$ <b>", runs / "grpo"], out=tmp_path)
    [loss] = [each for each in summary["differences"] if (each["run"], each["budget"]) == ("spoilt", 30)]
    assert (loss["difference"], loss["lost"], loss["gained"], loss["problems"]) == (pytest.approx(-0.3), 3, 0, 10)
    assert summary["differences"][-1]["problems"] == 2  # those that the training run held out
    page = visit(tmp_path / "comparison.html")
    assert "short $x_$ <b> is worse" in page.inner_text("main")
    page.click("summary")
    assert HOSTILE in page.inner_text("details[open]")


@pytest.mark.parametrize("name", ["long", "grpo"])
def test_a_live_run_is_reported_as_far_as_it_has_come(runs, name, tmp_path):
    folder = shutil.copytree(runs / name, tmp_path / "live")
    (folder / "summary.json").unlink()
    for share in (0.55, 0):
        for log in folder.glob("*.jsonl"):
            log.write_bytes(log.read_bytes()[: int(log.stat().st_size * share)])
        ponder.report(runs=folder)
        html = (folder / "report.html").read_text()
        assert ("has not finished" in html, "<svg" in html) == (True, bool(share))


def test_charts_are_saved_as_files(cli, runs, tmp_path):
    for kind in ("png", "svg"):
        assert (
            f"r-thinking.{kind}"
            in cli("report", str(runs / "short $x_$ <b>"), "--out", "r.html", "--charts", kind).stdout
        )
    assert (tmp_path / "r-thinking.png").read_bytes().startswith(b"\x89PNG")
    assert "accuracy" in ElementTree.parse(tmp_path / "r-thinking.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "DIR is required"), (["."], "not a run folder"), ([".", "--out", "a.toml"], ".html")],
)
def test_mistakes(cli, arguments, message):
    result = cli("report", *arguments)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_negative_values_stay_in_view():
    svg = draw(Chart("reward", "Reward", "step", "reward", [Series("", [1, 2], [-40, -20])], shares=False), "svg")
    assert "\u221230.0" in svg.decode()


def test_a_long_run_gives_a_page_of_bounded_size(runs):
    row = json.loads((runs / "grpo/samples.jsonl").read_text().splitlines()[-2])
    row["samples"] = [row["samples"][0] | {"response": "x" * 50_000}]
    kept, total = samples.spread(row | {"step": step} for step in range(5000))
    assert total == 5000
    assert sum(len(each["response"]) for each in kept) <= samples.MOST_CHARACTERS
    assert {int(each["where"].split("step ")[1].split(",")[0]) // 1000 for each in kept} == {0, 1, 2, 3, 4}

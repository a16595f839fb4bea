import json
from pathlib import Path

import pytest
from files import read, write

import ponder
from ponder import PonderError
from ponder.commands import running
from ponder.core.recipe import SHIPPED

RECIPE = """
[settings]
model = "{model}"
max_tokens = 24
device = "cpu"
dtype = "float32"
no_eval = true

[evaluate]
data = "sums.jsonl"
temperature = 0

[stages.base]
run = "eval"

[stages.kept]
run = "curate"
data = "sums.jsonl"
keep = 8

[stages.student]
run = "sft"
data = "@kept"
lr = 1e-2
schedule = "constant"
vary.steps = [1, 60]
"""


@pytest.fixture
def recipe(tiny_model, sums, tmp_path):
    def save(*changes):
        text = RECIPE.format(model=tiny_model)
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "mine.toml").write_text(text)
        return {"recipe": tmp_path / "mine.toml", "out": tmp_path / "out"}

    return save


@pytest.fixture
def calls(monkeypatch):
    """The steps that were run, by their --out."""
    made, run = [], running._run
    monkeypatch.setattr(running, "_run", lambda step, out: made.append(step.name) or run(step, out))
    return made


def test_arms_are_compared_and_only_what_changed_is_run_again(recipe, calls, tmp_path):
    summary = ponder.run(**recipe())
    assert list(summary["stages"]) == ["base", "student/steps=1", "student/steps=60"]
    [gain] = summary["differences"]
    assert (gain["run"], gain["against"], gain["problems"]) == ("student/steps=60", "student/steps=1", 10)
    assert gain["ci_low"] > 0
    assert "student/steps=60 is better" in Path(summary["report"]).read_text()

    calls.clear()
    assert (ponder.run(**recipe()), calls) == (summary, [])
    changed = recipe("keep = 8", "keep = 3")
    states = [step["state"] for step in ponder.run(**changed, dry_run=True)["plan"]]
    assert states == ["kept"] + ["to update"] * 5
    ponder.run(**changed)
    assert calls == ["kept", *(f"{stage}/steps={n}" for n in (1, 60) for stage in ("student", "eval-student"))]
    assert json.loads((tmp_path / "out/student/steps=60/summary.json").read_text())["problems"] == 3
    [old] = tmp_path.glob("out/replaced/*/student/steps=60/*/summary.json")
    assert json.loads(old.read_text())["problems"] == 8


def test_an_edited_input_is_noticed_and_more_steps_extend(recipe, calls, sums, tmp_path):
    one = recipe("vary.steps = [1, 60]", "steps = 2\nevaluate = false", '[stages.base]\nrun = "eval"', "")
    ponder.run(**one)
    ponder.run(**one, set="student.steps=3")
    assert (len(read(tmp_path / "out/student/metrics.jsonl")), list(tmp_path.glob("out/replaced"))) == (3, [])
    write(sums, read(sums)[:4])
    ponder.run(**one, set="student.steps=3")
    assert calls == ["kept", "student", "student", "kept", "student"]


def test_so_is_an_edit_to_a_file_that_a_scorer_imports(recipe, tmp_path):
    (tmp_path / "marks.py").write_text(
        "from scale import TOP\ndef f(completions, **_): return [TOP] * len(completions)"
    )
    scored = recipe('run = "eval"', 'run = "eval"\nscorer = "marks.py:f"', "vary.steps = [1, 60]", "steps = 1")
    (tmp_path / "scale.py").write_text("TOP = 1")
    ponder.run(**scored)
    (tmp_path / "scale.py").write_text("TOP = 10")
    assert [step["state"] for step in ponder.run(**scored, dry_run=True)["plan"]] == ["to update"] + ["kept"] * 3


def test_a_folder_can_move_and_a_stage_can_lose_its_arms(recipe, tmp_path):
    ponder.run(**recipe("[1, 60]", "[1]"))
    moved = {"out": (tmp_path / "out").rename(tmp_path / "moved")}
    ponder.run(**recipe("[1, 60]", "[1]") | moved)
    assert not (tmp_path / "moved/replaced").exists()
    assert list(ponder.run(**recipe("vary.steps = [1, 60]", "steps = 1") | moved)["stages"]) == ["base", "student"]


@pytest.mark.parametrize(("change", "message"), [("lr=1", "changes no stage"), ("student.steps=2", "arms differ in")])
def test_an_override_is_never_ignored(recipe, change, message):
    with pytest.raises(PonderError, match=message):
        ponder.run(**recipe(), set=change, dry_run=True)


def test_an_interrupted_stage_resumes(recipe, calls, monkeypatch, caplog):
    from ponder.core.interrupts import Interrupted
    from ponder.train.sft import Sft

    one, step = recipe("vary.steps = [1, 60]", "steps = 4"), Sft.step

    def stopping(self, number, tick):
        if number == 3:
            raise Interrupted(2)
        return step(self, number, tick)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Sft, "step", stopping)
        ponder.run(**one)
    caplog.set_level("INFO")
    ponder.run(**one)
    assert calls == ["base", "kept", "student", "student", "eval-student"]
    assert "Resuming after step 2" in caplog.text


def test_a_fan_carries_on_and_its_arms_stay_together(recipe):
    more = '\n[stages.again]\nrun = "sft"\nmodel = "@student"\ndata = "@kept"\nevaluate = false\n'
    more += '[stages.one]\nrun = "eval"\nmodel = "@student/seed=2"'
    plan = ponder.run(**recipe("keep = 8", "vary.seed = [1, 2]", "vary.steps = [1, 60]", more), dry_run=True)["plan"]
    again = {step["name"]: step["settings"] for step in plan if step["name"].startswith(("again", "one"))}
    assert list(again) == ["again/seed=1", "again/seed=2", "one"]
    assert again["again/seed=2"]["data"].endswith("out/kept/seed=2.jsonl")
    assert again["again/seed=2"]["model"] == again["one"]["model"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("lr =", "rl =", "Stage student: Unknown setting 'rl'"),
        ("lr = 1e-2", "lr = -1", "Stage student: --lr cannot be"),
        ('"@kept"', '"@keep"', "Did you mean '@kept'"),
        ('"@kept"', '"@base"', "needs one stage's data"),
        ("keep = 8", 'weak = "@student"', "names no earlier stage"),
        ('run = "sft"', 'run = "stf"', "run must be one of"),
        ("no_eval", "no_evals", "No stage has the setting 'no_evals'"),
        ("keep = 8", 'decontaminate = "absent.jsonl"', "no such file"),
        ("lr = 1e-2", 'model = "./absent"', "no model folder"),
        ("temperature = 0", "min_thinking = 5", "Give a budget too"),
        ("[stages.kept]", '[stages."../kept"]', "another name"),
        ("[1, 60]", "[]", "must be a list"),
        ("lr = 1e-2", "epochs = 2", "both set the run's length"),
        ('"cpu"', '"gpu"', "device is cpu"),
        ("temperature = 0", 'scorer = "absent.py:f"', "does not exist"),
        ("lr = 1e-2", 'evaluate = "false"', "true or false"),
        ("[evaluate]", "[evaluation]", "Did you mean 'evaluate'"),
    ],
)
def test_the_whole_file_is_checked_before_anything_runs(recipe, old, new, message, tmp_path):
    with pytest.raises(PonderError, match=message):
        ponder.run(**recipe(old, new))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "name", [name + size for name in ("r1-zero", "r1", "r1-distill", "limo", "z1") for size in ("", "-small")]
)
def test_each_shipped_recipe_is_sound(cli, name):
    assert str(SHIPPED / f"{name}.toml") in cli("run", name, "--dry-run").stdout
    assert not Path("runs").exists()

"""Tasks, folders, Hub ids and real benchmarks, by the names that users type."""

import subprocess
import sys

import datasets
import pytest
from shared_data import DATA, needs_data

from ponder.core.errors import PonderError
from ponder.data import load_problems
from ponder.data.tasks import TASKS

CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train.jsonl}
  - {split: test, path: main/test.jsonl}
- config_name: hard
  data_files:
  - {split: test, path: hard/test.jsonl}
---
"""


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def folder(write):
    """A data set laid out as on the Hub, under a name like a Hub id."""
    write(CARD, "acme/sums/README.md")
    for gold, part in enumerate(["main/train", "main/test", "hard/test"]):
        write([{"question": "q", "answer": f"So.\n#### {gold}"}], f"acme/sums/{part}.jsonl")


def test_a_task_takes_its_split_from_the_name_first():
    expected = TASKS["letter-count"].problems("test", 3)
    assert load_problems("letter-count", split="test", seed=3) == expected
    assert load_problems("letter-count:test", split="train", seed=3) == expected


@pytest.mark.parametrize(
    ("source", "split", "gold"),
    [
        ("acme/sums:main", "train", "0"),
        ("acme/sums:main", "test", "1"),
        ("acme/sums:main:test", "train", "1"),
        ("acme/sums:hard", "train", "2"),
    ],
)
def test_a_data_set_has_configs_and_splits(folder, source, split, gold):
    assert [problem.gold for problem in load_problems(source, split=split)] == [gold]


def test_a_data_set_of_tables_keeps_its_text(write):
    write("question;answer\nq;025\nr;None\n", "sums/test.csv")
    write("question,answer\nq,1,2\n", "sums/train.csv")
    assert [problem.gold for problem in load_problems("sums:test")] == ["025", "None"]
    with pytest.raises(PonderError, match=r"train\.csv, line 2"):
        load_problems("sums")


def test_a_saved_data_set_loads_in_its_own_order():
    rows = datasets.Dataset.from_dict({"question": ["q", "r"], "answer": [1, 2]})
    datasets.DatasetDict(train=rows.select([1, 0])).save_to_disk("saved")
    assert [problem.gold for problem in load_problems("saved")] == ["2", "1"]


def test_a_data_set_script_is_never_run(write, tmp_path):
    write("open('ran', 'w')", "sums/sums.py")
    with pytest.raises(PonderError):
        load_problems("sums")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("arithmetc", "Did you mean 'arithmetic'"),
        ("arithmetic:tset", "Did you mean 'test'"),
        ("data/trian.jsonl", "Did you mean 'train.jsonl'"),
        ("data/train", "Did you mean 'train.jsonl'"),
        ("dat/train.jsonl", "Did you mean 'data'"),
        ("data/train.jsonl:test", "a file has no configs or splits"),
        ("gsm8", "Did you mean 'gsm8k'.*a Hub id such as openai/gsm8k"),
        ("", "no such file or task"),
        pytest.param("x" * 5000, "too long", id="long"),
        ("notes", "this folder is not a data set"),
        ("broken", "cannot be read"),
        ("acme/sums", "main.* acme/sums:CONFIG"),
        ("acme/sums:mian", "main.* acme/sums:CONFIG"),
        ("acme/sums:main:tst", "no split 'tst', only train, test. Did you mean 'test'"),
        ("acme/sums:a:b:c", "ID:CONFIG:SPLIT"),
        ("someone/absent", "no such file, and the Hub did not supply someone/absent"),
    ],
)
def test_a_wrong_source_gets_its_cure(folder, write, source, message):
    write([{"question": "q", "answer": 1}], "data/train.jsonl")
    write("", "notes/.keep")
    write('{"question": "q"}\n{"quest', "broken/train.jsonl")
    with pytest.raises(PonderError, match=message):
        load_problems(source)


def test_a_task_without_traces_is_refused_for_fine_tuning():
    with pytest.raises(PonderError, match="no worked traces"):
        load_problems("countdown:test", need=("question", "response"))


def test_a_text_file_needs_no_heavy_import(write):
    source = write([{"question": "q", "answer": 1}])
    program = (
        f"import sys, ponder.data; ponder.data.load_problems({source!r}); "
        "assert not {'torch', 'transformers', 'datasets', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@needs_data
@pytest.mark.parametrize(
    ("name", "count", "first_gold"),
    [
        ("gsm8k_test.jsonl", 1319, "18"),
        ("math500.jsonl", 500, r"\left( 3, \frac{\pi}{2} \right)"),
        ("aime24.jsonl", 30, "204"),
        ("aime25.jsonl", 30, "468"),
        ("aime_1983_2023.json.gz", 975, "60"),
        ("amc23.jsonl", 40, "27"),
        ("olympiadbench.jsonl.gz", 675, "2"),
        ("minerva.jsonl", 272, "1.6"),
        ("limo_cn_math_2024.jsonl", 30, r"\frac{5}{17}"),
        ("limo_gaokao.jsonl", 79, None),
        ("limo_kaoyan.jsonl", 199, "B"),
        ("limo_grade_school_math.jsonl", 210, "6"),
        ("mmlu_stem.jsonl.gz", 3018, "C"),
    ],
)
def test_a_benchmark_loads_with_no_flags(name, count, first_gold):
    problems = load_problems(str(DATA / "benchmarks" / name))
    assert len({problem.id for problem in problems}) == len(problems) == count
    assert first_gold in (None, problems[0].gold)


@needs_data
def test_math_train_loses_only_its_four_blank_golds(caplog):
    assert len(load_problems(str(DATA / "benchmarks" / "math_train.json.gz"), skip_bad_rows=True)) == 7470
    assert "4 of 7,474 rows" in caplog.text


@needs_data
def test_published_replies_load_for_grading():
    source = str(DATA / "graded" / "math_cot_8_samples.jsonl.gz")
    assert len(load_problems(source, need=("gold", "response"))) == 800

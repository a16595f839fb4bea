"""Benchmarks by name, through the real loading code, on local folders that are laid out as the Hub's are."""

import json
from collections import Counter

import datasets
import pytest
from shared_data import DATA, needs_data

from ponder.core.errors import PonderError
from ponder.core.fields import NAMES
from ponder.data import load_problems
from ponder.data.benchmarks import BENCHMARKS, STEM
from ponder.data.files import read_file


@pytest.fixture
def publish(tmp_path, write, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def publish(hub_id, config, split, rows, file="rows.jsonl"):
        card = {"configs": [{"config_name": config, "data_files": [{"split": split, "path": file}]}]}
        write(f"---\n{json.dumps(card)}\n---\n", f"{hub_id}/README.md")
        write(rows, f"{hub_id}/{file}")

    return publish


@needs_data
@pytest.mark.parametrize(
    ("name", "file", "place", "columns"),
    [
        ("GSM8K", "gsm8k_test.jsonl", "openai/gsm8k main test", "question answer"),
        ("MATH-500", "math500.jsonl", "HuggingFaceH4/MATH-500 default test", "problem answer solution"),
        ("aime24", "aime24.jsonl", "HuggingFaceH4/aime_2024 default train", "problem answer solution"),
        ("AIME25", "aime25.jsonl", "yentinglin/aime_2025 default train", "problem answer"),
        ("amc23", "amc23.jsonl", "knoveleng/AMC-23 default train", "problem answer"),
        (
            "olympiadbench",
            "olympiadbench.jsonl.gz",
            "Hothan/OlympiadBench OE_TO_maths_en_COMP train",
            "question final_answer unit solution",
        ),
        ("minerva", "minerva.jsonl", "knoveleng/Minerva-Math default train", "problem solution"),
        ("mmlu_stem", "mmlu_stem.jsonl.gz", "cais/mmlu all test", "question choices answer type"),
    ],
)
def test_a_name_gives_the_problems_of_its_file(publish, name, file, place, columns):
    path = DATA / "benchmarks" / file
    rows = [{c.replace("type", "subject"): row.cells[c] for c in columns.split()} for row in read_file(path, ())]
    if name == "mmlu_stem":
        assert {row["subject"] for row in rows} == STEM
        rows.append(rows[0] | {"subject": "world_religions"})
    publish(*place.split(), rows)
    named, by_path = load_problems(name, split="test"), load_problems(str(path))
    assert [(each.messages, each.gold) for each in named] == [(each.messages, each.gold) for each in by_path]


def test_gpqas_options_are_shuffled_by_the_seed(publish):
    header = "Pre-Revision Question,Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3\n"
    lines = "".join(f"old,Which {n}?,right,one,two,three\n" for n in range(200))
    publish("Idavidrein/gpqa", "gpqa_diamond", "train", header + lines, "gpqa_diamond.csv")
    problems = load_problems("gpqa-diamond", split="test", seed=1)
    assert all(f"\n{each.gold}. right" in each.messages[0]["content"] for each in problems)
    assert all(each.messages[0]["content"].count("\n") == 5 for each in problems)
    assert min(Counter(each.gold for each in problems)[letter] for letter in "ABCD") > 30
    assert problems == load_problems("Idavidrein/gpqa/gpqa_diamond.csv", seed=1)
    assert problems != load_problems("gpqa-diamond", split="test", seed=2)


def test_a_gated_set_says_how_to_get_in(publish, monkeypatch):
    def refuse(name, config):
        raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{name}' is a gated dataset on the Hub.")

    monkeypatch.setattr(datasets, "load_dataset_builder", refuse)
    with pytest.raises(
        PonderError, match=r"Accept its terms at huggingface.co/datasets/Idavidrein/gpqa.*hf auth login"
    ):
        load_problems("gpqa-diamond", split="test")


def test_test_problems_are_not_trained_on_by_accident(publish):
    publish("HuggingFaceH4/aime_2024", "default", "train", [{"problem": "q", "answer": "025"}])
    with pytest.raises(PonderError, match="test problems only"):
        load_problems("aime24", split="train")
    assert len(load_problems("aime24:test", split="train")) == 1


def test_a_name_wins_over_a_folder_that_has_it():
    assert set(BENCHMARKS) < NAMES

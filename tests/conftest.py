import json
import os

import pytest
import torch
from click.testing import CliRunner
from hypothesis import settings
from runs import write_sums

from ponder.cli import main

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_sessionstart():
    from ponder.models import quantized

    quantized.import_safely()  # or a test that uses peft itself would have bitsandbytes fetch a kernel


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import tiny

    return tiny.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def sums(tmp_path):
    """A file of ten problems with traces."""
    return write_sums(tmp_path / "sums.jsonl", 10)


@pytest.fixture(scope="session")
def reasoner(tmp_path_factory):
    """A tiny model that has learnt ten sums, and must count up in its thinking to get them. Also its problems."""
    import tiny

    import ponder

    folder = tmp_path_factory.mktemp("reasoner")
    rows = [
        {
            "question": f"{n}+3?",
            "answer": str(n + 3),
            "response": f"<think>{n} {n + 1} {n + 2} {n + 3}</think>#### {n + 3}",
        }
        for n in range(10)
    ]
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"steps": 200, "lr": 1e-2, "device": "cpu", "dtype": "float32"}
    ponder.sft(model=tiny.save(folder / "base"), data=folder / "sums.jsonl", out=folder / "run", **settings)
    return str(folder / "run"), str(folder / "sums.jsonl")


@pytest.fixture(autouse=True)
def quick_charts(request, monkeypatch):
    """Every run ends with a report, whose charts take longer than a tiny run does. Tests of reports draw them."""
    if request.path.parent.name == "commands":
        monkeypatch.setattr("ponder.reports.page.draw", lambda chart, kind: b"<svg></svg>")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, **options: CliRunner().invoke(main, arguments, catch_exceptions=False, **options)

import json
import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import tiny

    return tiny.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def sums(tmp_path):
    """A file of ten problems with traces."""
    rows = [
        {"question": f"{n}+1?", "answer": str(n + 1), "response": f"<think>{n}</think>#### {n + 1}"} for n in range(10)
    ]
    path = tmp_path / "sums.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)

import shutil

import pytest
from transformers import modeling_utils
from transformers.integrations import hub_kernels


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def fetched(monkeypatch):
    calls = []
    for module, name in [(hub_kernels, "get_kernel"), (hub_kernels, "kernelize"), (modeling_utils, "kernelize")]:
        monkeypatch.setattr(module, name, lambda *arguments, **_: calls.append(arguments), raising=False)
    return calls

import math
from functools import partial

import pytest
import torch

from ponder.models import container, memory
from ponder.models.load import load_policy

CPU, UNLIMITED = torch.device("cpu"), 9223372036854771712


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        pytest.param(None, {}, math.inf, id="not Linux"),
        pytest.param("0::/", {"memory.max": "max"}, math.inf, id="no limit"),
        pytest.param("0::/", {"memory.max": 1000}, 1000, id="Docker"),
        pytest.param("4:memory:/docker/ab\n0::/", {"memory/memory.limit_in_bytes": 1000}, 1000, id="Docker, version 1"),
        pytest.param(
            "0::/slurm/job_7/step_0",
            {"slurm/job_7/step_0/memory.max": "max", "slurm/job_7/memory.max": 1000, "slurm/memory.max": 2000},
            1000,
            id="Slurm",
        ),
        pytest.param(
            "5:cpu,cpuacct:/job_8\n4:memory:/a:b",
            {
                "memory/a:b/memory.limit_in_bytes": 1000,
                "memory/job_8/memory.limit_in_bytes": 10,
                "memory/memory.limit_in_bytes": UNLIMITED,
            },
            1000,
            id="only its own group",
        ),
    ],
)
def test_a_control_groups_limit_counts(membership, files, limit, monkeypatch, tmp_path):
    monkeypatch.setattr(container, "GROUPS", tmp_path)
    monkeypatch.setattr(container, "MEMBERSHIP", tmp_path / "cgroup")
    whole = memory.total(CPU)
    for name, text in (files | ({"cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory.total(CPU) == min(whole, limit)


@pytest.mark.parametrize(("before", "asked", "after"), [(8, None, 3), (2, None, 2), (8, "8", 8)])
def test_threads_stay_within_a_quota_unless_asked_for(before, asked, after, tiny_model, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setattr(container.loky, "cpu_count", lambda: 3)
    monkeypatch.setenv("OMP_NUM_THREADS", asked) if asked else monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    torch.set_num_threads(before)
    load_policy(tiny_model, CPU)
    assert torch.get_num_threads() == after

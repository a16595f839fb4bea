import math
import os
import platform
import subprocess
import sys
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


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_limit_on_addresses_counts():
    # In a process of its own: this one's size moves with what earlier tests have left in it.
    script = """
import mmap, psutil, pytest, torch
from ponder.models import container, heap, memory
cpu, process = torch.device("cpu"), psutil.Process()
process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 5 * 10**8,) * 2)
for cap in (None, 10**10):
    taken, allowed = memory.standing(cpu, cap)
    mmap.mmap(-1, int(0.98 * (allowed - taken))).close()
    with pytest.raises(OSError, match="Cannot allocate memory"):
        mmap.mmap(-1, int(1.02 * (allowed - taken)))
assert container.spare_threads() == 1
heap.keep_freed = lambda: pytest.fail("the heap would keep its holes")
memory.tune_allocator(cpu)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs GNU's OpenMP")
@pytest.mark.parametrize(
    ("given", "spins"), [({}, 2000), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)]
)
def test_threads_spin_only_briefly_unless_asked_otherwise(given, spins):
    usual = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command, shown = [sys.executable, "-c", "import ponder, torch"], {"OMP_DISPLAY_ENV": "verbose"}
    assert (
        f"GOMP_SPINCOUNT = '{spins}'"
        in subprocess.run(command, env=usual | shown | given, capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(("before", "asked", "after"), [(8, None, 3), (2, None, 2), (8, "8", 8)])
def test_threads_stay_within_a_quota_unless_asked_for(before, asked, after, tiny_model, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setattr(container.loky, "cpu_count", lambda: 3)
    monkeypatch.setenv("OMP_NUM_THREADS", asked) if asked else monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    torch.set_num_threads(before)
    load_policy(tiny_model, CPU)
    assert torch.get_num_threads() == after

"""The heap keeps what it has freed only up to a point."""

import platform
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch

from ponder.models import heap, memory

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
SCRIPT = """
import time, psutil, torch
from ponder.models import memory
cpu, MB = torch.device("cpu"), 10**6
memory.tune_allocator(cpu)
needed = torch.ones(400 * MB, dtype=torch.uint8)
start = memory.used(cpu)

def leave_holes(count):
    tensors = [torch.empty(60 * MB, dtype=torch.uint8) for _ in range(count)]  # whose pages are not in use yet
    while tensors:
        tensors.pop().fill_(1)

def falls_to(size, seconds=60):
    deadline = time.monotonic() + seconds
    while (above := psutil.Process().memory_info().rss > start + size * MB) and time.monotonic() < deadline:
        time.sleep(0.01)
    return not above

leave_holes(10)
assert not falls_to(500, 0.2)
with memory.claimed(cpu, 10**12):
    assert falls_to(30)
    time.sleep(0.2)
    leave_holes(1)
    assert not falls_to(30, 0.2)
    leave_holes(15)
    assert falls_to(700)
with memory.claimed(cpu, start + 150 * MB):
    assert falls_to(30)
    leave_holes(4)  # each of which fits
    assert falls_to(150)
"""


def test_what_is_freed_is_kept_unless_it_is_far_more_than_was_needed_or_passes_a_cap():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)


def test_memory_that_is_in_use_past_the_cap_is_not_trimmed_at_every_look(monkeypatch):
    trims, looks, held = [], iter([False] * 50 + [True]), psutil.Process().memory_info()
    monkeypatch.setattr(heap, "give_back", lambda: trims.append(1))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: held)
    heap._watch(held.rss // 2, SimpleNamespace(wait=lambda seconds: next(looks)))
    assert len(trims) == 1


def test_the_watch_ends_with_the_job():
    with pytest.raises(KeyError), memory.claimed(torch.device("cpu"), None):
        watches = [thread for thread in threading.enumerate() if thread.name == "ponder-heap"]
        raise KeyError
    watches[-1].join(30)
    assert not watches[-1].is_alive()

"""What a container or a cluster's scheduler allows this process, which may be far less than the machine has."""

import math
import os
from pathlib import Path

import loky
import psutil
import torch

from ponder.core import team

GROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller, in versions 2 and 1


def memory_limit() -> float:
    """In bytes: the tightest of this process's control group and those above it."""
    lines = MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []
    files = [
        GROUPS / controller / each / LIMITS[controller]
        for _, controller, group in (line.split(":", 2) for line in lines)
        if controller in LIMITS
        for each in (Path(group[1:]), *Path(group[1:]).parents)
    ]
    limits = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return min((int(limit) for limit in limits if limit != "max"), default=math.inf)


def addresses_left() -> float:
    """In bytes, under `ulimit -v`, by which some schedulers hold a job to its memory."""
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if psutil.LINUX else -1
    return math.inf if limit < 0 else limit - process.memory_info().vms


def spare_threads() -> int:
    """For a pool of this rank's. Under `ulimit -v` only one, since each keeps 70 MB of addresses for good."""
    return max(int(loky.cpu_count()) // team.neighbours(), 1) if addresses_left() == math.inf else 1


def limit_threads() -> None:
    """PyTorch starts a thread for each of the machine's cores, and they would spend a CPU quota on waiting."""
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > (cores := loky.cpu_count()):
        torch.set_num_threads(cores)

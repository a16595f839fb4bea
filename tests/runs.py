"""Starting small runs, and reading what they leave."""

import json
import subprocess
import sys
from pathlib import Path

from ponder.core.fields import flag

REWARDS = Path(__file__).parent / "commands" / "rewards_for_tests.py"
SMALL = {"steps": 4, "prompts_per_step": 3, "group_size": 4, "max_tokens": 6, "lr": 1e-3, "device": "cpu"}
SMALL |= {"reward": f"{REWARDS}:parity", "dtype": "float32"}


def rows(out, log):
    return [json.loads(line) for line in (Path(out) / f"{log}.jsonl").read_text().splitlines()]


def outcome(out):
    """All that a run computed, without its timings."""
    [weights] = Path(out).glob("model/*.safetensors")
    metrics = [row | {"seconds": None} for row in rows(out, "metrics")]
    return weights.read_bytes(), metrics, rows(out, "samples"), rows(out, "evaluations")


def flags(settings):
    return [part for name, value in settings.items() for part in (flag(name), str(value))]


def process(*arguments, **options):
    command = [sys.executable, "-m", "ponder", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, check=False, **options)

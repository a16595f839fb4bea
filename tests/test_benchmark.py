"""The speed benchmark counts the right things. Nothing here looks at a clock."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import sizing
from benchmarks.speed import floor
from benchmarks.speed.__main__ import best_setting, read_questions
from benchmarks.speed.laps import Lap
from benchmarks.speed.workloads import WORKLOADS, Workload


def tokens_by_line(flags):
    command = [sys.executable, "-m", "benchmarks.speed", *f"{flags} --device cpu --dtype float32 --prompts 1".split()]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "TRL's pace" in result.stdout
    return [int(count) for count in re.findall(r"step \d .* (\d+) tokens in", result.stdout)]


def test_long_tailed_lengths_reach_both_trainers(tiny_model, sums):
    flags = f"gpu-long --model {tiny_model} --data {sums} --max-tokens 16 --steps 1 --trl static,on,8"
    ours, theirs = tokens_by_line(flags)
    planned = sum(replace(WORKLOADS["gpu-long"], prompts=1, max_tokens=16).lengths())
    assert ours == theirs == pytest.approx(planned, rel=0.2)  # a reply may end by itself


@pytest.mark.parametrize("setting", ["generate,off,8", "continuous,off,8"])
def test_trl_writes_as_much_as_ponder_did(setting, tiny_model, sums):
    counts = tokens_by_line(f"cpu --model {tiny_model} --data {sums} --max-tokens 200 --steps 2 --trl {setting}")
    assert counts[::2] == counts[1::2]
    assert len({*counts, 8 * 200}) == 3  # replies did end by themselves


@pytest.mark.parametrize(("name", "best"), [("cpu", "static,off,8"), ("gpu-short", "static,off,2")])
@pytest.mark.parametrize("crashing", [None, "generate"])
def test_the_search_is_not_swayed_by_short_replies_or_a_crash(name, best, crashing, monkeypatch):
    class Trainer:
        def __init__(self, *arguments):
            self.setting = arguments[-1]

        def step(self, lengths, timeout=0):
            generator = self.setting.generator
            assert timeout < float("inf")  # which a pipe cannot wait for
            if generator == crashing or self.setting.batch > int(best[-1]):
                raise EOFError
            drawn, each = {"generate": (100, 1.0), "static": (120, 0.9), "continuous": (50, 1.2)}[generator]
            length = lengths[0] if lengths else drawn
            return Lap(length * each * (1.1 if self.setting.checkpointing else 1), {}, 0, [((), length)])

        def close(self):
            pass

    monkeypatch.setattr("benchmarks.speed.__main__.Runner", Trainer)
    assert str(best_setting(WORKLOADS[name], [], Path())) == best


def test_each_prompt_has_worked_examples_of_its_own(tmp_path):
    data = tmp_path / "worked.jsonl"
    data.write_text("".join(f'{{"question": "q{n}", "answer": "so\\n#### {n}"}}\n' for n in range(9)))
    assert read_questions(str(data), 2, 0) == ["q0", "q1"]
    assert read_questions(str(data), 2, 1) == ["q0\nso\n#### 0\n\nq1", "q2\nso\n#### 2\n\nq3"]


def test_the_floor_counts_the_operations_that_torch_counts(tiny_model):
    work, lap = Workload(tiny_model, "cpu", 1, 8, dtype="float32"), Lap(0, {}, 0, [((9,), 8)])
    with FlopCounterMode(display=False) as counter:
        tiny.model()(torch.arange(8)[None]).logits.sum().backward()
    ours = floor.seconds(lap, work, floor.Rates(flops=1, bytes=float("inf")))
    # Sampling adds a forward pass. The floor skips masked scores, and counts the prompt's last token twice.
    assert ours == pytest.approx(counter.get_total_flops() * 4 / 3, rel=0.05)


def test_the_sizing_page_has_the_planners_figures():
    assert sizing.table() in (Path(__file__).parents[1] / "docs/scaling.md").read_text()

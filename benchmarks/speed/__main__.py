"""Runs ponder and TRL on the same work, a step each in turn, and compares their pace and memory.

python -m benchmarks.speed cpu --data GSM8K_FILE
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.speed import floor, with_ponder, with_trl
from benchmarks.speed.laps import Lap, Runner
from benchmarks.speed.with_trl import GENERATORS, Setting
from benchmarks.speed.workloads import SHAPES, SMOL, WORKLOADS, Workload, save_random_model
from ponder import PonderError
from ponder.data import load_problems
from ponder.models.container import limit_threads
from ponder.models.device import choose_dtype

PHASES = ("sampling", "backward", "update")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--data", required=True, help="GSM8K's training set, as a file or a Hub id")
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each trainer")
    parser.add_argument("--trl", type=Setting.parse, help="such as generate,off,8; by default its best is searched for")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    parser.add_argument("--tokenizer", default=SMOL, help="for the models with random weights")
    parser.add_argument("--shots", type=int, default=0, help="worked examples, each prompt's own, to make it long")
    changes = dict.fromkeys(("model", "device", "dtype", "memory"), str)
    changes |= dict.fromkeys(("prompts", "max_tokens", "lora"), int)
    for name, kind in changes.items():
        parser.add_argument("--" + name.replace("_", "-"), type=kind, help="in place of the workload's")
    options = parser.parse_args()
    limit_threads()
    work = replace(WORKLOADS[options.workload], **{k: v for k in changes if (v := getattr(options, k))})
    work = replace(work, dtype=work.dtype or choose_dtype(torch.device(work.device)))
    questions = read_questions(options.data, work.prompts * (options.steps + 2), options.shots)
    print(work, f"torch {torch.__version__}, {torch.get_num_threads()} threads", sep="\n", flush=True)

    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        if work.model in SHAPES:
            _apart(save_random_model, work, options.tokenizer, folder / "model")
            work = replace(work, model=str(folder / "model"))
        entries = {"ponder": (with_ponder.train, work.device, work, questions, folder)}
        alone = bool(options.alone or work.memory)
        if not alone:
            setting = options.trl or best_setting(work, questions, folder)
            entries[f"TRL {setting}"] = (with_trl.train, work.device, work, questions, folder, setting)
        runners = {name: stack.enter_context(closing(Runner(*entry, alone=alone))) for name, entry in entries.items()}
        laps: dict[str, list[Lap]] = {name: [] for name in runners}
        rates = []
        for step in range(1 - warm_up(work), options.steps + 1):
            lengths = work.lengths()
            for name, runner in runners.items():
                lap = runner.step(lengths)
                lengths = lap.lengths  # TRL writes as much as ponder did, so that luck has no part in the ratio
                if not (step or alone or setting.generator == "continuous"):  # only that has graphs for each length
                    lengths = [min(length, 64) for length in lengths]
                show(f"{name}, step {step}" if step else f"{name}, warm-up", [lap])
                laps[name] += [lap] if step else []
            rates.append(floor.Rates.measure(work))
        # The best, since a shared device has slow minutes, and one of them would flatter ponder.
        summarise(laps, work, floor.Rates(max(each.flops for each in rates), max(each.bytes for each in rates)))


def read_questions(data: str, count: int, shots: int) -> list[str]:
    problems = load_problems(data, need=("question", "response") if shots else ("question",), split="train")
    asked = [problem.messages[-1]["content"] for problem in problems[: count * (shots + 1)]]
    worked = [f"{question}\n{problem.response}\n\n" for question, problem in zip(asked, problems, strict=False)]
    return ["".join(worked[last - shots : last]) + asked[last] for last in range(shots, len(asked), shots + 1)]


def warm_up(work: Workload) -> int:
    """A GPU's first step loads and compiles kernels. A CPU's is like any other."""
    return int(work.device == "cuda")


def best_setting(work: Workload, questions: list[str], folder: Path) -> Setting:
    """The setting with the shortest step: first the generator, and then the rest. All write as much as the first."""
    seconds: dict[Setting, float] = {}
    lengths = work.lengths()

    def trial(setting: Setting) -> float:
        nonlocal lengths
        if setting not in seconds:
            try:
                with closing(Runner(with_trl.train, work.device, work, questions, folder, setting)) as runner:
                    if warm_up(work):
                        runner.step([8] * work.prompts * work.group)
                    lap = runner.step(lengths, timeout=1.5 * min([10**5, *seconds.values()]))
                show(f"trial {setting}", [lap])
                seconds[setting], lengths = lap.seconds, lap.lengths
            except (EOFError, TimeoutError) as error:
                print(f"trial {setting}", "crashed" if isinstance(error, EOFError) else "took 1.5x the best: abandoned")
                seconds[setting] = float("inf")
        return seconds[setting]

    batches = (2, 8, 32) if work.device == "cuda" else (8,)  # 8 sequences already keep a CPU busy
    # Generators are compared on the least memory, so that none is lost to a batch that does not fit.
    generator = min((Setting(each, True, batches[0]) for each in GENERATORS), key=trial).generator
    return min((Setting(generator, on, batch) for on in (True, False) for batch in batches), key=trial)


def show(name: str, laps: list[Lap]) -> None:
    seconds = fmean(lap.seconds for lap in laps)
    phases = {phase: fmean(lap.phases.get(phase, 0) for lap in laps) for phase in PHASES}
    phases["other"] = seconds - sum(phases.values())
    parts = "  ".join(f"{phase} {spent:.2f}" for phase, spent in phases.items())
    tokens = fmean(lap.tokens for lap in laps)
    figures = f"{pace(laps):7.1f} tokens/s  {peak(laps) / 1e9:5.2f} GB  {tokens:.0f} tokens in {seconds:.2f} s"
    print(f"{name:<32}{figures} ({parts})", flush=True)


def summarise(laps: dict[str, list[Lap]], work: Workload, rates: floor.Rates) -> None:
    print()
    for name, each in laps.items():
        show(name, each)
    ours, *others = laps.values()
    for theirs in others:
        print(f"ponder has {pace(ours) / pace(theirs):.2f}x TRL's pace in {peak(ours) / peak(theirs):.2f}x its memory")
    least = fmean(floor.seconds(lap, work, rates) for lap in ours)
    print(
        f"At {rates.flops / 1e9:,.0f} GFLOP/s and {rates.bytes / 1e9:,.0f} GB/s the floor is {least:.2f} s a step; "
        f"ponder takes {fmean(lap.seconds for lap in ours) / least:.2f}x that"
    )


def pace(laps: list[Lap]) -> float:
    return sum(lap.tokens for lap in laps) / sum(lap.seconds for lap in laps)


def peak(laps: list[Lap]) -> int:
    return max(lap.peak_bytes for lap in laps)


def _apart(function, *arguments) -> None:
    """In another process, so that the memory that it takes is given back."""
    with ProcessPoolExecutor(1, torch.multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


if __name__ == "__main__":
    try:
        main()
    except PonderError as error:
        sys.exit(str(error))
    except EOFError:
        sys.exit("A trainer has stopped, so there are no figures.")

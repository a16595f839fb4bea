"""ponder.grpo on its defaults, with a stopwatch on its parts."""

import json
from pathlib import Path

import ponder
from benchmarks.speed.laps import Stopwatch
from benchmarks.speed.workloads import Workload, random_reward
from ponder.engine import Engine
from ponder.train import grpo
from ponder.train.optimiser import Optimiser
from ponder.train.passes import Passes


def train(watch: Stopwatch, work: Workload, questions: list[str], folder: Path) -> None:
    step, generate = grpo.Grpo.step, watch.timed("sampling", Engine.generate)

    def timed_step(*arguments):
        watch.start()
        result = step(*arguments)
        watch.stop()
        return result

    def counted(engine, requests, sampling, tick, done):
        steer = watch.lengths and _ender(watch.lengths, engine.policy.chat.stop_ids[0])
        groups = generate(engine, requests, sampling, steer, tick, done)
        watch.replies += [(tuple(trace.prompt), len(trace.tokens)) for group in groups for trace in group]
        return groups

    grpo.Grpo.step, Engine.generate = timed_step, counted
    Passes.run = watch.timed("backward", Passes.run)
    Optimiser.update = watch.timed("update", Optimiser.update)
    choose = grpo.choose
    grpo.choose = lambda size, count, number, _: choose(size, count, number, None)  # in order, as TRL takes them

    data = folder / "questions.jsonl"
    data.write_text("".join(json.dumps({"question": question}) + "\n" for question in questions))
    ponder.grpo(
        model=work.model,
        data=data,
        out=folder / "ponder",
        steps=10**6,  # the referee ends the run
        save_every=10**6,
        no_eval=True,
        reward=random_reward,
        lr=1e-6,
        prompts_per_step=work.prompts,
        group_size=work.group,
        max_tokens=work.max_tokens,
        device=work.device,
        dtype=work.dtype,
        lora=work.lora,
        quantize=work.quantize,
        memory=work.memory,
    )


def _ender(lengths: list[int], end: int):
    """Gives each trace the next of these lengths, and ends it there."""
    given: dict[int, int] = {}

    def steer(trace, _):
        if not trace.tokens:
            given[id(trace)] = lengths.pop()
        return end if len(trace.tokens) + 1 >= given[id(trace)] else None

    return steer

"""One step of supervised fine-tuning: the mean negative log-likelihood of the replies' tokens."""

import math

from ponder.core.interrupts import Tick
from ponder.core.records import Group, Sampling
from ponder.core.run import Row
from ponder.core.settings import SftSettings
from ponder.models.policy import Policy
from ponder.train import diagnosis
from ponder.train.batching import Batching
from ponder.train.checkpoint import Stateful
from ponder.train.loop import Halt
from ponder.train.optimiser import Optimiser
from ponder.train.order import choose
from ponder.train.passes import Passes
from ponder.train.traces import Traces


class Sft:
    def __init__(self, settings: SftSettings, policy: Policy, examples: Traces) -> None:
        assert settings.lr, "settings must be resolved"
        self.settings, self.examples, self.lr = settings, examples, settings.lr
        self.steps = settings.steps or math.ceil(settings.epochs * max(len(examples) / settings.batch_size, 1))
        self.longest = examples.longest
        self.optimiser = Optimiser(policy.trainable(), settings.max_grad_norm)
        self.state: dict[str, Stateful] = {"": self.optimiser}
        self.passes = Passes(policy, Sampling(self.longest), Batching.of(settings), self.optimiser.discard)

    def step(self, number: int, tick: Tick) -> tuple[Row, list[Group]]:
        size, seed = len(self.examples), None if self.settings.in_order else self.settings.seed
        indices = choose(size, min(self.settings.batch_size, size), number, seed)
        examples = [self.examples[index] for index in indices]
        tokens = sum(len(example.completion) for example in examples)
        loss = -float(self.passes.run(examples, lambda log_probs, _: -log_probs.sum() / tokens, tick).mean())
        lr = self.lr * (cosine(number, self.steps) if self.settings.schedule == "cosine" else 1)
        norm = self.optimiser.update(lr)
        return {
            "reward": None,
            "accuracy": None,
            "completion_tokens": tokens / len(examples),
            "tokens": tokens,
            "loss": loss if math.isfinite(loss) else None,
            "lr": lr,
            "grad_norm": norm,
            "skipped_updates": int(norm is None),
        }, []

    def review(self, history: list[Row]) -> Halt | None:
        return diagnosis.diverged(history)


def cosine(step: int, steps: int) -> float:
    """The share of the learning rate at a step, counted from 1: up over the first 5%, then down to a tenth."""
    warm_up = math.ceil(steps / 20)
    if step <= warm_up:
        return step / warm_up
    return 0.55 + 0.45 * math.cos(math.pi * (step - warm_up) / (steps - warm_up))

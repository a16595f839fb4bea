"""One step of group relative policy optimisation."""

from collections.abc import Sequence
from functools import partial

from ponder.core.events import log
from ponder.core.records import Group, Sampling
from ponder.core.run import Row
from ponder.core.seeds import derive_seed
from ponder.core.settings import GrpoSettings
from ponder.core.statistics import describe, mean
from ponder.engine import Engine, roll_out
from ponder.thinking.budget import Budget, Spelling, budgets_of, longest_reply
from ponder.thinking.prompts import Prompted
from ponder.train import diagnosis
from ponder.train.loop import Halt, Tick
from ponder.train.losses import teaches
from ponder.train.objective import GrpoObjective
from ponder.train.optimiser import Optimiser
from ponder.train.order import choose
from ponder.train.passes import Passes
from ponder.train.reference import Reference
from ponder.verify import Rewards


class Grpo:
    def __init__(self, settings: GrpoSettings, engine: Engine, problems: Sequence[Prompted], rewards: Rewards) -> None:
        assert settings.max_tokens and settings.prompts_per_step and settings.lr, "settings must be resolved"
        assert settings.batch_tokens and settings.recompute, "memory must be planned"
        self.settings, self.engine, self.problems, self.rewards = settings, engine, problems, rewards
        self.steps, self.prompts, self.lr = settings.steps, settings.prompts_per_step, settings.lr
        self.sampling = Sampling(settings.max_tokens, settings.temperature, settings.top_p, settings.top_k)
        self.budgets = budgets_of(settings, settings.budgets)
        self.longest = longest_rollout(engine.policy.chat, problems, settings.max_tokens, self.budgets)
        engine.slots(self.longest)  # refuses now what could not be sampled later

        policy = engine.policy
        self.optimiser = Optimiser(policy.trainable(), settings.max_grad_norm)
        self.passes = Passes(policy, self.sampling, settings.batch_tokens, settings.recompute, self.optimiser.discard)
        self.reference = Reference(policy) if settings.kl else None

    def step(self, number: int, tick: Tick) -> tuple[Row, list[Group]]:
        settings = self.settings
        sampled = self._sample(number, 0, tick)
        metrics: Row = describe(sampled) | {
            "teaching_groups": mean(map(_teaches, sampled)),
            "entropy": _entropy(sampled),
        }
        metrics |= {f"logged/{name}": value for name, value in self.rewards.metrics.items()}
        if number == 1 and metrics["truncated"] >= 0.5:
            log.warning(
                "%.0f%% of replies hit the length cap: consider a higher --max-tokens, or a --budget.",
                100 * metrics["truncated"],
            )
        for attempt in range(1, settings.resample + 1):
            if sum(map(_teaches, sampled)) < self.prompts:
                sampled += self._sample(number, attempt, tick)
        groups = sorted(sampled, key=_teaches, reverse=True)[: self.prompts]

        objective = GrpoObjective(
            groups, self.passes, clip=settings.clip, kl=settings.kl, mask_truncated=settings.mask_truncated
        )
        metrics |= dict.fromkeys(("loss", "kl", "clipped", "sampler_gap", "grad_norm"))
        metrics |= {"teaching_replies": objective.teaching, "skipped_updates": 0}
        metrics["tokens"] = sum(len(trace.tokens) for group in sampled for trace in group.traces)
        if objective.examples:
            if self.reference:
                objective.compare_with(self.reference, tick)
            for update in range(settings.updates):
                metrics |= objective.backward() if update else objective.backward(tick)
                metrics["grad_norm"] = self.optimiser.update(self.lr)
                metrics["skipped_updates"] += metrics["grad_norm"] is None
        return metrics, sampled

    def review(self, history: list[Row]) -> Halt | None:
        starved = diagnosis.starved(history, self.settings.patience, self.sampling.max_tokens)
        return diagnosis.diverged(history) or diagnosis.mismatched(history) or starved

    def _sample(self, number: int, attempt: int, tick: Tick) -> list[Group]:
        seed = derive_seed(self.settings.seed, "train", attempt)
        problems = [self.problems[index] for index in choose(len(self.problems), self.prompts, number, seed)]
        chat = self.engine.policy.chat
        score = partial(self.rewards.score, step=number - 1, max_steps=self.steps, tokenizer=chat.tokenizer)
        return roll_out(
            self.engine,
            problems,
            self.settings.group_size,
            self.sampling,
            score,
            derive_seed(seed, number),
            tick,
            self.budgets,
        )


def longest_rollout(chat: Spelling, problems: Sequence[Prompted], max_tokens: int, budgets: Sequence[Budget]) -> int:
    return max(len(each.prompt) for each in problems) + longest_reply(chat, max_tokens, next(iter(budgets), None))


def _entropy(groups: Sequence[Group]) -> float | None:
    """The mean surprise of the tokens that were drawn, which is an unbiased estimate of it."""
    traces = [trace for group in groups for trace in group.traces]
    return mean(-value for t in traces for value, forced in zip(t.logprobs, t.forced, strict=True) if not forced)


def _teaches(group: Group) -> bool:
    return teaches([score.reward for score in group.scores])

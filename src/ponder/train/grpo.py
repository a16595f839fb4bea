"""One step of group relative policy optimisation, or of one of its relatives."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from ponder.core import team
from ponder.core.events import log
from ponder.core.interrupts import Tick
from ponder.core.records import Group, Reply, Sampling, Score
from ponder.core.run import Row
from ponder.core.seeds import derive_seed
from ponder.core.settings import GrpoSettings
from ponder.core.statistics import describe, mean
from ponder.engine import Engine, roll_out
from ponder.models.policy import Policy
from ponder.thinking.budget import Budget, Spelling, budgets_of, longest_reply
from ponder.thinking.prompts import Prompted
from ponder.train import diagnosis
from ponder.train.batching import Batching
from ponder.train.checkpoint import Stateful
from ponder.train.critic import Critic
from ponder.train.loop import Halt
from ponder.train.losses import length_penalty, teaches
from ponder.train.objective import Objective
from ponder.train.optimiser import Optimiser
from ponder.train.order import choose
from ponder.train.passes import Passes
from ponder.train.reference import Reference
from ponder.verify.routing import Routed


class Grpo:
    def __init__(
        self,
        settings: GrpoSettings,
        engine: Engine,
        policy: Policy,
        problems: Sequence[Prompted],
        rewards: Routed,
        value_model: Policy | None = None,
    ) -> None:
        """`policy` is the engine's own, or its sharded twin."""
        assert settings.max_tokens and settings.prompts_per_step and settings.lr, "settings must be resolved"
        self.settings, self.engine, self.problems, self.rewards = settings, engine, problems, rewards
        self.steps, self.prompts, self.lr = settings.steps, settings.prompts_per_step, settings.lr
        self.sampling = Sampling(settings.max_tokens, settings.temperature, settings.top_p, settings.top_k)
        self.budgets = budgets_of(settings, settings.budgets)
        self.cap = settings.max_tokens + max(settings.budgets, default=0)
        self.longest = longest_rollout(engine.policy.chat, problems, settings.max_tokens, self.budgets)
        engine.room.require(self.longest)  # refuses now what could not be sampled later
        if self.prompts < team.size():
            log.warning("Only %d of %d ranks will sample. Raise --prompts-per-step.", self.prompts, team.size())

        batching = Batching.of(settings)
        self.optimiser = Optimiser(policy.trainable(), settings.max_grad_norm)
        self.passes = Passes(policy, self.sampling, batching, self.optimiser.discard)
        self.reference = Reference(policy) if settings.kl else None
        self.critic = Critic(value_model, batching, settings.max_grad_norm) if value_model else None
        self.state: dict[str, Stateful] = {"": self.optimiser}
        if self.critic:
            self.state["critic/"] = self.critic.optimiser
        if self.reference and settings.refresh_every:
            self.state["reference/"] = self.reference

    def step(self, number: int, tick: Tick) -> tuple[Row, list[Group]]:
        settings = self.settings
        with self.passes.policy.gathered():
            metrics, sampled, groups = self._roll_out(number, tick)
        parts = (groups[part :: settings.minibatches] for part in range(settings.minibatches))
        minibatches = [each for part in parts if (each := Objective(part, self.passes, settings, self.cap)).examples]
        for each in minibatches:
            each.prepare(self.reference, self.critic, tick, first=each is minibatches[0])

        metrics |= dict.fromkeys(("loss", "kl", "clipped", "sampler_gap", "grad_norm"))
        metrics |= {"teaching_replies": sum(each.teaching for each in minibatches), "skipped_updates": 0}
        for update, each in enumerate(minibatches * settings.updates):
            metrics |= each.backward() if update else each.backward(tick)
            metrics["grad_norm"] = self._update(each)
            metrics["skipped_updates"] += metrics["grad_norm"] is None
            if self.critic and each.returns is not None:
                metrics["value_loss"] = self.critic.fit(each.examples, each.returns, settings.value_lr or 5 * self.lr)
        if self.reference and settings.refresh_every and number % settings.refresh_every == 0:
            self.reference.refresh()
        return metrics, sampled

    def review(self, history: list[Row]) -> Halt | None:
        starved = diagnosis.starved(history, self.settings.patience, self.sampling.max_tokens)
        return diagnosis.diverged(history) or diagnosis.mismatched(history) or starved

    def _update(self, objective: Objective) -> float | None:
        if objective.teaching or self.critic or self.optimiser.has_stepped():
            return self.optimiser.update(self.lr)
        # The policy is still its reference, so KL's gradient is only rounding, which Adam would scale up to a step.
        self.optimiser.discard()
        return 0.0

    def _roll_out(self, number: int, tick: Tick) -> tuple[Row, list[Group], list[Group]]:
        """The first round's figures, all groups that were sampled, and those to learn from."""
        sampled = self._sample(number, 0, tick)
        metrics: Row = describe(sampled) | {"teaching_groups": mean(map(self._teaches, sampled))}
        logged = team.gather(self.rewards.metrics)
        metrics["entropy"] = _entropy(sampled)
        for name in ChainMap(*logged):
            metrics[f"logged/{name}"] = fmean(*zip(*(own[name] for own in logged if name in own), strict=True))
        if number == 1 and metrics["truncated"] >= 0.5:
            log.warning(
                "%.0f%% of replies hit the length cap: consider a higher --max-tokens, or a --budget.",
                100 * metrics["truncated"],
            )
        for attempt in range(1, self.settings.resample + 1):
            if sum(map(self._teaches, sampled)) < self.prompts:
                sampled += self._sample(number, attempt, tick)
        metrics["tokens"] = sum(len(trace.tokens) for group in sampled for trace in group.traces)
        groups = sorted(sampled, key=self._teaches, reverse=True)[: self.prompts]
        return metrics, sampled, [g for g in groups if self.settings.resample_on == "reward" or self._teaches(g)]

    def _sample(self, number: int, attempt: int, tick: Tick) -> list[Group]:
        settings, seed = self.settings, derive_seed(self.settings.seed, "train", attempt)
        problems = [self.problems[index] for index in choose(len(self.problems), self.prompts, number, seed)]

        def score(replies: Sequence[Reply]) -> list[Score]:
            tokenizer = self.engine.policy.chat.tokenizer
            scores = self.rewards.score(replies, step=number - 1, max_steps=self.steps, tokenizer=tokenizer)
            return list(map(self._with_length_penalty, replies, scores)) if settings.soft_length else scores

        seed = derive_seed(seed, number)
        return roll_out(self.engine, problems, settings.group_size, self.sampling, score, seed, tick, self.budgets)

    def _with_length_penalty(self, reply: Reply, score: Score) -> Score:
        penalty = length_penalty(len(reply.tokens), self.cap, self.settings.soft_length)
        reward = None if score.reward is None else score.reward + penalty
        return replace(score, reward=reward, parts=score.parts | {"soft_length": penalty})

    def _teaches(self, group: Group) -> bool:
        verdicts = [score.correct for score in group.scores]
        by_accuracy = self.settings.resample_on == "accuracy" and set(verdicts) != {None}
        return teaches(verdicts if by_accuracy else [score.reward for score in group.scores])


def longest_rollout(chat: Spelling, problems: Sequence[Prompted], max_tokens: int, budgets: Sequence[Budget]) -> int:
    return max(each.length for each in problems) + longest_reply(chat, max_tokens, next(iter(budgets), None))


def _entropy(groups: Sequence[Group]) -> float | None:
    """The mean surprise of the tokens that were drawn, which is an unbiased estimate of it."""
    traces = [trace for group in groups for trace in group.traces]
    return mean(-value for t in traces for value, forced in zip(t.logprobs, t.forced, strict=True) if not forced)

"""The engine as a writer of orders, which is how evaluation and chat see any model."""

from collections.abc import Sequence
from dataclasses import dataclass

from ponder.core.records import Problem, Sampling
from ponder.engine.engine import Engine
from ponder.thinking.budget import Budget
from ponder.thinking.prompts import prompt_all
from ponder.thinking.sweep import Done, Order, Show, Sweep


@dataclass(frozen=True)
class Local:
    engine: Engine
    sampling: Sampling
    max_prompt: int

    @property
    def context(self) -> int | None:
        return self.engine.policy.context

    def probe(self, problem: Problem) -> None:
        """Loading has already checked the model."""

    def fitting(self, problems: Sequence[Problem], budget: Budget | None) -> list[Problem]:
        chat = self.engine.policy.chat
        prompted = prompt_all(chat, self.context, problems, self.max_prompt, self.sampling.max_tokens, budget)
        return [each.problem for each in prompted]

    def write(self, orders: Sequence[Order], done: Done, show: Show | None = None) -> None:
        chat = self.engine.policy.chat
        problems = {id(order.problem): order.problem for order in orders}
        prompts = {key: chat.prompt(problem.messages) for key, problem in problems.items()}
        sweeps = [Sweep(prompts[id(o.problem)], o.seed, o.budgets, chat, self.sampling.max_tokens) for o in orders]
        places = {sweep: place for place, sweep in enumerate(sweeps)}

        def tick() -> None:
            if show and not sweeps[0].finished:
                sweeps[0].tell(show)

        def finish(sweep: Sweep) -> None:
            if show and sweep is sweeps[0]:
                sweep.tell(show)
            problem = orders[places[sweep]].problem
            done(places[sweep], [(trace, chat.reply(problem, trace)) for trace in sweep.hand_over()])

        self.engine.run(sweeps, self.sampling, tick=tick, done=finish)

    def fingerprint(self, earlier: str | None) -> str:
        return self.engine.policy.fingerprint()

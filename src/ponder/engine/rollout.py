"""From problems to scored groups, for training and evaluation alike."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from itertools import islice

from ponder.core import team
from ponder.core.interrupts import Tick
from ponder.core.records import Group, Reply, Sampling, Score, Trace
from ponder.core.seeds import derive_seed
from ponder.engine.engine import Engine, Request
from ponder.thinking.budget import Budget, longest_reply
from ponder.thinking.prompts import Prompted
from ponder.verify import begin

Scorer = Callable[[Sequence[Reply]], list[Score]]


def roll_out(
    engine: Engine,
    problems: Sequence[Prompted],
    count: int,
    sampling: Sampling,
    score: Scorer,
    seed: int,
    tick: Tick,
    budgets: Sequence[Budget] = (),
) -> list[Group]:
    """`count` scored replies to each problem, all under one budget that is drawn for it.

    Each rank samples and scores whole groups, and all get them all. Seeds do not depend on which rank that is.
    """
    chat = engine.policy.chat
    drawn = [budgets[derive_seed(seed, "budget", i) % len(budgets)] if budgets else None for i in range(len(problems))]
    longest = {budget: longest_reply(chat, sampling.max_tokens, budget) for budget in set(drawn)}
    own = team.deal([each.length + count * longest[budget] for each, budget in zip(problems, drawn, strict=True)])
    requests = [Request(problems[i].prompt, [derive_seed(seed, i, n) for n in range(count)], drawn[i]) for i in own]

    def check(request: int, trace: Trace) -> None:
        if (problem := problems[own[request]].problem).tests:
            begin(chat.reply(problem, trace))

    def read(index: int, traces: list[Trace]) -> list[Reply]:
        return [chat.reply(problems[index].problem, trace) for trace in traces]

    with team.apart():
        traces = dict(zip(own, engine.generate(requests, sampling, tick=tick, done=check), strict=True))
        replies = {index: read(index, traces[index]) for index in own}
        scores = iter(score([reply for index in own for reply in replies[index]]))
    # Replies are not sent, since each holds its problem, and that its tests.
    sent = team.gather({index: (traces[index], list(islice(scores, count))) for index in own})
    return [
        Group(problems[i].problem, group, replies.get(i) or read(i, group), earned, budget.most if budget else None)
        for (i, (group, earned)), budget in zip(sorted(ChainMap(*sent).items()), drawn, strict=True)
    ]

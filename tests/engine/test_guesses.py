"""On a GPU a step starts before the host has seen its tokens. Here plain attention stands in for the graphs."""

from functools import partial

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ponder.core.records import Sampling
from ponder.engine import Engine, Request, pooled
from ponder.engine.graphs import GraphedDecoder, Graphs
from ponder.models.chat import ChatFormat
from ponder.models.device import fetch
from ponder.models.policy import Policy
from ponder.thinking.budget import Budget
from ponder.thinking.sweep import Sweep

OPENING = tiny.TEMPLATE.replace("<a>{% endif", "<a><think>{% endif")


class Plain(Graphs):
    made = 0

    def use(self, pool):
        self.pool = pool

    def step(self, tokens, positions):
        self.made, places = self.made + 1, torch.tensor(positions)
        plan = pooled._Step(self.pool, places, [position + 1 for position in positions])
        return self.policy.run(tokens[:, None], position_ids=places[:, None], plan=plan)[:, 0]


def guessing(policy, slots):
    engine, graphs = Engine(policy), Plain(policy, None)
    engine.decoder_kind, engine.room.slots = partial(GraphedDecoder, graphs=graphs), lambda length: slots
    engine._packed = lambda spare: {}
    return engine, graphs


@pytest.fixture(scope="module")
def policy():
    return Policy(tiny.model(), ChatFormat(tiny.tokenizer(OPENING), eos=range(6, 26)))


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(0, 99)), min_size=1, max_size=7),
    st.integers(1, 7),
    st.sampled_from([[], [9], [14, 5, 0]]),
    st.sampled_from([0, 0.2, 1]),
)
def test_guesses_change_no_trace(policy, cases, slots, limits, temperature):
    budgets, stock, results = [Budget(most, least=most // 2, closing="!") for most in limits], tiny.model(), []
    for engine in Engine(policy), guessing(policy, slots)[0]:
        sweeps = [Sweep([40 + n] * (2 * n), seed, budgets or [None], policy.chat, 12) for n, seed in cases]
        engine.run(sweeps, Sampling(12, temperature))
        results.append([trace for sweep in sweeps for trace in sweep.traces])
    for plain, trace in zip(*results, strict=True):
        expected = tiny.stock_log_probs(stock, trace.prompt, trace.tokens, temperature or 1).detach()
        assert trace.tokens == plain.tokens
        torch.testing.assert_close(
            torch.tensor(trace.logprobs), expected * ~torch.tensor(trace.forced), atol=1e-3, rtol=0
        )


def test_each_step_is_under_way_before_its_tokens_are_read_and_is_kept_as_rows_leave(policy):
    (engine, graphs), started = guessing(policy, 6), set()

    def watch(trace, token):
        started.add(graphs.made - len(trace.tokens))

    groups = engine.generate([Request([40 + n], [n]) for n in range(6)], Sampling(24), watch)
    lengths = {len(trace.tokens) for [trace] in groups}
    assert len(lengths) > 2
    assert (started, graphs.made) == ({1}, max(lengths))


@pytest.mark.parametrize("case", ["undone", "cleared"])
def test_a_guess_is_not_used_for_the_same_token_after_another_history(policy, case):
    decoder, token = GraphedDecoder(policy, 1, 9, Plain(policy, None)), torch.tensor([30])
    with torch.no_grad():
        decoder.start([[7, 8, 9]])
        decoder.guess(token, token.tolist)
        if case == "cleared":
            decoder.clear()
            decoder.start([[7, 8]])
        got = policy.head(decoder.advance([0], [[30]], [int(case == "undone")]))
        torch.testing.assert_close(got, tiny.model()(torch.tensor([[7, 8, 30]])).logits[:, -1], atol=2e-4, rtol=0)


def test_nothing_is_guessed_past_the_end_of_a_slot(policy):
    decoder, token = GraphedDecoder(policy, 1, 3, Plain(policy, None)), torch.tensor([30])
    decoder.start([[7, 8, 9]])
    decoder.guess(token, token.tolist)
    assert not decoder.graphs.made


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_fetch_waits_for_earlier_work_and_misses_later_work():
    values = torch.zeros(3, device="cuda")
    torch.cuda._sleep(10**8)
    wait = fetch(values.add_(1))
    values.add_(1)
    assert wait() == [1, 1, 1]

"""Scaled rotary embeddings. The oracle runs the stock model on each token's own history."""

import random

import pytest
import tiny
import torch
from parity import tokens

from ponder.core.records import Sampling
from ponder.engine import Engine
from ponder.thinking.budget import Budget
from ponder.thinking.sweep import Sweep
from ponder.train.batch import Example
from ponder.train.batching import Batching
from ponder.train.passes import Passes

SWITCH = 24
FACTORS = {"short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0], "original_max_position_embeddings": SWITCH}
LONG = {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "factor": 32.0, **FACTORS}}


def one_by_one(stock, prompt, completion):
    logits = [stock(torch.tensor([prompt + completion[:count]])).logits[0, -1] for count in range(len(completion))]
    return torch.stack(logits).log_softmax(-1)[range(len(completion)), completion]


@pytest.mark.parametrize("budgets", [(None,), (Budget(20), Budget(3))], ids=["plain", "budgets"])
def test_longrope_samples_each_trace_as_if_it_were_alone(budgets):
    policy, stock, rng = tiny.policy(**LONG), tiny.model(**LONG), random.Random(0)
    prompts = [tokens(rng, count) for count in (3, 15, SWITCH - 1, SWITCH, SWITCH + 1, 40)]
    sweeps = [Sweep(prompt, seed, budgets, policy.chat, 14) for prompt in prompts for seed in range(2)]
    Engine(policy).run(sweeps, Sampling(14))
    for trace in (trace for sweep in sweeps for trace in sweep.traces):
        drawn = ~torch.tensor(trace.forced)
        want = one_by_one(stock, trace.prompt, trace.tokens).detach()
        torch.testing.assert_close(torch.tensor(trace.logprobs)[drawn], want[drawn], atol=2e-4, rtol=0)


@pytest.mark.parametrize("limit", [30, 1000])
def test_longrope_learns_each_token_as_it_was_sampled(limit):
    policy, stock, rng = tiny.policy(**LONG), tiny.model(**LONG), random.Random(0)
    shapes = [(3, 5), (15, 9), (15, 10), (15, 11), (15, 30), (SWITCH, 1), (SWITCH, 2), (SWITCH + 1, 3)]
    examples = [Example(tokens(rng, p), tokens(rng, c), [rng.random() < 0.2 for _ in range(c)]) for p, c in shapes]
    got = Passes(policy, Sampling(1), Batching(limit)).run(examples, lambda values, places: (values * places).sum())
    want = torch.cat([one_by_one(stock, each.prompt, each.completion)[each.scored] for each in examples])
    (want * torch.arange(len(want))).sum().backward()
    torch.testing.assert_close(got, want.detach(), atol=2e-4, rtol=0)
    for ours, theirs in zip(policy.model.parameters(), stock.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 1e-3 * theirs.grad.norm()


@pytest.mark.parametrize(("original", "context"), [(1024, 4096), (256, 1024), (128, 1024)])
def test_yarn_extends_the_context_whether_or_not_its_length_was_raised(original, context):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": original}
    assert tiny.policy("qwen2", rope_parameters=yarn).context == context

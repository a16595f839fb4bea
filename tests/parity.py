"""Comparing sampling and training with stock transformers."""

import random

import pytest
import tiny
import torch

from ponder.core.records import Sampling
from ponder.engine import Request
from ponder.models.compiled import library
from ponder.train.batch import Example
from ponder.train.batching import Batching
from ponder.train.passes import Passes

needs_compiler = pytest.mark.skipif(not library.is_available(), reason="needs Linux and gcc")


def tokens(rng, count):
    return [rng.randrange(6, 260) for _ in range(count)]


def assert_samples_as_stock(engine, stock, tolerance=2e-4):
    rng = random.Random(0)
    start = tokens(rng, 4)
    requests = [Request(start + tokens(rng, n), range(3 * n, 3 * n + 3)) for n in (1, 17, 6, 11)]
    groups = engine.generate(requests, Sampling(24, temperature=0.7))
    assert len({len(trace.tokens) for group in groups for trace in group}) > 2
    for trace in (trace for group in groups for trace in group):
        expected = tiny.stock_log_probs(stock, trace.prompt, trace.tokens, 0.7)
        torch.testing.assert_close(torch.tensor(trace.logprobs), expected.detach(), atol=tolerance, rtol=0)


def assert_trains_as_stock(policy, stock, lengths=(3, 30, 14), recompute="none"):
    rng = random.Random(1)
    prompts, start = [tokens(rng, 9), tokens(rng, 15)], tokens(rng, 2)
    examples = [Example(prompt, start + tokens(rng, n)) for prompt in prompts for n in lengths]
    got = Passes(policy, Sampling(1), Batching(2000, recompute)).run(examples, lambda values, _: values.sum())
    expected = torch.cat([tiny.stock_log_probs(stock, each.prompt, each.completion) for each in examples])
    expected.sum().backward()
    torch.testing.assert_close(got.cpu(), expected.detach(), atol=2e-4, rtol=0)
    for ours, theirs in zip(policy.model.parameters(), stock.parameters(), strict=True):
        assert not theirs.requires_grad or (ours.grad.cpu() - theirs.grad).norm() <= 1e-3 * theirs.grad.norm() + 1e-4

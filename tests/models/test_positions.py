"""Models that change their ways with length. The oracle runs the stock model on each token's own history."""

import random
from types import SimpleNamespace

import pytest
import tiny
import torch
from parity import assert_samples_as_stock, tokens
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from ponder.core.records import Sampling
from ponder.engine import Engine, Request
from ponder.engine.scheduler import schedule
from ponder.engine.stock import StockDecoder
from ponder.models import adapters
from ponder.models.chat import ChatFormat
from ponder.models.policy import Policy
from ponder.serve.batch import Batch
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


def test_short_and_long_prompts_that_arrive_in_turn_take_a_batch_each(monkeypatch):
    engine, batches, start = Engine(tiny.policy(**LONG)), [], StockDecoder.start
    sweeps = [Sweep([40 + n] * (5, 40)[n % 2], n, [None], engine.policy.chat, 3) for n in range(12)]

    def extend(rows, states):
        engine.draw(decoder, Sampling(3), None, rows, engine.policy.head(states))

    with engine.decoding(12, 50) as decoder:
        monkeypatch.setattr(decoder, "start", lambda prompts: batches.append(prompts) or start(decoder, prompts))
        schedule(decoder, engine.room, sweeps, extend, lambda: None)
    assert batches == [[sweep.prompt for sweep in sweeps[first::2]] for first in (0, 1)]


def test_an_echoed_prompt_gets_the_log_probabilities_that_it_was_sampled_with():
    policy, prompt = tiny.policy(**LONG), tokens(random.Random(0), SWITCH + 5)
    sample = SimpleNamespace(trace=SimpleNamespace(prompt=prompt), alternatives=0, logprobs={})
    with torch.no_grad():
        Batch(Engine(policy), 100, 1)._score_prompt(sample)
        want = one_by_one(tiny.model(**LONG), prompt[:1], prompt[1:])
    got = [value for _, [(_, value)] in sorted(sample.logprobs.items())]
    torch.testing.assert_close(torch.tensor(got), want, atol=2e-4, rtol=0)


LLAMA_4 = {"num_local_experts": 2, "intermediate_size_mlp": 16, "no_rope_layers": [1, 0], "attn_scale": 1.0}
SPARSE = {"index_block_size": 8, "index_topk_blocks": 3, "index_n_heads": 2, "index_head_dim": 8, "rotary_dim": 4}
DENSE = {"mlp_layer_types": ["dense"] * 2, "dense_intermediate_size": 16}


def build(kind, **own):
    if kind not in CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **tiny.SHAPE | own)).eval()


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        ("llama4_text", LLAMA_4 | {"floor_scale": SWITCH}),
        ("llama4_text", LLAMA_4 | {"floor_scale": SWITCH, "layer_types": ["full_attention"] * 2}),
        ("minimax_m3_vl_text", SPARSE | DENSE | {"layer_types": ["full_attention", "minimax_m3_sparse"]}),
    ],
)
def test_padding_is_not_taken_for_text(kind, own):
    stock, rng = build(kind, **own), random.Random(0)
    engine = Engine(Policy(build(kind, **own), ChatFormat(tiny.tokenizer())))
    requests = [Request(tokens(rng, count), range(2)) for count in (3, 14, 20, SWITCH - 1, SWITCH, 39, 39, 45)]
    for trace in (trace for group in engine.generate(requests, Sampling(14)) for trace in group):
        want = one_by_one(stock, trace.prompt, trace.tokens).detach()
        torch.testing.assert_close(torch.tensor(trace.logprobs), want, atol=2e-4, rtol=0)


def test_rows_that_pass_that_width_one_after_another_are_not_read_again_each_time(monkeypatch):
    engine = Engine(Policy(build("llama4_text", **LLAMA_4, floor_scale=64), ChatFormat(tiny.tokenizer())))
    engine.generate([Request([7], [0])], Sampling(1))  # with the last start-up check
    engine.policy.chat.stop_ids, read, start = [], [], StockDecoder.start
    monkeypatch.setattr(StockDecoder, "start", lambda self, prompts: read.extend(prompts) or start(self, prompts))
    engine.generate([Request([40] * count, [count]) for count in range(1, 32)], Sampling(66))
    assert 31 < len(read) <= 31 * 6  # the distance halves each time


def test_llama_4_takes_an_adapter():
    ours, stock = (tiny.adapted(adapters.add(build("llama4_text", **LLAMA_4), 4, 0)) for _ in range(2))
    assert_samples_as_stock(Engine(Policy(ours, ChatFormat(tiny.tokenizer(), eos=range(6, 26)))), stock)


@pytest.mark.parametrize(("original", "context"), [(1024, 4096), (256, 1024), (128, 1024)])
def test_yarn_extends_the_context_whether_or_not_its_length_was_raised(original, context):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": original}
    assert tiny.policy("qwen2", rope_parameters=yarn).context == context

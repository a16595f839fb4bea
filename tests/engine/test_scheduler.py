import weakref

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ponder import PonderError
from ponder.core.records import Problem, Sampling
from ponder.engine import Engine, Request, pooled, room
from ponder.engine.sampler import draw, key
from ponder.models.chat import ChatFormat
from ponder.models.policy import Policy
from ponder.thinking.budget import Budget
from ponder.thinking.prompts import prompt_all
from ponder.thinking.sweep import Sweep

TOKEN_BYTES = 2 * 2 * 2 * 8 * 4  # layers, key and value, heads, width, float32
ROW_BYTES = tiny.VOCABULARY * room.LOGIT_BYTES


@pytest.fixture(scope="module")
def policy():
    return tiny.policy(eos=range(6, 36))


def watch(policy):
    """Record the shape of the tokens, and the pool, in each pass."""
    seen = []

    def record(module, args, kwargs):
        seen.append((kwargs["input_ids"].shape, getattr(kwargs["plan"], "pool", None)))

    policy.backbone.register_forward_pre_hook(record, with_kwargs=True)
    return seen


@settings(max_examples=15)
@given(
    shapes=st.lists(st.tuples(st.integers(1, 6), st.integers(0, 5)), min_size=1, max_size=5),
    slots=st.integers(1, 12),
    temperature=st.sampled_from([0.2, 1.0]),
)
def test_a_trace_depends_on_its_seed_and_not_on_its_company(policy, shapes, slots, temperature):
    requests = [Request(list(range(40, 40 + n)), range(10 * i, 10 * i + k)) for i, (n, k) in enumerate(shapes)]
    sampling = Sampling(10, temperature)
    engine = Engine(policy, slots * (16 * TOKEN_BYTES + ROW_BYTES))
    for request, group in zip(requests, engine.generate(requests, sampling), strict=True):
        alone = [engine.generate([Request(request.prompt, [seed])], sampling)[0][0] for seed in request.seeds]
        assert [trace.tokens for trace in group] == [trace.tokens for trace in alone]


def test_memory_is_bounded_rows_are_replaced_and_each_prompt_is_computed_once():
    policy = tiny.policy(eos=range(6, 36))
    limit = 3 * 40 * TOKEN_BYTES
    engine = Engine(policy, limit + 3 * ROW_BYTES)
    seen = watch(policy)
    groups = engine.generate([Request([40 + i] * 10, range(5 * i, 5 * i + 5)) for i in range(4)], Sampling(30))
    assert sum(shape[1] for shape, pool in seen if pool is None) == 4 * 10
    assert max(pool.untyped_storage().nbytes() for _, pool in seen if pool is not None) == limit
    rows = [shape[0] for shape, pool in seen if pool is not None]
    fed = sum(len(trace.tokens) - 1 for group in groups for trace in group)
    assert sum(rows) <= fed  # no finished row is fed
    assert sum(rows) / len(rows) > 2.2  # and few of the 3 slots stand empty


@pytest.mark.parametrize("name", ["qwen3", "sliding", "soft-capped", "learned-positions"])
@pytest.mark.parametrize(("slots", "prefills"), [(2, 3), (4, 1)])
def test_a_long_prompt_goes_in_pieces_and_is_kept_only_if_there_is_room(name, slots, prefills, monkeypatch):
    monkeypatch.setattr(room, "LARGEST_PIECE", 16)
    engine = Engine(tiny.policy(name))
    monkeypatch.setattr(engine.room, "slots", lambda length: slots)
    engine.generate([Request([7], [0])], Sampling(1))  # with the last start-up check
    seen = watch(engine.policy)
    groups = engine.generate([Request([9, 8], [0]), Request(list(range(40, 73)), range(5))], Sampling(4))
    assert [shape[1] for shape, pool in seen if pool is None] == [2] + [16, 16, 1] * prefills
    for trace in (trace for group in groups for trace in group):
        expected = tiny.stock_log_probs(tiny.model(name), trace.prompt, trace.tokens).detach()
        torch.testing.assert_close(torch.tensor(trace.logprobs), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3", "sliding", "soft-capped"])
@pytest.mark.parametrize("shared", [5, 12, 40])
def test_a_system_prompt_is_computed_once_however_long_it_is(name, shared, monkeypatch):
    monkeypatch.setattr(room, "LARGEST_PIECE", 16)
    engine = Engine(tiny.policy(name))
    monkeypatch.setattr(engine.room, "slots", lambda length: 8)
    engine.generate([Request([7], [0])], Sampling(1))
    seen, system = watch(engine.policy), list(range(40, 40 + shared))
    prompts = [*(system + [100 + n] * 3 for n in range(20)), system, system[:-1], [9, 9]]
    groups = engine.generate([Request(prompt, [n]) for n, prompt in enumerate(prompts)], Sampling(3))
    prefills = [shape[1] for shape, pool in seen if pool is None]
    assert max(prefills) <= 16
    assert sum(prefills) <= shared + 20 * 3 + 2 + (shared + 2)  # the last may start a batch of all three
    for [trace] in groups:
        expected = tiny.stock_log_probs(tiny.model(name), trace.prompt, trace.tokens).detach()
        torch.testing.assert_close(torch.tensor(trace.logprobs), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("budgets", [(None,), (Budget(60), Budget(9), Budget(0))], ids=["plain", "budgets"])
def test_under_a_generous_cap_short_slots_come_first_and_give_the_same_traces(budgets, monkeypatch):
    monkeypatch.setattr("ponder.engine.engine.FIRST_TOKENS", 8)
    monkeypatch.setattr("ponder.engine.engine.ENOUGH_ROWS", 12)
    policy, limit = tiny.policy(eos=range(6, 16)), 2 * (700 * TOKEN_BYTES + ROW_BYTES)

    def traces(engine):
        sweeps = [Sweep([40 + n % 3] * (1 + n % 4), n, budgets, policy.chat, 500) for n in range(40)]
        engine.run(sweeps, Sampling(500))
        return [[(trace.tokens, trace.stop) for trace in sweep.traces] for sweep in sweeps]

    expected, tight = traces(Engine(policy)), Engine(policy, limit)
    assert max(len(each[0][0]) for each in expected) > 40
    tight.generate([Request([7], [0])], Sampling(1))
    seen = watch(policy)
    assert traces(tight) == expected
    pools = [pool for _, pool in seen if pool is not None]
    assert max(pool.shape[2] for pool in pools) == 24
    assert max(pool.nbytes for pool in pools) <= limit


def test_a_pool_is_given_back_before_the_next_is_prepared(monkeypatch):
    monkeypatch.setattr("ponder.engine.engine.FIRST_TOKENS", 4)
    engine, decoders = Engine(tiny.policy(), 200 * TOKEN_BYTES), []
    kind = engine.decoder_kind

    def packed(spare):
        assert not any(each() for each in decoders)
        return {}

    def watched(*arguments):
        decoders.append(weakref.ref(decoder := kind(*arguments)))
        return decoder

    engine._packed, engine.decoder_kind = packed, watched
    engine.generate([Request([40], range(4))], Sampling(150))
    assert len(decoders) > 2


def test_a_padded_batch_takes_prompts_of_like_lengths(monkeypatch):
    engine, widths = Engine(tiny.policy("hybrid")), []
    monkeypatch.setattr(engine.room, "slots", lambda length: 2)
    engine.generate([Request([7], [0])], Sampling(1))
    monkeypatch.setattr(engine.room, "together", lambda prompts, width: widths.append(width) or True)
    engine.generate([Request([40 + n] * length, [n]) for n, length in enumerate([2, 50, 3, 60])], Sampling(1))
    assert widths == [60, 3]


def test_a_wider_pool_gives_a_long_prompt_the_same_states(monkeypatch):
    policy, prompt = tiny.policy(dtype=torch.bfloat16), list(range(40, 73))
    with torch.no_grad():
        whole = pooled.PooledDecoder(policy, 1, 40).start([prompt])
        monkeypatch.setattr(pooled.PooledDecoder, "piece", 16)
        monkeypatch.setattr(pooled, "working_dtype", lambda like: torch.float32)
        torch.testing.assert_close(pooled.PooledDecoder(policy, 1, 40).start([prompt]), whole, atol=0.05, rtol=0)


def test_traces_that_agree_share_a_row():
    policy = tiny.policy()
    engine = Engine(policy, 8 * (8 * TOKEN_BYTES + ROW_BYTES))
    seen = watch(policy)
    [group] = engine.generate([Request([40, 41], range(8))], Sampling(6, temperature=0))
    assert [len(trace.tokens) for trace in group] == [6] * 8
    assert {shape[0] for shape, _ in seen} == {1}


def test_a_sequence_that_cannot_fit_is_refused(policy):
    with pytest.raises(PonderError, match="--kv-gb"):
        Engine(policy, 10 * TOKEN_BYTES).generate([Request([40], [0])], Sampling(10))


def test_every_terminator_ends_a_trace_and_the_reason_is_recorded(policy):
    [group] = Engine(policy).generate([Request([40], range(60))], Sampling(8))
    stops = policy.chat.stop_ids
    for trace in group:
        assert not set(trace.tokens[:-1]) & set(stops)
        assert trace.stop == ("eos" if trace.tokens[-1] in stops else "length")
        assert trace.stop == "eos" or len(trace.tokens) == 8
    assert len({trace.tokens[-1] for trace in group if trace.stop == "eos"}) > 5


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_forced_tokens_are_fed_marked_and_can_overrule_an_ending(name):
    policy = tiny.policy(name, eos=range(6, 66))

    def steer(trace, drawn):
        return 100 if drawn in policy.chat.stop_ids or len(trace.tokens) == 2 else None

    [group] = Engine(policy).generate([Request([70, 71], range(4))], Sampling(12), steer)
    for trace in group:
        assert (trace.stop, trace.tokens[2], trace.forced[2]) == ("length", 100, True)
        expected = tiny.stock_log_probs(tiny.model(name), trace.prompt, trace.tokens).detach()
        torch.testing.assert_close(torch.tensor(trace.logprobs), expected * ~torch.tensor(trace.forced))


def test_the_plain_format_stops_at_the_end_of_the_answer():
    policy = Policy(tiny.model(), ChatFormat(tiny.tokenizer(None)))
    script = policy.chat.tokenizer("<answer>4</answer> User:").input_ids
    [[trace]] = Engine(policy).generate([Request([40], [0])], Sampling(30), lambda trace, _: script[len(trace.tokens)])
    assert (policy.chat.decode(trace.tokens), trace.stop) == ("<answer>4</answer>", "stop")


def test_a_window_may_close_on_nothing_before_any_token():
    policy = Policy(tiny.model(), ChatFormat(tiny.tokenizer(None)))
    [[trace]] = Engine(policy).generate([Request([40], [0], Budget(0, style="window", closing=""))], Sampling(5))
    assert (trace.thinking, len(trace.tokens), any(trace.forced)) == (0, 5, False)


def test_overlong_prompts_are_left_out_whole_and_counted(policy, caplog):
    problems = [Problem(str(n), [{"role": "user", "content": "x" * n}]) for n in (5, 50, 7)]
    assert [each.problem.id for each in prompt_all(policy.chat, 1024, problems, 10, 8)] == ["5", "7"]
    assert "1 of 3" in caplog.text
    with pytest.raises(PonderError, match="lower --max-tokens"):
        prompt_all(policy.chat, 1024, problems, 10, 1020)


@pytest.mark.parametrize("vary", ["seeds", "high bits", "places"])
def test_the_sampler_draws_from_the_distribution(vary):
    count, chances = 40_000, torch.tensor([0.3, 0.0, 0.001, 0.2, 0.049, 0.1, 0.05, 0.25, 0.0, 0.03, 0.02])
    same, each = torch.zeros(count, dtype=torch.long), torch.arange(count)
    seeds, places = {"seeds": (each, same), "high bits": (each << 32, same), "places": (same, each)}[vary]
    drawn = draw(chances.log()[None], same, torch.tensor(list(map(key, seeds.tolist(), places.tolist()))))
    # Neighbours are independent, too: pairs follow the product of the chances.
    seen = torch.bincount(drawn[::2] * 11 + drawn[1::2], minlength=121)
    expected = torch.outer(chances, chances).flatten() * count / 2
    assert seen[expected == 0].sum() == 0
    assert ((seen - expected).abs() <= 4.5 * expected.sqrt() + (expected > 0)).all()

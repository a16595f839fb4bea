"""A few long prompts among short ones."""

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from parity import assert_samples_as_stock

from ponder.core.records import Sampling
from ponder.engine import Engine, Request, pooled, waves
from ponder.models.compiled import library
from ponder.thinking.sweep import Sweep


def requests(lengths):
    return [Request([40 + (n + i) % 200 for i in range(length)], [n]) for n, length in enumerate(lengths)]


def passes(engine, lengths, reply=8):
    """The shape of the tokens in each pass, for traces that must be those of the stock model."""
    engine.generate(requests([1]), Sampling(1))  # with the last start-up check
    engine.room.together(2, max(lengths))  # and measurement
    shapes = []
    with engine.policy.core.get_input_embeddings().register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape)):
        groups = engine.generate(requests(lengths), Sampling(reply))
    assert [len(trace.prompt) for [trace] in groups] == lengths
    return shapes, [trace for [trace] in groups]


def assert_as_stock(traces, name):
    stock = tiny.model(name)
    for trace in traces:
        expected = tiny.stock_log_probs(stock, trace.prompt, trace.tokens).detach()
        torch.testing.assert_close(torch.tensor(trace.logprobs), expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("name", ["hybrid", "sinks"])
def test_the_stock_cache_does_not_pad_short_prompts_to_a_long_one(name):
    shapes, traces = passes(Engine(tiny.policy(name)), [10] * 7 + [600] + [9] * 8)
    assert (1, 600) in shapes
    assert (15, 10) in shapes
    assert_as_stock(traces, name)


@pytest.mark.parametrize(("lengths", "reply"), [([30, 12, 10, 25], 8), ([300, 10, 10, 10], 100)])
def test_padding_that_costs_less_than_another_batch_is_accepted(lengths, reply):
    assert (4, lengths[0]) in passes(Engine(tiny.policy("hybrid")), lengths, reply)[0]


def test_a_long_prompt_does_not_leave_short_ones_with_few_slots():
    engine = Engine(tiny.policy())
    engine.room.limit = 2 * engine.room.slot(908)
    shapes, traces = passes(engine, [10] * 20 + [900] + [9] * 10)
    assert max(rows for rows, _ in shapes) == 30
    assert_as_stock(traces, "llama")


def test_nor_does_it_under_a_generous_cap():
    engine = Engine(tiny.policy(eos=range(6, 26), max_position_embeddings=4096))
    engine.room.limit = 3 * engine.room.slot(2400)
    assert max(rows for rows, _ in passes(engine, [10] * 20 + [800], reply=1600)[0]) >= 15


def test_a_long_prompt_that_runs_out_of_memory_by_itself_is_read_in_smaller_pieces(monkeypatch):
    engine, piece = Engine(tiny.policy()), pooled.PooledDecoder._piece
    engine.room.limit = 6 * engine.room.slot(908)
    most = engine.room.piece * 3 // 4

    def scarce(self, pieces, *arguments):
        if len(pieces[0]) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return piece(self, pieces, *arguments)

    monkeypatch.setattr(pooled.PooledDecoder, "_piece", scarce)
    assert_as_stock(passes(engine, [10] * 30 + [900])[1], "llama")
    assert most / 2 < engine.room.piece <= most < 900
    most = 1
    with pytest.raises(torch.OutOfMemoryError):
        engine.generate(requests([900]), Sampling(8))


def test_with_room_for_all_they_run_together():
    assert max(rows for rows, _ in passes(Engine(tiny.policy()), [10] * 20 + [900])[0]) == 21


@pytest.fixture(scope="module", params=["llama", "hybrid"])
def engine(request):
    return Engine(tiny.policy(request.param), 10**6)


@given(st.lists(st.integers(1, 30) | st.integers(1, 1000), min_size=1, max_size=80), st.integers(1, 300))
def test_every_sweep_is_in_one_wave_and_in_its_order(engine, lengths, reply):
    sweeps = [Sweep(each.prompt, n, [None], engine.policy.chat, reply) for n, each in enumerate(requests(lengths))]
    sweeps.sort(key=lambda sweep: -len(sweep.prompt) * bool(engine.policy.fallback))

    def steps(some):
        return engine.room.steps([each.prompt for each in some], reply, reply + max(len(each.prompt) for each in some))

    found = [[sweeps.index(sweep) for sweep in wave] for wave in waves.by_length(sweeps, steps)]
    assert sorted(place for wave in found for place in wave) == list(range(len(sweeps)))
    assert all(wave and wave == sorted(wave) for wave in found)


@pytest.mark.parametrize("name", ["llama", "sliding", "soft-capped"])
def test_plain_attention_reads_short_rows_no_further_for_a_long_one(name, monkeypatch):
    monkeypatch.setattr(library, "is_available", lambda: False)
    monkeypatch.setattr(pooled, "CALL_BYTES", (1000, 1000))
    engine, read, attend = Engine(tiny.policy(name)), [], pooled.attend
    assert_samples_as_stock(Engine(tiny.policy(name, eos=range(6, 26))), tiny.model(name))
    engine.generate(requests([1]), Sampling(1))
    monkeypatch.setattr(pooled, "attend", lambda *given: read.append(given[2].shape[::2]) or attend(*given))
    _, traces = passes(engine, [10, 600, 9, 8, 300, 10], reply=2)
    assert set(read) == {(6, 11), (1, 601), (1, 301)}
    assert_as_stock(traces, name)

"""The GPU's decoder. Without a GPU its kernels run in Triton's interpreter, and a tape stands in for a CUDA graph."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from parity import assert_samples_as_stock
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from ponder.engine import Engine, decoders
from ponder.engine.graphs import GraphedDecoder, Graphs
from ponder.engine.pooled import PooledDecoder
from ponder.models import adapters, stacks
from ponder.models.attention import Layer
from ponder.models.chat import ChatFormat
from ponder.models.compiled import library
from ponder.models.policy import Policy

kernels = pytest.importorskip("ponder.engine.kernels", exc_type=ImportError, reason="needs Triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
interpreted = pytest.mark.skipif(DEVICE == "cuda", reason="the real thing is tested here")


@pytest.fixture(scope="module", autouse=True)
def interpreter():
    query, padding = torch.zeros(1, 1, 1, 16, device=DEVICE), torch.tensor([-1], device=DEVICE)
    try:
        kernels.attend(Layer(0, 1.0, None, None), query, query, query, padding.new_zeros(3), padding)
    except Exception as error:
        if "only 0-dimensional arrays" not in str(error):
            raise
        pytest.skip("this Triton's interpreter needs NumPy before 2.4")


@pytest.fixture(autouse=True)
def no_cpu_kernels(monkeypatch):
    """A GPU has none, and the tape would not see them."""
    monkeypatch.setattr(library, "is_available", lambda: False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE == "cuda"), ids=str)
@pytest.mark.parametrize(
    ("group", "width", "window", "softcap", "programs"),
    [(3, 16, None, None, 512), (1, 24, 70, None, 20), (17, 8, None, 1.5, 1)],
)
def test_the_kernel_is_the_formula(dtype, group, width, window, softcap, programs, monkeypatch):
    monkeypatch.setattr(kernels, "PROGRAMS", programs)
    torch.manual_seed(0)
    positions = [0, 64, 199, -1, 131]
    pool = torch.randn(2, 2, 5, 2, 200, width).to(DEVICE, dtype)
    for row, position in enumerate(positions):
        pool[:, :, row, :, max(position, 0) :] = torch.nan
    query, key = torch.randn(5, 2 * group + 2, 1, width).to(DEVICE, dtype).split([2 * group, 2], 1)
    value = torch.randn(5, 7, 1, width).to(DEVICE, dtype)[:, 3:5]  # all are parts of wider results
    expected = pool.clone()
    where = (torch.tensor(values, device=DEVICE) for values in ([pool.data_ptr(), 5, 200], positions))
    got = kernels.attend(Layer(1, 0.3, window, softcap), query, key, value, *where)

    for row, position in enumerate(positions):
        if position >= 0:
            expected[1, :, row, :, position] = torch.stack([key, value])[:, row, :, 0]
            seen = expected[1, :, row, :, : position + 1][:, :, -(window or 200) :]
            keys, values = seen.double().repeat_interleave(group, 1)
            scores = 0.3 * query[row].double() @ keys.mT
            want = (softcap * torch.tanh(scores / softcap) if softcap else scores).softmax(-1) @ values
            torch.testing.assert_close(got[row].double(), want, atol=20 * torch.finfo(dtype).eps, rtol=0)
    torch.testing.assert_close(pool, expected, atol=0, rtol=0, equal_nan=True)
    assert got.isfinite().all()


@pytest.mark.parametrize("target", ["90 bfloat16 128 0", "86 float32 256 50"])
def test_the_kernels_compile_with_wide_loads_and_fit_shared_memory(target, tmp_path):
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), *target.split()]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    split, merge, *rows = map(json.loads, result.stdout.splitlines())
    assert max(split["shared"], merge["shared"]) <= 99 * 1024  # what consumer cards have
    assert "cp.async.cg.shared.global" in split["ptx"]  # 16 bytes at a time
    assert len(rows) == 5
    assert all("ld.global.v4.b32" in each["ptx"] for each in rows)


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it runs no Python again, works on the tensors that it saw, and cannot read one."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.monkeypatch, self.calls, self.made = monkeypatch, [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags) - self.spared(func):
            raise RuntimeError("called a synchronizing operation")
        return self.note(func, *args, **(kwargs or {}))

    @staticmethod
    def spared(func):
        return set(func.tags) if func is torch.ops.aten.index.Tensor else set()

    def note(self, func, *args, **kwargs):
        with _disable_current_modes():
            self.calls.append((func, args, kwargs, func(*args, **kwargs)))
        return self.calls[-1][-1]

    def record(self, work):
        self.made, self.calls, attend = self.made + 1, [], kernels.attend
        with self, self.monkeypatch.context() as patch:
            patch.setattr(kernels, "attend", lambda *args: self.note(attend, *args))
            result, calls = work(), self.calls

        def replay():
            for func, args, kwargs, out in calls:
                for old, new in zip(tree_leaves(out), tree_leaves(func(*args, **kwargs)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            return result

        return replay


@interpreted
@pytest.mark.parametrize(("name", "recordings"), [("qwen2", 2), ("soft-capped", 1)])
def test_replayed_steps_follow_a_new_pool_and_new_weights(name, recordings, monkeypatch):
    monkeypatch.setattr(kernels, "PROGRAMS", 1)
    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    engine, tape = Engine(tiny.policy(name, eos=range(6, 46), **small)), Tape(monkeypatch)
    engine.decoder_kind = decoders.graphed(engine.policy, tape.record)
    monkeypatch.setattr(engine, "_packed", lambda spare: {})
    stock = tiny.model(name, seed=1, **small)
    engine.policy.model.load_state_dict(stock.state_dict())
    assert_samples_as_stock(engine, stock)
    assert engine.decoder_kind is not PooledDecoder
    assert tape.made == recordings  # for up to 8 rows at start-up, and for 16 if the traces part that far


@interpreted
def test_an_adapted_layer_takes_eight_products_and_follows_an_update(monkeypatch):
    monkeypatch.setattr(kernels, "PROGRAMS", 1)
    small, tape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}, Tape(monkeypatch)
    ours, stock = (adapters.add(tiny.model("qwen2", **small), 4, 0) for _ in range(2))
    stacks.lay_out(ours.get_base_model(), torch.device("cpu"))
    engine = Engine(Policy(ours, ChatFormat(tiny.tokenizer(), eos=range(6, 46))))
    engine.decoder_kind = decoders.graphed(engine.policy, tape.record)
    monkeypatch.setattr(engine, "_packed", lambda spare: {})
    monkeypatch.setattr(engine.room, "slots", lambda length: 8)
    ours.load_state_dict(tiny.adapted(stock).state_dict())
    assert_samples_as_stock(engine, stock)
    assert tape.made == 1  # at start-up, before the update
    assert sum(str(call[0]).startswith(("aten.mm", "aten.addmm")) for call in tape.calls) == 8
    assert sum(str(call[0]).startswith("aten.roll") for call in tape.calls) == 1  # queries and keys turn together


@interpreted
def test_a_graph_that_would_miss_an_update_is_caught_while_the_adapter_is_zero(monkeypatch, caplog):
    monkeypatch.setattr(kernels, "PROGRAMS", 1)
    monkeypatch.setattr(Graphs, "refresh", lambda self: None)
    ours = adapters.add(tiny.model("qwen2", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1), 4, 0)
    stacks.lay_out(ours.get_base_model(), torch.device("cpu"))
    assert decoders.graphed(Policy(ours, ChatFormat(tiny.tokenizer())), Tape(monkeypatch).record) is PooledDecoder
    assert "graphed logits differ" in caplog.text


@interpreted
def test_steps_are_recorded_again_once_the_weights_have_moved(monkeypatch):
    monkeypatch.setattr(kernels, "PROGRAMS", 1)
    policy, tape = tiny.policy(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1), Tape(monkeypatch)
    graphs, recordings = Graphs(policy, tape.record), []
    for moved in (False, False, True):
        for weight in policy.model.parameters() if moved else ():
            weight.data = weight.data.clone()
        with torch.no_grad():
            decoder = GraphedDecoder(policy, 1, 8, graphs)
            decoder.start([[7, 8]])
            decoder.advance([0], [[9]])
        recordings.append(tape.made)
    assert recordings == [1, 1, 2]


def test_a_recording_that_fails_takes_the_others_with_it():
    recordings = []

    def record(work):
        recordings.append(work)
        if len(recordings) == 3:
            raise torch.OutOfMemoryError
        return lambda: torch.zeros(32, 1)

    graphs = Graphs(tiny.policy(), record)
    for rows in (8, 16, 8, 32, 8):
        with suppress(torch.OutOfMemoryError):
            graphs.step(torch.full([rows], 7), [0] * rows)
    assert len(recordings) == 4
    assert list(graphs.steps) == [8]


@interpreted
def test_a_model_that_cannot_be_recorded_falls_back_and_says_why(monkeypatch, caplog):
    policy = tiny.policy()
    policy.backbone.norm.register_forward_hook(lambda module, inputs, output: output * bool(output.any()))
    assert decoders.graphed(policy, Tape(monkeypatch).record) is PooledDecoder
    assert (
        "without CUDA graphs, which is slower: graphed inference fails with RuntimeError (called a sync" in caplog.text
    )


@interpreted
def test_a_kernel_that_is_wrong_only_far_into_a_sequence_is_caught(monkeypatch, caplog):
    monkeypatch.setattr(kernels, "PROGRAMS", 1)
    attend, policy = kernels.attend, tiny.policy(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    monkeypatch.setattr(kernels, "attend", lambda layer, *rest: attend(replace(layer, window=64), *rest))
    assert decoders.graphed(policy, lambda work: work) is PooledDecoder
    assert "graphed logits differ" in caplog.text


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("name", [*tiny.FAST, "adapted"])
def test_sampling_on_a_gpu(name):
    def model():
        return tiny.adapted(adapters.add(tiny.model(), 4, 0)) if name == "adapted" else tiny.model(name)

    ours = model()
    if name == "adapted":
        stacks.lay_out(ours.get_base_model(), torch.device("cuda"))
    engine = Engine(Policy(ours.cuda(), ChatFormat(tiny.tokenizer(), eos=range(6, 26))))
    assert engine.policy.fallback is None
    # Experts are chosen on the host, and GPT-2 reads its input to see whether it is padded.
    assert engine.decoder_kind is not PooledDecoder or "experts" in name or name == "learned-positions"
    for _ in range(2):
        assert_samples_as_stock(engine, model(), tolerance=2e-3)

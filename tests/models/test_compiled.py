"""Each compiled kernel against its formula in float64, at every width of vector and at sizes that fill none."""

import copy
import os
import random
from functools import cache, partial

import pytest
import tiny
import torch
from parity import assert_samples_as_stock, assert_trains_as_stock, needs_compiler
from torch import nn
from widths import (
    HAS_BFLOAT16,
    HAS_PRODUCTS,
    KINDS,
    NARROWER,
    WIDE,
    assert_rounded,
    needs_avx2,
    needs_bfloat16,
    needs_products,
)
from widths import each_width as each_width

from ponder.core.records import Sampling
from ponder.engine import Engine
from ponder.engine.compiled import _Step
from ponder.models import device, linear, memory, shortcuts
from ponder.models.attention import Layer
from ponder.models.compiled import library, products, rows
from ponder.models.compiled.tree import Tiles
from ponder.models.head import Head
from ponder.models.recompute import recomputing
from ponder.models.tree import merge
from ponder.train.batch import Example
from ponder.train.batching import Batching
from ponder.train.costs import Costs
from ponder.train.optimiser import Optimiser
from ponder.train.passes import Passes

pytestmark = needs_compiler


def assert_as_formula(kernel, formula, *inputs, roundings=1):
    ours, theirs = [x.detach().requires_grad_() for x in inputs], [x.double().requires_grad_() for x in inputs]
    got, want = kernel(*ours), formula(*theirs)
    assert_rounded(got, want)
    with torch.no_grad():
        assert torch.equal(kernel(*inputs), got)
    above = torch.randn_like(got)
    for a, b in zip(
        torch.autograd.grad(got, ours, above), torch.autograd.grad(want, theirs, above.double()), strict=True
    ):
        assert_rounded(a, b, roundings)


@pytest.mark.parametrize("shape", [(1, 1, 577), (2, 50, 3, 7), (1, 301, 96)])
def test_norms(dtype, shape):
    x, weight = (torch.randn(shape) * 0.1).to(dtype), torch.randn(shape[-1]).to(dtype)
    assert_as_formula(
        lambda x, w: rows.norm(x, w, 0.01),
        lambda x, w: x / (x.square().mean(-1, True) + 0.01).sqrt() * w,
        x,
        weight,
        roundings=2,
    )


@pytest.mark.parametrize("width", [2, 40, 128])
def test_rotations_of_a_slice(dtype, width):
    angles = torch.randn(3, 50, 1, width // 2) * 9
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def formula(x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.complex(cos.double(), sin.double())
        return torch.cat([turned.real, turned.imag], -1)

    tables = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
    assert_as_formula(lambda x: rows.rotate(x, *tables), formula, torch.randn(3, 50, 5, width).to(dtype)[:, :, 1:4])


@pytest.mark.parametrize("size", [1, 100])
def test_gates_of_slices(dtype, size):
    gate, up = (torch.randn(2, 70, 2 * 131) * size).to(dtype).chunk(2, -1)
    assert_as_formula(rows.gated, lambda gate, up: gate / (1 + (-gate).exp()) * up, gate, up)


@pytest.mark.parametrize(("temperature", "scale", "offset"), [(1, 1, 0), (0, 1, -300), (0.6, 0.25, 50)])
def test_chosen_log_probabilities(dtype, temperature, scale, offset):
    logits, tokens = (torch.randn(40, 3001) * 4 + offset).to(dtype), torch.randint(3001, [40])
    logits[:, 0], tokens[tokens == 0] = -torch.inf, 1
    assert_as_formula(
        lambda x: Head(nn.Identity(), scale).chosen(x, tokens, Sampling(1, temperature)),
        lambda x: (x * scale / (temperature or 1)).log_softmax(-1)[range(40), tokens],
        logits,
        roundings=2,
    )


def test_gradients_are_summed_in_float32(dtype):
    total, part = torch.randn(301, 77), torch.randn(77, 301).to(dtype).T
    expected = total + part.float()
    rows.accumulate(total, part)
    assert torch.equal(total, expected)


def attention(query, key, value, visible, layer):
    scores = query @ key.repeat_interleave(query.shape[1] // key.shape[1], 1).mT * layer.scale
    scores = layer.softcap * (scores / layer.softcap).tanh() if layer.softcap else scores
    return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value.repeat_interleave(
        query.shape[1] // key.shape[1], 1
    )


@pytest.mark.parametrize(("width", "group"), [(6, 7), (80, 1)])
def test_attention_over_trees(dtype, width, group):
    for seed, window in enumerate([None, 1, 70, 10**10]):
        rng, sequences = random.Random(seed), [[0] * 210]
        for _ in range(4):
            sequences.append(rng.choice(sequences)[: rng.randrange(200)] + rng.choices(range(9), k=rng.randint(1, 150)))
        tree, layer = merge(sequences), Layer(0, 0.2, window, None)
        visible = torch.zeros(len(tree.tokens), len(tree.tokens), dtype=torch.bool)
        for path in tree.paths:
            for place, node in enumerate(path):
                visible[node, path[: place + 1][-(window or len(path)) :]] = True
        inputs = [torch.randn(1, 2 * heads, len(visible), width).to(dtype) for heads in (group, 1, 1)]
        plan = Tiles(tree.runs, torch.device("cpu"))
        if window == 1:  # and so no gradient for queries and keys
            assert torch.equal(plan.attend(layer, *inputs), inputs[2].repeat_interleave(group, 1))
            continue
        assert_as_formula(
            partial(plan.attend, layer), partial(attention, visible=visible, layer=layer), *inputs, roundings=2
        )


@pytest.mark.parametrize(("width", "group"), [(6, 7), (80, 1)])
def test_a_decoding_step_reads_only_what_has_been_written(dtype, width, group):
    places, lent = torch.tensor([299, 0, 150, 128]), [0, 0, 140, 17]
    for layer in (Layer(1, 0.2, None, None), Layer(1, 0.3, 20, None), Layer(1, 0.3, 200, 0.7)):
        whole, query = torch.randn(2, 4, 2, 300, width).to(dtype), torch.randn(4, 2 * group, 1, width).to(dtype)
        pool = torch.full((2, *whole.shape), torch.nan, dtype=dtype)
        for row, place in enumerate(places):
            whole[:, row, :, : lent[row]] = whole[:, 0, :, : lent[row]]
            pool[1, :, row, :, lent[row] : place] = whole[:, row, :, lent[row] : place]
        new = whole[:, range(4), :, places].transpose(0, 1)[:, :, :, None]
        got = _Step(pool, torch.tensor([(row, places[row], 0, lent[row]) for row in range(4)])).attend(
            layer, query, *new
        )
        behind = places[:, None, None, None] - torch.arange(300)
        assert_rounded(
            got, attention(query.double(), *whole.double(), (behind >= 0) & (behind < (layer.window or 300)), layer)
        )
        assert torch.equal(pool[1, :, range(4), :, places], whole[:, range(4), :, places])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_is_never_hidden(dtype, bad):
    x, one, layer = torch.randn(1, 1, 5, 6).to(dtype), torch.ones(1, 1, 5, 6, dtype=dtype), Layer(0, 1.0, None, None)
    x[0, 0, 2, 3] = bad
    results = [
        rows.norm(x, one[0, 0, 0], 0.1),
        rows.gated(x, one),
        rows.chosen_log_probs(x[0, 0], torch.zeros(5, dtype=torch.int64), 1),
        Tiles(merge([[0] * 5]).runs, x.device).attend(layer, one, x, one),
        _Step(torch.stack([x, one])[None], torch.tensor([[0, 4, 0, 0]])).attend(
            layer, one[:, :, :1].repeat(1, 7, 1, 1), *[one[:, :, :1]] * 2
        ),
    ]
    assert [bool(each.isfinite().all()) for each in results] == [False] * 5


@needs_avx2
@pytest.mark.parametrize(
    ("count", "outputs", "inputs"), [*((n, 64, 128) for n in range(8)), (513, 192, 64), (7, 1600, 1664), (1601, 64, 64)]
)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", KINDS, indirect=True, ids=str)
def test_linear_layers(count, outputs, inputs, bias, dtype):
    layer, x = nn.Linear(inputs, outputs, bias).to(dtype), torch.randn(1, inputs, count).to(dtype).mT
    exact, wide, above = (
        copy.deepcopy(layer).double(),
        x.double().requires_grad_(),
        torch.randn(1, count, outputs).to(dtype),
    )
    got = products.linear(layer, x.requires_grad_())
    assert_rounded(got, exact(wide))
    got.backward(above)
    exact(wide).backward(above.double())
    for ours, theirs in zip([x, *layer.parameters()], [wide, *exact.parameters()], strict=True):
        assert_rounded(ours.grad, theirs.grad)
    with torch.no_grad(), shortcuts.replaced(linear.packed(layer)):
        assert torch.equal(layer(x[:, -3:]), got[:, -3:])  # so sampling and training round alike


@needs_avx2
@pytest.mark.parametrize(("outputs", "inputs"), [(192, 64), (192, 1664)])
@pytest.mark.parametrize(("inexact", "halved"), [(0, 0), (63, 0), (64, 64), (191, 128), (None, 192)])
@pytest.mark.parametrize("dtype", [(t, torch.float32) for t in ["", *NARROWER]], indirect=True, ids=str)
def test_weights_are_halved_up_to_the_first_that_would_change(outputs, inputs, inexact, halved, dtype):
    weight, bias = torch.randn(outputs, inputs).bfloat16().float(), torch.randn(outputs)
    if inexact is not None:
        weight[inexact, -1] = 1 + 2**-23
    packed = products.Packed(weight, bias)
    assert packed.weight.numbers.nbytes == weight.nbytes - 2 * halved * inputs
    for count in [*range(13), 600]:
        x = torch.randn(count, inputs)
        assert_rounded(packed(x), x.double() @ weight.double().T + bias)
        assert torch.equal(packed(x), products.OPERATOR(x, weight, bias))


@needs_avx2
@pytest.mark.parametrize(("count", "outputs", "inputs"), [(1, 64, 64), (6, 128, 1664), (513, 192, 128)])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [(t, torch.float32) for t in ["", *NARROWER]], indirect=True, ids=str)
def test_bfloat16_layers_where_the_processor_has_none(count, outputs, inputs, bias, dtype, monkeypatch):
    monkeypatch.setattr(device, "has_bfloat16", lambda _: False)
    layer, x = nn.Linear(inputs, outputs, bias).bfloat16(), torch.randn(1, inputs, count).bfloat16().mT
    # In a file, a weight may start at any even address.
    layer.weight.data = torch.cat([x.new_zeros(1), layer.weight.flatten()])[1:].view_as(layer.weight)
    exact, wide = copy.deepcopy(layer).double(), x.double().requires_grad_()
    got, above = linear.compiled(layer)[layer](x.requires_grad_()), torch.randn(1, count, outputs).bfloat16()
    assert_rounded(got, exact(wide))
    got.backward(above)
    exact(wide).backward(above.double())
    for ours, theirs in zip([x, *layer.parameters()], [wide, *exact.parameters()], strict=True):
        assert_rounded(ours.grad, theirs.grad)
    assert torch.equal(linear.packed(layer)[layer](x.detach()), got)
    assert linear.packed_bytes(layer) == layer.weight.nbytes


@needs_bfloat16
def test_products_add_to_the_masters_gradient_unrounded():
    torch.manual_seed(0)
    layer, (xs, aboves) = nn.Linear(64, 64, bias=False).bfloat16(), torch.randn(2, 3, 9, 64).bfloat16()
    optimiser = Optimiser({"weight": layer.weight}, 1.0)
    for _ in range(2):
        optimiser.discard()
        for x, above in zip(xs, aboves, strict=True):
            products.linear(layer, x).backward(above)
        assert_rounded(optimiser.masters["weight"].grad, aboves.flatten(0, 1).double().T @ xs.flatten(0, 1).double())
    assert layer.weight.grad is None


@needs_avx2
@pytest.mark.parametrize("turned", [False, True])
def test_a_float32_weights_gradient_is_summed_in_place_whatever_its_layout(turned):
    torch.manual_seed(0)
    layer, (xs, aboves) = nn.Linear(64, 64, bias=False), torch.randn(2, 3, 9, 64)
    layer.weight.data, seen = layer.weight.data.T if turned else layer.weight.data, []
    layer.weight.register_hook(lambda gradient: seen.append(gradient is not None))
    for x, above in zip(xs, aboves, strict=True):
        products.linear(layer, x).backward(above)
    assert_rounded(layer.weight.grad, aboves.flatten(0, 1).double().T @ xs.flatten(0, 1).double())
    assert sum(seen) == (3 if turned else 1)


@needs_avx2
@pytest.mark.parametrize("recompute", ["none", "cheap", "layers"])
@pytest.mark.parametrize("name", ["qwen2", "soft-capped", "hybrid"])
def test_float32_trains_as_stock_on_compiled_products(name, recompute, monkeypatch):
    monkeypatch.setattr(products, "beats_blas", products.suits)
    policy = tiny.policy(name, **WIDE)
    assert policy.core.lm_head.forward.func is products.linear
    assert_trains_as_stock(policy, tiny.model(name, **WIDE), recompute=recompute)


def gradient(name, dtype=torch.bfloat16, recompute="none"):
    policy = tiny.policy(name, dtype, **WIDE)
    policy.model.load_state_dict(tiny.model(name, torch.bfloat16, **WIDE).state_dict())
    optimiser = Optimiser(policy.trainable(), 1.0)
    examples = [Example(list(range(6, 90)), list(range(start, start + 150))) for start in range(6, 12)]
    Passes(policy, Sampling(1), Batching(600, recompute)).run(examples, lambda values, _: values.sum())
    return torch.cat([master.grad.flatten() for master in optimiser.masters.values()])


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "soft-capped", "learned-positions"])
def test_a_model_in_bfloat16_has_as_good_a_gradient_with_kernels_as_without(name, monkeypatch, caplog):
    compiled = gradient(name)
    monkeypatch.setattr(library, "is_available", lambda: False)
    want, plain = gradient(name, torch.float32), gradient(name)
    assert torch.equal(compiled, plain) == (name == "soft-capped" and not HAS_PRODUCTS)  # no other kernel serves it
    assert (compiled - want).norm() < 1.1 * (plain - want).norm()
    assert not caplog.text


def test_neither_threads_nor_recomputing_change_a_gradient(request, monkeypatch):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    alone = gradient("qwen3")
    with monkeypatch.context() as patch:  # a run that recomputes carries no prefix, and so sums in another order
        patch.setattr("ponder.train.prefixes.SHARE", 1e-9)
        uncarried = gradient("qwen3")
    for level in ("cheap", "layers"):
        assert torch.equal(gradient("qwen3", recompute=level), uncarried)
    if HAS_BFLOAT16:  # PyTorch's own products make no such promise
        torch.set_num_threads(3)
        assert torch.equal(gradient("qwen3"), alone)


@needs_products
def test_cheap_recomputing_keeps_the_products():
    policy, kept = tiny.policy(dtype=torch.bfloat16, **WIDE), {}
    for level in ("cheap", "layers"):
        with recomputing(policy.model, level):
            kept[level] = memory.kept_by(lambda: policy.states([[7] * 100]))
    outputs = sum(each.out_features for each in policy.backbone.modules() if isinstance(each, nn.Linear))
    assert kept["cheap"] - kept["layers"] == 100 * outputs * 2


@needs_avx2
@pytest.mark.parametrize("kind", [torch.float32, pytest.param(torch.bfloat16, marks=needs_products)], ids=str)
def test_products_that_are_wrong_are_not_used(kind, monkeypatch, caplog):
    monkeypatch.setattr(products, "_product", lambda x, *rest, product=products._product: product(x.flip(-1), *rest))
    policy = tiny.policy(dtype=kind, **WIDE)
    assert ("The products run unfused" in caplog.text) == (kind == torch.bfloat16 or HAS_BFLOAT16)  # or on BLAS
    with Engine(policy).decoding(1, 8):
        assert "without packed weights" in caplog.text
        assert not policy.sample.fault("any", policy._packed_logits)


@pytest.fixture
def gcc(tmp_path, monkeypatch):
    """Sets up a gcc that fails on the files that match a pattern, or none at all."""

    def install(failing):
        if failing:
            fail = f'case "$*" in *{failing}.c*) printf "In function:\\nan error\\nmore" >&2; exit 1;; esac'
            (tmp_path / "gcc").write_text(f'#!/bin/sh\n{fail}\nPATH="{os.environ["PATH"]}" exec gcc "$@"\n')
            (tmp_path / "gcc").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        for name in ("is_available", "_builds", "_library"):
            monkeypatch.setattr(library, name, cache(getattr(library, name).__wrapped__))

    return install


@pytest.mark.parametrize("failing", [None, "*", "rows", "tree", "step"])
def test_what_gcc_cannot_build_runs_on_pytorch_and_one_line_says_why(failing, gcc, caplog):
    gcc(failing)
    policy = tiny.policy(eos=range(6, 26))
    assert_samples_as_stock(Engine(policy), tiny.model())
    assert_trains_as_stock(policy, tiny.model())
    [message] = caplog.messages
    assert ("an error" if failing else "Install gcc") in message
    assert not policy.fallback


@needs_bfloat16
def test_a_gcc_too_old_for_bfloat16_leaves_the_weights_packed_for_onednn(gcc, caplog):
    gcc("products")
    assert Engine(tiny.policy(dtype=torch.bfloat16, **WIDE))._packed(spare=10**9)
    assert caplog.messages == ["The kernels of products.c cannot be built, so slower ones run: an error"]


def test_the_memory_plan_counts_each_threads_share_of_the_keys_gradient(monkeypatch):
    policy, planned = tiny.policy(), []
    for threads in (1, 65):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        planned.append(Costs(policy).whole[1])
    assert planned[1] - planned[0] == 64 * 2 * 64 * 4  # threads, key and value, padded width, float32

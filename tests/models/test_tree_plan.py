"""Each way of attending over a tree, against every node's own attention in float64."""

import random
from itertools import product

import flash
import pytest
import tiny
import torch
from parity import assert_trains_as_stock, needs_compiler

from ponder.models import attention, blocks, memory, varlen
from ponder.models.attention import Layer
from ponder.models.compiled import library
from ponder.models.compiled.tree import Tiles
from ponder.models.recompute import recomputing
from ponder.models.tree import merge
from ponder.models.tree_plan import TreePlan
from ponder.train.costs import Costs

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def with_flash(monkeypatch):
    monkeypatch.setattr(varlen, "has_kernel", lambda query: True)
    varlen._is_right.cache_clear()
    yield flash.kernels
    varlen._is_right.cache_clear()


def exact(tree, layer, query, key, value):
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    outputs = {}
    for path in tree.paths:
        for place, node in enumerate(path):
            seen = path[: place + 1][-(layer.window or len(path)) :]
            scores = query[:, :, [node]] @ key[:, :, seen].mT * layer.scale
            scores = (scores / layer.softcap).tanh() * layer.softcap if layer.softcap else scores
            outputs[node] = scores.softmax(-1) @ value[:, :, seen]
    return torch.cat([outputs[node] for node in sorted(outputs)], 2)


def error(got, want):
    return (got - want).norm() / want.norm()


def assert_exact(plan, tree, layer, inputs, above, device="cpu"):
    ours = [each.clone().to(device).requires_grad_() for each in inputs]
    theirs = [each.double().requires_grad_() for each in inputs]
    got, want = plan.attend(layer, *ours).cpu(), exact(tree, layer, *theirs)
    got.backward(above)
    want.backward(above.double())
    assert error(got, want) < 0.004
    assert max(error(a.grad.cpu(), b.grad) for a, b in zip(ours, theirs, strict=True)) < 0.012


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize(
    ("way", "device"),
    [
        *((way, "cpu") for way in (blocks.Blocks, varlen.Varlen)),
        pytest.param(Tiles, "cpu", marks=needs_compiler),
        *(pytest.param(way, "cuda", marks=needs_gpu) for way in (blocks.Blocks, varlen.Varlen)),
    ],
)
def test_values_and_gradients_on_random_trees(way, device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sequences = [[0, 1]]
    for _ in range(rng.randint(1, 6)):
        sequences.append(rng.choice(sequences)[: rng.randrange(30)] + rng.choices(range(9), k=rng.randint(1, 30)))
    tree, (heads, group) = merge(sequences), rng.choice([(1, 1), (1, 4), (3, 1), (2, 3)])
    *inputs, above = (torch.randn(1, n * heads, len(tree.tokens), 16).bfloat16() for n in (group, 1, 1, group))
    plan = way(tree.runs, torch.device(device))
    with flash.kernels():
        for window in (None, rng.choice([2, 5, 20])):
            assert_exact(plan, tree, Layer(0, rng.choice([0.25, 0.3]), window, None), inputs, above, device)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_runs_that_are_cut_into_blocks(device, seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for name, value in {
        "NODES": rng.choice([1, 4, 7]),
        "FEWEST_NODES": 2,
        "SCORES": (rng.choice([1, 999]),) * 2,
    }.items():
        monkeypatch.setattr(blocks, name, value)
    start = rng.choices(range(9), k=rng.randrange(30))
    tree = merge([start + rng.choices(range(9), k=rng.randint(2, 30)) for _ in range(3)])
    *inputs, above = (torch.randn(1, heads, len(tree.tokens), 16) for heads in (6, 2, 2, 6))
    plan = blocks.Blocks(tree.runs, torch.device(device))
    for window, cap in product([None, 2, 9, 25], [None, 1.5]):
        assert_exact(plan, tree, Layer(0, 0.25, window, cap), inputs, above, device)


@pytest.mark.parametrize(("window", "cap", "prefix"), [(None, 5.0, 0), (900, None, 0), (None, None, 0.6)])
def test_masks_and_capped_scores_do_not_grow_with_the_square_of_a_run(window, cap, prefix, monkeypatch):
    monkeypatch.setattr(blocks, "SCORES", (0, 2**17))

    def peak(length):
        count = length - int(prefix * length)
        plan = blocks.Blocks([(list(range(length)), count)], torch.device("cpu"))
        inputs = [torch.randn(1, 2, each, 8, requires_grad=True) for each in (count, length, length)]
        return memory.peak_of(lambda: plan.attend(Layer(0, 0.25, window, cap), *inputs).sum().backward())

    assert peak(4000) < 2 * peak(1000)


@needs_compiler
def test_keys_as_large_as_qwens_keep_their_differences():
    torch.manual_seed(0)
    tree, layer = merge([list(range(60))]), Layer(0, 0.25, None, None)
    query, key, value, above = torch.randn(4, 1, 2, 60, 16).bfloat16()
    query[..., 0], key[..., 0] = 20, 200  # every score is near 1,000
    assert_exact(Tiles(tree.runs, key.device), tree, layer, (query, key, value), above)


@pytest.mark.parametrize("level", ["cheap", "layers"])
def test_recomputing_gives_the_same_gradient(level):
    def gradient(level):
        policy = tiny.policy(dtype=torch.bfloat16, num_key_value_heads=1)
        with recomputing(policy.model, level):
            policy.states([list(range(40)), [0, 1, 2, 9, 9]])[0][:, 0].sum().backward()
        return [weight.grad for weight in policy.backbone.parameters()]

    assert all(map(torch.equal, gradient(level), gradient("none")))


def test_what_is_kept_for_the_backward_pass_grows_with_the_tokens_alone():
    policy = tiny.policy(dtype=torch.bfloat16)
    short, long = (memory.kept_by(lambda n=n: policy.states([[7] * n])) / n for n in (200, 2000))
    assert long < 1.1 * short


@pytest.mark.parametrize("recompute", ["none", "cheap", "layers"])
@pytest.mark.parametrize("name", ["qwen2", "sliding", "soft-capped"])
def test_a_model_trains_with_one_call_of_flash_attention_in_each_layer(name, recompute, with_flash, caplog):
    with with_flash() as calls:
        policy = tiny.policy(name)
        calls.clear()
        assert_trains_as_stock(policy, tiny.model(name), recompute=recompute)
    assert len(calls) == (0 if name == "soft-capped" else 4 if recompute == "layers" else 2)
    assert not caplog.text


def test_a_kernel_with_wrong_gradients_gives_way_to_blocks(with_flash, caplog):
    with with_flash(gradient_factor=2):
        assert_trains_as_stock(tiny.policy(), tiny.model())
    [message] = caplog.messages
    assert "a block at a time, which is slower: variable-length results differ from plain attention's by 1" in message


def test_a_missing_kernel_gives_way_to_blocks(with_flash, caplog):
    assert_trains_as_stock(tiny.policy(), tiny.model())
    [message] = caplog.messages
    assert "a block at a time" in message
    assert "\n" not in message


def test_a_long_prefix_is_not_copied_for_each_of_many_short_runs(with_flash):
    tree = merge([[0] * 100 + [last] for last in range(50)])
    with with_flash() as calls:
        TreePlan(tree, torch.device("cpu")).attend(Layer(0, 1.0, None, None), *torch.zeros(3, 1, 2, 150, 8))
    assert not calls


@pytest.mark.parametrize("way", [pytest.param("tiles", marks=needs_compiler), "varlen"])
@pytest.mark.parametrize(("prompt", "replies", "reply"), [(300, 8, 60), (1, 2, 500), (450, 30, 2)])
def test_no_tree_keeps_more_than_was_planned(way, prompt, replies, reply, with_flash, monkeypatch):
    monkeypatch.setattr(varlen, "has_kernel", lambda like: way == "varlen")
    monkeypatch.setattr(library, "is_available", lambda: way == "tiles")
    for module in (attention, blocks):  # as on a GPU
        monkeypatch.setattr(module, "working_dtype", lambda like: like.dtype)
    with with_flash():
        # Masks are made once for all layers, and count for nothing in a model of real depth.
        policy = tiny.policy(dtype=torch.bfloat16, num_key_value_heads=4, num_hidden_layers=12)
        fixed, each = Costs(policy).whole
        kept = memory.kept_by(lambda: policy.states([[7] * prompt + [8 + n] * reply for n in range(replies)]))
    assert kept <= fixed + each * (prompt + replies * reply)


@needs_gpu
@pytest.mark.parametrize("shape", [(12, 2, 128), (9, 3, 64)])
def test_a_gpus_flash_attention_passes_its_check(shape):
    assert varlen._is_right(torch.device("cuda"), torch.bfloat16, *shape)

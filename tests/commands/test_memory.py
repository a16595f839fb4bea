"""Planning memory, and going on when it runs out all the same."""

import math
import re
import tomllib
import tracemalloc
from contextlib import suppress
from functools import partial
from itertools import groupby

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM
from runs import REWARDS, SMALL, checkpoint, outcome, rows
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoConfig, AutoModelForCausalLM, MambaConfig, MambaForCausalLM, Qwen2Config

import ponder
from ponder.commands import planning
from ponder.commands.footprint import Footprint
from ponder.core import team
from ponder.core.records import Problem, Sampling
from ponder.core.settings import EvalSettings, GrpoSettings, SftSettings
from ponder.engine.pooled import PooledDecoder
from ponder.models import container, memory, quantized
from ponder.models.chat import ChatFormat
from ponder.models.compiled import library
from ponder.models.load import load_policy
from ponder.models.policy import Policy
from ponder.thinking.prompts import prompt_all
from ponder.train.batching import Batching
from ponder.train.costs import Costs
from ponder.train.passes import Passes

CPU, MB = torch.device("cpu"), 10**6


@pytest.fixture
def grpo(tiny_model, sums, tmp_path):
    def run(out="run", **changes):
        ponder.grpo(**({"model": tiny_model, "data": sums, "out": tmp_path / out, "no_eval": True} | SMALL | changes))
        return tomllib.loads((tmp_path / out / "config.toml").read_text())

    return run


@pytest.fixture
def free(monkeypatch):
    """Makes the machine one that is empty, with so many bytes free. A token costs the same on any such machine."""
    monkeypatch.setattr(library, "is_available", lambda: False)
    monkeypatch.setattr(memory, "used", lambda device: 0)
    return lambda size: monkeypatch.setattr(memory, "free", lambda device: size)


@pytest.mark.parametrize(
    ("text", "size"), [("5GB", 5e9), ("5 gb", 5e9), ("5G", 5e9), ("1.5GiB", 1.5 * 2**30), ("800MB", 8e8), (10**9, 1e9)]
)
def test_sizes_as_people_type_them(text, size):
    assert EvalSettings(model="m", data="d", out="o", memory=text).memory == size


@pytest.mark.parametrize("text", ["5", 5, "lots", "-5GB", "", "1,5GB"])
def test_a_size_without_a_unit_is_refused(text):
    with pytest.raises(ponder.PonderError, match=r"--memory cannot be .*as 5GB"):
        EvalSettings(model="m", data="d", out="o", memory=text)


def test_with_less_memory_batches_shrink_and_only_then_is_more_recomputed(grpo, free, tmp_path):
    deep, plans = tiny.save(tmp_path / "deep", num_hidden_layers=12), []
    for size in (1000, 30, 15, 9):
        free(size * MB)
        plans.append(grpo(f"run{size}", model=deep, steps=1))
    assert [plan["recompute"] for plan in plans] == ["none", "none", "cheap", "layers"]
    assert plans[0]["batch_tokens"] > plans[1]["batch_tokens"] >= 512
    assert plans[-1]["kv_gb"] < 0.009


def test_with_this_machines_kernels_too_each_level_is_reached_in_turn(tmp_path, monkeypatch):
    model = tiny.save(tmp_path / "deep", num_hidden_layers=12)
    policy, levels = load_policy(model, CPU), []
    monkeypatch.setattr(memory, "used", lambda device: 0)
    for size in range(40, 0, -1):
        settings = SftSettings(model=model, data="d", out="o", device="cpu").model_copy(update={"memory": size * MB})
        with suppress(ponder.PonderError):
            levels.append(planning.plan(settings, policy, 32, {})["recompute"])
    assert [level for level, _ in groupby(levels)] == ["none", "cheap", "layers"]


def test_a_model_is_sharded_only_if_it_does_not_fit_and_refused_only_if_its_shards_do_not(free, tmp_path):
    model = tiny.save(tmp_path / "wide", hidden_size=128, intermediate_size=512, num_hidden_layers=16)
    policy, settings = (
        load_policy(model, CPU),
        SftSettings(model=model, data="d", out="o", device="cpu"),
    )
    weights = 4 * policy.core.num_parameters()

    def way(size, ranks):
        free(int(size))
        with team.joined(team.Team(0, ranks, exchange=lambda value: [value] * ranks)):
            planning.admit(settings, {}, policy.core)
            return planning.plan(settings, policy, 32, {}).get("parallel")

    assert [way(5 * weights, 1), way(5 * weights, 8), way(3 * weights, 8)] == [None, "replicated", "sharded"]
    for size, ranks in [(3 * weights, 1), (2 * weights, 2), (weights, 64)]:
        with pytest.raises(ponder.PonderError, match="needs at least"):
            way(size, ranks)


def test_a_resumed_run_keeps_its_sizes_while_they_fit(grpo, free):
    free(8 * MB)
    first = grpo(steps=1)
    for steps, size in enumerate([7.5 * MB, 100 * MB], 2):
        free(size)
        assert grpo(steps=steps) | {"steps": 1} == first
    free(3 * MB)
    assert grpo(steps=4)["batch_tokens"] < first["batch_tokens"]


def test_a_run_resumed_with_more_memory_ends_with_the_same_weights(grpo, free, tmp_path):
    deep = tiny.save(tmp_path / "deep", num_hidden_layers=12)
    free(15 * MB)
    grpo("alone", model=deep, steps=2)
    first = grpo(model=deep, steps=1)
    free(22 * MB)
    assert grpo("fresh", model=deep, steps=1)["recompute"] != first["recompute"]
    assert grpo(model=deep, steps=2) | {"steps": 1} == first
    assert outcome(tmp_path / "run") == outcome(tmp_path / "alone")


def test_a_run_resumed_under_a_higher_cap_uses_it(grpo, free):
    free(100 * MB)
    first, second = grpo(steps=1, memory="4MB"), grpo(steps=2, memory="50MB")
    assert second["kv_gb"] > first["kv_gb"]
    assert second["batch_tokens"] > first["batch_tokens"]


def test_a_job_that_was_refused_for_its_keys_and_values_runs_once_there_is_room(tiny_model, sums, free, tmp_path):
    settings = {"model": tiny_model, "data": sums, "out": tmp_path / "run", "max_tokens": 1000, "limit": 1}
    free(0.4 * MB)
    with pytest.raises(ponder.PonderError, match="keys and values"):
        ponder.eval(**settings, device="cpu", dtype="float32")
    free(100 * MB)
    assert ponder.eval(**settings, device="cpu", dtype="float32")["results"]


def test_sft_is_told_of_its_own_flag_for_lengths(tiny_model, free, tmp_path):
    (data := tmp_path / "long.jsonl").write_text(f'{{"question": "1+3?", "response": "{"4" * 1000}"}}')
    free(4 * MB)
    with pytest.raises(ponder.PonderError, match=r"lower --max-length\."):
        ponder.sft(model=tiny_model, data=data, out=tmp_path / "run", device="cpu", dtype="float32")


def test_sizes_given_by_hand_win_with_a_warning(grpo, free, caplog):
    free(10 * MB)
    config = grpo(steps=1, kv_gb=50, batch_tokens=100_000)
    assert (config["kv_gb"], config["batch_tokens"]) == (50, 100_000)
    assert caplog.text.count("may take more memory than there is") == 2
    with pytest.raises(ponder.PonderError, match="--recompute layers would need less"):
        grpo("long", max_tokens=1000, recompute="none")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_adapter_on_experts_trains_in_little_memory_and_merges(grpo, free, dtype, tmp_path):
    # peft changes the product of the router's adapter in place, which rules `cheap` out.
    base = tiny.save(tmp_path / "base", "experts", num_experts=64)
    free(20 * MB)
    config = grpo("first", model=base, lora=4, steps=1, dtype=dtype, recompute="cheap")
    assert (config["recompute"], config["batch_tokens"]) == ("layers", 1024)
    free(100 * MB)
    grpo(model=tmp_path / "first", steps=1, dtype=dtype)
    assert (tmp_path / "run/model/model.safetensors").exists()


def test_a_model_too_large_is_refused_from_its_config_with_what_would_fit(grpo, free, tmp_path):
    free(100_000 * MB)
    shape = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12}
    Qwen2Config(**shape, num_key_value_heads=2, tie_word_embeddings=True).save_pretrained(tmp_path / "no-weights")
    with pytest.raises(ponder.PonderError, match=r"--memory allows 5\.0 GB") as refusal:
        grpo(model=tmp_path / "no-weights", memory="5GB", dtype="bfloat16")
    # 1.544B weights: 18 bytes each to train, 2 to hold, 0.52 for the 1.31B in linear layers; 18.5M in the adapter.
    # One gradient is on its way to being added: 4 bytes for each of the embeddings' 233M.
    assert re.findall(r"(job|With [-\w ]+ it) needs at least ([\d.]+) GB", str(refusal.value)) == [
        ("job", "28.8"),
        ("With --lora it", "3.5"),
        ("With --lora --quantize it", "1.5"),
    ]


def test_a_cap_that_loading_uses_up_is_refused(tiny_model, sums, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "used", lambda device: 0)
    monkeypatch.setattr(Policy, "speed_up", lambda *_, **__: monkeypatch.setattr(memory, "used", lambda _: 1021 * MB))
    with pytest.raises(ponder.PonderError, match=r"needs at least 1\.1 GB of memory, and --memory allows 1\.0 GB"):
        ponder.eval(model=tiny_model, data=sums, out=tmp_path / "run", memory="1.02GB")


def test_a_refusal_quotes_the_cap_and_offers_no_flag_that_it_would_reject(free):
    with torch.device("meta"):
        skeleton = tiny.model(hidden_size=4096, intermediate_size=16384, num_hidden_layers=8)
    settings = SftSettings(model="m", data="d", out="o", device="cpu", memory="4.1GB", parallel="sharded")
    with pytest.raises(ponder.PonderError, match=r"--memory allows 4\.1 GB.\n.*--lora") as refusal:
        planning.admit(settings, {}, skeleton)
    assert "--quantize" not in str(refusal.value)


@pytest.mark.parametrize(
    ("tightest", "named"),
    [
        (None, "cpu has 0.9 GB free"),
        ("memory_limit", "its container or Slurm job allows 0.5 GB"),
        ("addresses_left", "ulimit -v leaves it 0.5 GB"),
    ],
)
def test_a_refusal_names_the_limit_that_binds(tightest, named, free, monkeypatch):
    with torch.device("meta"):
        skeleton = tiny.model(hidden_size=4096, intermediate_size=16384)
    free(800 * MB)
    monkeypatch.setattr(memory, "used", lambda device: 100 * MB)
    for name, size in {"memory_limit": 500 * MB, "addresses_left": 400 * MB}.items():
        monkeypatch.setattr(container, name, partial(int, size if name == tightest else 2000 * MB))
    with pytest.raises(ponder.PonderError, match=f"and {named}"):
        planning.admit(SftSettings(model="m", data="d", out="o", device="cpu"), {}, skeleton)


def test_a_large_rank_is_told_of_a_smaller_one(grpo, free):
    free(8 * MB)
    with pytest.raises(ponder.PonderError, match="With --lora 16 it needs"):
        grpo(lora=1024)
    assert grpo(lora=16, steps=1)["lora"] == 16


def test_an_adapter_that_continues_is_sized_at_its_own_rank(grpo, free, tmp_path, monkeypatch):
    free(1000 * MB)
    grpo("small", lora=2, steps=1)
    grpo("large", lora=1024, steps=1)
    free(8 * MB)
    grpo("on", model=tmp_path / "small", lora=1024, steps=1)
    # 1,024 by the 2 layers' 464 inputs and outputs each, at 16 bytes a weight, are 15 MB.
    monkeypatch.setattr(quantized, "read", lambda *_: pytest.fail("the weights were read"))
    with pytest.raises(ponder.PonderError, match="This job needs") as refusal:
        grpo(model=tmp_path / "large", lora=32)
    assert "--lora" not in str(refusal.value)


def test_a_run_that_has_begun_is_told_that_other_flags_need_another_folder(grpo, free):
    free(1000 * MB)
    grpo(lora=1024, steps=1)
    free(8 * MB)
    with pytest.raises(ponder.PonderError, match=r"With --lora 16 .*\n(.*\n)*.*this run resumes.*another --out"):
        grpo(lora=1024, steps=2)


def test_a_model_stored_in_4_bits_is_not_told_to_quantise(grpo, free, tmp_path):
    pytest.importorskip("bitsandbytes")
    whole = tiny.save_in_4_bits(tmp_path / "small")
    free(4 * MB)
    for model in (whole, tmp_path / "small"):
        with pytest.raises(ponder.PonderError, match="lower --max-tokens") as refusal:
            grpo(model=model, lora=4, max_tokens=1000)
        assert ("--quantize" in str(refusal.value)) == (model is whole)


def test_sequences_too_long_are_refused_with_a_length_that_fits(grpo, free):
    free(4 * MB)
    with pytest.raises(ponder.PonderError, match="lower --max-tokens") as refusal:
        grpo(max_tokens=1000)
    fits = int(re.search(r"up to (\d+) tokens would fit", str(refusal.value))[1])
    assert grpo(max_tokens=fits - 10, steps=1)["recompute"] == "layers"
    with pytest.raises(ponder.PonderError, match="lower --budgets, --max-tokens"):
        grpo("thinking", budgets=[700])


@pytest.mark.parametrize("level", ["none", "cheap", "layers"])
@pytest.mark.parametrize("length", [500, 2000])
@pytest.mark.parametrize("name", ["sinks", "latent", "own-attention"])
def test_what_a_models_own_attention_takes_for_pairs_of_tokens_is_planned_for(name, length, level):
    policy = tiny.policy(name, max_position_embeddings=4096)
    passes, cost = Passes(policy, Sampling(1), Batching(length, level)), Costs(policy, length).at(level)
    assert cost.of(length) / 2 < memory.peak_of(lambda: passes.rehearse(length - 1)) < cost.of(length)
    assert cost.longest_in(cost.of(700) + 1) == cost.tokens_in(cost.of(700) + 1, 700) == 700


def test_masks_are_planned_for_once_a_sequence_passes_the_window(free, tmp_path):
    model = tiny.save(tmp_path, "uneven-layers", num_hidden_layers=6, sliding_window=600, max_position_embeddings=4096)
    policy, settings = load_policy(model, CPU), SftSettings(model="m", data="d", out="o", device="cpu")
    assert Costs(policy, 600).at("none").pair == 0
    free(memory.peak_of(lambda: Passes(policy, Sampling(1), Batching(4000)).rehearse(3999)))
    assert planning.plan(settings, policy, 4000, {})["recompute"] == "cheap"
    free(60 * MB)
    with pytest.raises(ponder.PonderError, match="lower --max-length"):
        planning.plan(settings, policy, 4000, {})


def test_attention_within_chunks_is_not_taken_for_quadratic():
    config = AutoConfig.for_model("minimax", **tiny.SHAPE, num_local_experts=4)
    policy = Policy(AutoModelForCausalLM.from_config(config), ChatFormat(tiny.tokenizer()))
    assert policy.fallback
    assert Costs(policy, 1000).at("none").pair == 0


@pytest.mark.parametrize(
    ("recompute", "ranks", "reply", "batch"),
    [("none", 1, 10, 2512), ("none", 2, 10, 2080), ("cheap", 1, 10, 2080), ("layers", 1, 1000, 8000)],
)
def test_a_batch_has_room_for_replies_beside_a_long_prompt(recompute, ranks, reply, batch):
    settings = GrpoSettings(model="m", data="d", out="o", device="cpu", recompute=recompute, parallel="sharded")
    with team.joined(team.Team(0, ranks, exchange=lambda value: [value] * ranks)):
        assert planning.plan(settings, tiny.policy(), 2000 + reply, {}, [9, 9, 2000])["batch_tokens"] == batch


def test_layers_are_recomputed_to_share_long_prompts_only_if_most_are_long(free):
    policy, settings = tiny.policy(num_hidden_layers=12), GrpoSettings(model="m", data="d", out="o", device="cpu")
    free(26 * MB)
    plans = [planning.plan(settings, policy, 1000, {}, [9, usual, 700]) for usual in (9, 700)]
    assert [plan["recompute"] for plan in plans] == ["cheap", "layers"]


@pytest.mark.parametrize("name", ["llama", "sinks"])
def test_one_long_sequence_does_not_make_the_short_ones_recompute(name, free):
    policy = tiny.policy(name, num_hidden_layers=12, max_position_embeddings=4096)
    settings = SftSettings(model="m", data="d", out="o", device="cpu")
    free(size := int(Costs(policy, 2000).at("none").of(1500)))
    plan = planning.plan(settings, policy, 2000, {})
    assert plan["recompute"] != "none"
    assert 1024 < plan["recompute_above"] < 1500
    passes = Passes(policy, Sampling(1), Batching.of(settings.model_copy(update=plan)))
    assert size / 3 < memory.peak_of(lambda: passes.rehearse(1999)) < size
    asked = settings.model_copy(update={"recompute": "layers"})
    assert "recompute_above" not in planning.plan(asked, policy, 2000, {})
    with team.joined(team.Team(0, 2, exchange=lambda value: [value] * 2)):
        assert "recompute_above" not in planning.plan(
            settings.model_copy(update={"parallel": "sharded"}), policy, 2000, {}
        )


def test_a_length_to_recompute_above_is_honoured_even_with_room_to_spare(grpo):
    config = grpo(steps=1, recompute_above=9)
    assert (config["recompute"], config["recompute_above"]) == ("cheap", 9)


def test_a_resumed_run_recomputes_the_same_sequences_while_they_fit(free):
    policy, settings = tiny.policy(num_hidden_layers=12), SftSettings(model="m", data="d", out="o", device="cpu")

    def plan(size, earlier):
        free(size * MB)
        return planning.plan(settings, policy, 2000, earlier | {"device": "cpu"})

    first = plan(40, {})
    assert plan(38, first) == plan(500, first) == first
    assert plan(25, first)["recompute_above"] < first.pop("recompute_above")
    assert plan(40, first) == first


def test_prompts_are_held_in_a_few_bytes_a_token():
    chat = tiny.policy().chat
    problems = [Problem(str(n), [{"role": "user", "content": "x" * 1000}]) for n in range(100)]
    prompt_all(chat, None, problems[:1], 2000, 1)
    tracemalloc.start()
    prompted = prompt_all(chat, None, problems, 2000, 1)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 5 * sum(len(each.prompt) for each in prompted)


@pytest.mark.parametrize(
    ("longest", "padded", "lengths"),
    [
        (39, False, [[40, 40, 20]]),
        (39, True, [[40, 40], [33] * 3]),
        *((49, padded, [[50, 50]]) for padded in (False, True)),
        (32, False, [[33] * 3]),
        (150, False, [[151]]),
    ],
)
def test_the_batch_that_is_tried_first_is_full(longest, padded, lengths, monkeypatch):
    policy, batches = tiny.policy(), []
    if padded:
        policy.fall_back("a test")
    monkeypatch.setattr(Passes, "_batch", lambda self, one, *_: batches.append([len(e.tokens) for e in one.examples]))
    Passes(policy, Sampling(1), Batching(100)).rehearse(longest)
    assert batches == lengths


def test_on_a_cpu_a_sequence_larger_than_a_batch_is_tried_once_in_a_run(grpo, monkeypatch):
    tried = []
    monkeypatch.setattr(Passes, "rehearse", lambda self, length: tried.append(length))
    grpo("roomy", steps=1)
    assert not tried
    for steps in (1, 2):
        grpo(steps=steps, batch_tokens=4)
    assert len(tried) == 1


def test_batches_that_recompute_and_those_that_do_not_are_both_tried(monkeypatch):
    batches = []
    monkeypatch.setattr(Passes, "_batch", lambda self, batch, *_: batches.append(batch))
    Passes(tiny.policy(), Sampling(1), Batching(100, "layers", 30)).rehearse(39)
    tried = [([len(each.tokens) for each in batch.examples], batch.batching.recompute) for batch in batches]
    assert tried == [([40, 40], "layers"), ([33] * 3, "layers"), ([30], "none")]


def test_after_running_out_only_the_kind_of_batch_that_failed_changes():
    both = Batching(200, "cheap", 50)
    assert both.smaller(both.for_length(50), 100) == Batching(200, "cheap")
    steps = [both]
    while smaller := steps[-1].smaller(steps[-1], 100):
        steps.append(smaller)
    assert steps[1:] == [Batching(100, "cheap", 50), Batching(100, "layers", 50), Batching(50, "layers", 50)]


@pytest.mark.parametrize("name", ["llama", "dynamic-rope"])
def test_planning_and_trying_need_no_large_vocabulary(name):
    policy = tiny.policy(name, vocab_size=12)
    assert Costs(policy).at("none")[1] > 0
    Passes(policy, Sampling(1), Batching(400), discard=lambda: None).rehearse(3)
    assert policy.core.get_input_embeddings().weight.grad[6:].any(1).all()


def test_only_what_stays_alive_is_counted():
    weight = torch.ones(100, 100, requires_grad=True)
    assert memory.kept_by(lambda: ((weight.T + 1) + 1).exp().sum()) == 4 * 100 * 100 + 4


def test_a_peak_counts_what_is_alive_at_one_time():
    given = torch.ones(1000)
    assert memory.peak_of(lambda: [float((given + 1).exp().sum()) for _ in range(5)]) == 2 * given.nbytes


def test_measuring_takes_no_room_for_what_it_counts():
    def work():
        x, made = torch.ones(100, requires_grad=True), []
        for _ in range(20):
            made.append(StorageWeakRef((x := x.tanh()).untyped_storage()))
            assert sum(not each.expired() for each in made) == 1
        return x

    assert memory.kept_by(work) == 21 * 400


@pytest.mark.parametrize("name", ["llama", "learned-positions", "experts", "sliding-experts", "sinks"])
def test_an_adapter_is_foreseen_from_the_shapes(name, tmp_path):
    settings = SftSettings(model="m", data="d", out="o", lora=4, dtype="float32")
    loaded = load_policy(tiny.save(tmp_path, name), CPU, lora=4).model
    with torch.device("meta"):
        skeleton = tiny.model(name)
    foreseen, found = Footprint.expected(settings, skeleton), Footprint.loaded(settings, loaded)
    assert (foreseen.weights, foreseen.trained) == (found.weights, found.trained)


def test_a_model_that_peft_cannot_adapt_is_refused_for_its_size_and_not_sent_to_lora(free):
    with torch.device("meta"):
        skeleton = MambaForCausalLM(MambaConfig())
    free(1000 * MB)
    with pytest.raises(ponder.PonderError, match="needs at least") as refusal:
        planning.admit(SftSettings(model="m", data="d", out="o", device="cpu"), {}, skeleton)
    assert "--lora" not in str(refusal.value)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_running_out_halfway_through_a_backward_pass_gives_the_same_gradient(
    grpo, dtype, monkeypatch, tmp_path, caplog
):
    grpo("calm", steps=1, dtype=dtype, prompts_per_step=6)
    states = Policy.states

    def run_out(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def scarce(self, *arguments):
        result = states(self, *arguments)
        if result[0].requires_grad and len(result[0]) > 30:
            result[0].register_hook(run_out)  # by then the head has added its gradient
        return result

    monkeypatch.setattr(Policy, "states", scarce)
    grpo(steps=1, dtype=dtype, prompts_per_step=6)
    assert "the pass starts again with --batch-tokens 32" in caplog.text
    calm, tight = (checkpoint(tmp_path / out) for out in ("calm", "run"))
    for name in (name for name in calm if name.startswith("exp_avg/")):
        assert (calm[name] - tight[name]).norm() <= (1e-4 if dtype == "float32" else 0.05) * calm[name].norm()


@pytest.mark.parametrize("text", ["DefaultCPUAllocator: can't allocate memory", "could not create a primitive"])
def test_running_out_while_sampling_gives_the_same_samples(text, grpo, monkeypatch, tmp_path, caplog):
    grpo("calm", steps=2)
    advance = PooledDecoder.advance

    def scarce(self, parents, *arguments):
        if len(parents) > 4:
            raise RuntimeError(text)
        return advance(self, parents, *arguments)

    monkeypatch.setattr(PooledDecoder, "advance", scarce)
    grpo(steps=2)
    assert re.findall(r"goes on with (\d+) traces", caplog.text) == ["6", "3"]
    assert rows(tmp_path / "run", "samples") == rows(tmp_path / "calm", "samples")


def test_with_no_smaller_batch_left_the_message_says_what_to_change(grpo, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("ponder.train.passes.Passes._batch", run_out)
    with pytest.raises(ponder.PonderError, match=r"even for one sequence.*--lora"):
        grpo()


def test_a_checkpoint_is_written_in_files_that_fit_where_the_gradients_were(grpo, tmp_path):
    grpo(model=tiny.save(tmp_path / "wide", hidden_size=256, num_hidden_layers=16), lora=256, steps=1)
    sizes = [file.stat().st_size for file in (tmp_path / "run").glob("checkpoints/*/*.safetensors")]
    assert 2 * max(sizes) < sum(sizes) / 3  # a weight has a master and two moments, each the size of its gradient


def test_quantize_needs_an_adapter(grpo):
    with pytest.raises(ponder.PonderError, match="Add --lora"):
        grpo(quantize=True)


def test_an_adapter_learns_on_a_4_bit_base_and_loads_on_either(grpo, tmp_path, caplog):
    pytest.importorskip("bitsandbytes")
    base = tiny.save(tmp_path / "base", hidden_size=64, intermediate_size=64, head_dim=16, initializer_range=0.1)
    grpo(model=base, quantize=True, lora=8, reward=f"{REWARDS}:low_tokens", steps=25, group_size=16, lr=2e-2)
    metrics = rows(tmp_path / "run", "metrics")
    assert metrics[0]["reward"] < 0.6 < 0.75 < math.fsum(row["reward"] for row in metrics[-3:]) / 3
    assert max(row["sampler_gap"] or 0 for row in metrics) < 1e-3
    assert "slower" not in caplog.text

    small, whole = (load_policy(str(tmp_path / "run"), CPU, quantize=each) for each in (True, False))
    assert small.core.model.layers[0].mlp.up_proj.weight.nbytes == 64 * 64 // 2
    ids = torch.tensor([whole.sample.sequences[0]])
    expected = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/model")(ids).logits[0]
    torch.testing.assert_close(whole.sample.logits[0], expected, atol=1e-4, rtol=0)
    assert 0 < (small.sample.logits[0] - expected).norm() < 0.3 * expected.norm()

import math
import random

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from ponder.core.records import Group, Problem, Sampling, Score, Trace
from ponder.engine import Engine, Request
from ponder.train.losses import advantages, clipped_surrogate, kl_estimate
from ponder.train.objective import GrpoObjective
from ponder.train.optimiser import Optimiser
from ponder.train.passes import Passes
from ponder.train.reference import Reference

REWARDS = [[1, 0, 0, 0.1], [1, 1, 1, 1], [0, 1.1, 0.3, 1]]


def make_groups(rewards=REWARDS):
    """Replies of unequal lengths over few tokens, so that some begin alike and some are the same."""
    rng, groups = random.Random(0), []
    for values in rewards:
        prompt = [rng.randrange(6, 260) for _ in range(rng.randint(3, 9))]
        replies = [[rng.choice([7, 8]) for _ in range(rng.choice([1, 1, 4, 13]))] for _ in values]
        traces = [Trace(prompt, reply, [0.0] * len(reply), [False] * len(reply), "eos") for reply in replies]
        groups.append(Group(Problem("", []), traces, [], [Score(value, None) for value in values]))
    return groups


def gradient(model):
    return torch.cat([weight.grad.flatten().double() for weight in model.parameters()])


def become(model, other):
    with torch.no_grad():
        for weight, new in zip(model.parameters(), other.parameters(), strict=True):
            weight.copy_(new)


def nudged(seed, dtype):
    model, noise = tiny.model(dtype=dtype), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.02 * torch.randn(weight.shape, generator=noise)
    return model


def ours(groups, now, old, reference, kl, temperature=1.0, batch_tokens=1000, **options):
    policy = tiny.policy(dtype=now.dtype)
    passes = Passes(policy, Sampling(1, temperature), batch_tokens)
    objective = GrpoObjective(groups, passes, clip=0.2, kl=kl, **options)
    become(policy.model, reference)
    start = Reference(policy)
    become(policy.model, old)
    if kl:
        objective.compare_with(start, lambda: None)
    metrics = objective.backward()
    if now is not old:
        policy.model.zero_grad()
        become(policy.model, now)
        metrics = objective.backward()
    return metrics, gradient(policy.model)


def paper(groups, now, old, reference, kl, temperature=1.0):
    """DeepSeekMath's equations 3 and 4, token by token."""
    terms = []
    for group in groups:
        rewards = torch.tensor([score.reward for score in group.scores], dtype=torch.float64)
        for trace, a in zip(group.traces, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            p, p_old, p_ref = (
                tiny.stock_log_probs(model, trace.prompt, trace.tokens, temperature).exp()
                for model in (now, old, reference)
            )
            tokens = []
            for t in (t for t, forced in enumerate(trace.forced) if not forced):
                ratio, back = p[t] / p_old[t].detach(), p_ref[t].detach() / p[t]
                tokens.append(min(ratio * a, ratio.clamp(0.8, 1.2) * a) - kl * (back - back.log() - 1))
            terms.append(sum(tokens) / len(tokens))
    loss = -sum(terms) / len(terms)
    loss.backward()
    return float(loss.detach()), gradient(now)


def three_policies(off_policy, dtype=torch.float64):
    old = nudged(1, dtype)
    return nudged(2, dtype) if off_policy else old, old, nudged(3, dtype)


@pytest.mark.parametrize("off_policy", [False, True])
@pytest.mark.parametrize("kl", [0, 0.04])
@pytest.mark.parametrize("batch_tokens", [1, 25, 1000])
def test_loss_and_gradient_are_the_papers_however_the_step_is_split(off_policy, kl, batch_tokens):
    groups, models = make_groups(), three_policies(off_policy)
    longest = max(groups[0].traces, key=lambda trace: len(trace.tokens))
    longest.forced[1:3] = [True, True]
    metrics, got = ours(groups, *models, kl, 0.6, batch_tokens)
    loss, expected = paper(groups, *models, kl, 0.6)
    # Stock attention and norms round to float32 inside, whatever the weights' precision.
    assert metrics["loss"] == pytest.approx(loss, abs=1e-6)
    assert (got - expected).norm() < 1e-5 * expected.norm()
    assert (0.05 < metrics["clipped"] < 0.95) == off_policy


@pytest.mark.parametrize("updates", [1, 2])
@pytest.mark.parametrize("kl", [0, 0.04])
def test_loss_and_gradient_are_trls(updates, kl, tiny_model, tmp_path):
    """TRL samples, scores and normalises for itself. Its samples and their rewards are then given to ponder."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    seen = []

    def reward(prompts, completion_ids, **_):
        seen.extend((prompt, ids, sum(ids) % 3 / 2) for prompt, ids in zip(prompts, completion_ids, strict=True))
        return [value for *_, value in seen]

    rows = [{"prompt": [{"role": "user", "content": question}]} for question in ("one", "a longer one")]
    config = GRPOConfig(
        str(tmp_path),
        loss_type="grpo",
        beta=kl,
        use_bias_correction_kl=False,
        num_iterations=updates,
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=12,
        temperature=0.6,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
    )
    trainer = GRPOTrainer(tiny_model, reward, config, Dataset.from_list(rows))
    now, old, _ = three_policies(updates > 1, torch.float32)
    become(trainer.model, old)
    trainer.model.train()
    inputs = trainer._generate_and_score_completions([row for row in rows for _ in range(4)])
    become(trainer.model, now)
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer._compute_loss(trainer.model, inputs)
    loss.backward()

    chat, groups = tiny.policy().chat, []
    for part in (seen[:4], seen[4:]):
        traces = [Trace(chat.prompt(prompt), ids, [0.0] * len(ids), [False] * len(ids)) for prompt, ids, _ in part]
        groups.append(Group(Problem("", []), traces, [], [Score(value, None) for *_, value in part]))
    metrics, got = ours(groups, now, old, tiny.model(), kl, 0.6)
    assert metrics["loss"] == pytest.approx(float(loss.detach()), abs=1e-5)
    assert (got - gradient(trainer.model)).norm() < 1e-4 * got.norm()


def test_advantages_of_the_worked_example():
    assert advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-3)


@given(st.floats(-1e6, 1e6), st.integers(1, 9))
def test_equal_rewards_give_exactly_zero(reward, count):
    assert advantages([reward] * count + [None]) == [0.0] * (count + 1)


def test_unscorable_replies_leave_the_statistics_and_the_denominator():
    models, groups = three_policies(False), make_groups([[1, 0, 0.5, None], [0, 1, 1, None]])
    _, got = ours(groups, *models, 0.04)
    _, expected = paper([Group(g.problem, g.traces[:3], [], g.scores[:3]) for g in groups], *models, 0.04)
    assert (got - expected).norm() < 1e-5 * expected.norm()


def test_masked_replies_leave_the_denominator():
    models, groups = three_policies(False), make_groups()
    for trace in groups[2].traces:
        trace.stop = "length"
    _, got = ours(groups, *models, 0, mask_truncated=True)
    _, expected = paper(groups[:2], *models, 0)
    assert (got - expected).norm() < 1e-5 * expected.norm()


def test_one_pass_runs_over_each_teaching_prompt_once_and_logits_come_in_chunks(monkeypatch):
    monkeypatch.setattr("ponder.train.passes.MOST_ROWS", 4)
    policy, groups = tiny.policy(), make_groups()
    passes, inputs, heads = Passes(policy, Sampling(1), 1000), [], []
    policy.core.model.embed_tokens.register_forward_pre_hook(lambda _, args: inputs.append(args[0].numel()))
    policy.core.lm_head.register_forward_pre_hook(lambda _, args: heads.append(len(args[0])))
    GrpoObjective(groups, passes, clip=0.2, kl=0).backward()
    sequences = [trace.prompt + trace.tokens for group in (groups[0], groups[2]) for trace in group.traces]
    assert inputs == [len({tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence))})]
    assert max(heads) == 4


def test_extreme_ratios_stay_finite():
    log_probs = torch.tensor([-1e4, 0.0, -1e4, 0.0], requires_grad=True)
    other, advantage = torch.tensor([0.0, -1e4, 0.0, -1e4]), torch.tensor([1.0, 1.0, -1.0, -1.0])
    loss = (clipped_surrogate(log_probs, other, advantage, 0.2) + kl_estimate(log_probs, other)).sum()
    loss.backward()
    assert math.isfinite(loss.item())
    assert log_probs.grad.isfinite().all()


@pytest.mark.parametrize("filters", [{}, {"top_p": 0.8}, {"top_k": 5}, {"top_p": 0.9, "top_k": 20}])
def test_sampler_and_trainer_agree_before_and_after_a_large_update(filters):
    policy = tiny.policy()
    policy.core.generation_config.update(do_sample=True, top_k=1, temperature=0.01)  # never consulted
    sampling = Sampling(12, 0.6, **filters)
    engine, optimiser, replies = Engine(policy), Optimiser(policy.trainable(), 1.0), []
    for _ in range(2):
        [traces] = engine.generate([Request([40, 41, 42], range(4))], sampling)
        group = Group(Problem("", []), traces, [], [Score(reward, None) for reward in range(4)])
        metrics = GrpoObjective([group], Passes(policy, sampling, 100), clip=0.2, kl=0).backward()
        assert metrics["sampler_gap"] < 1e-5
        optimiser.update(0.05)
        replies += [tuple(trace.tokens) for trace in traces]
    assert len(set(replies)) == 8


def test_training_uses_the_sampled_ids_even_where_the_tokenizer_would_split_them_otherwise():
    policy = tiny.policy()
    apart = policy.chat.tokenizer.convert_tokens_to_ids(["a", "b"])
    assert policy.chat.tokenizer(policy.chat.decode(apart)).input_ids != apart
    traces = [Trace([40], ids, [0.0] * len(ids), [False] * len(ids)) for ids in (apart, [9])]
    group = Group(Problem("", []), traces, [], [Score(1, True), Score(0, False)])
    objective = GrpoObjective([group], Passes(policy, Sampling(1), 100), clip=0.2, kl=0)
    objective.backward()
    torch.testing.assert_close(objective.old[:2], tiny.stock_log_probs(tiny.model(), [40], apart).detach())

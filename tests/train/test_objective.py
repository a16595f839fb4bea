import copy
import math
import random

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from ponder.core.algorithms import Algorithm
from ponder.core.records import Group, Problem, Sampling, Score, Trace
from ponder.engine import Engine, Request
from ponder.train.batching import Batching
from ponder.train.critic import Critic
from ponder.train.losses import advantages, clipped_surrogate, kl_estimate, length_penalty
from ponder.train.objective import Objective
from ponder.train.optimiser import Optimiser
from ponder.train.passes import Passes
from ponder.train.reference import Reference

CAP = 12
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


def prepared(groups, passes):
    objective = Objective(groups, passes, Algorithm(), CAP)
    objective.prepare()
    return objective


def ours(groups, now, old, reference, kl, temperature=1.0, batch_tokens=1000, **options):
    policy = tiny.policy(dtype=now.dtype)
    passes = Passes(policy, Sampling(1, temperature), Batching(batch_tokens))
    objective = Objective(groups, passes, Algorithm(kl=kl, **options), CAP)
    become(policy.model, reference)
    start = Reference(policy)
    become(policy.model, old)
    objective.prepare(start if kl else None)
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


def formula(name, groups, now, old, reference, kl, low, high):
    """Each method's objective as its paper writes it, a reply at a time."""
    terms, tokens = [], 0
    for group in groups:
        p, p_old, p_ref = (
            [tiny.stock_log_probs(model, t.prompt, t.tokens) for t in group.traces] for model in (now, old, reference)
        )
        r = torch.tensor([score.reward for score in group.scores], dtype=torch.float64)
        if name == "rloo":
            r = r - kl * torch.stack([(a - b).sum().detach() for a, b in zip(p_old, p_ref, strict=True)])
        others = (r.sum() - r) / (len(r) - 1)
        for i, a in enumerate(
            {"dr-grpo": r - r.mean(), "rloo": r - others}.get(name, (r - r.mean()) / (r.std() + 1e-4))
        ):
            log_ratio, d = p[i] - p_old[i].detach(), p_ref[i].detach() - p[i]
            ratio = {"gspo": log_ratio.mean(), "rloo": log_ratio.sum()}.get(name, log_ratio).exp()
            gain = torch.minimum(ratio * a, ratio.clamp(1 - low, 1 + high) * a)
            if name == "cispo":
                gain = ratio.detach().clamp(max=1 + high) * a * p[i]
            gain = gain if name == "rloo" else gain - kl * (d.exp() - d - 1)
            terms.append(gain.mean() if name == "gspo" else gain.sum())
            tokens += len(log_ratio)
    (-sum(terms) / {"dr-grpo": len(terms) * CAP, "dapo": tokens, "cispo": tokens}.get(name, len(terms))).backward()
    return gradient(now)


# With GSPO's and CISPO's own ranges, all or none of these replies would be clipped.
@pytest.mark.parametrize("off_policy", [False, True])
@pytest.mark.parametrize("kl", [0, 0.04])
@pytest.mark.parametrize(
    ("name", "low", "high", "changes"),
    [
        ("dr-grpo", 0.2, 0.2, {}),
        ("dapo", 0.2, 0.28, {}),
        ("gspo", 3e-4, 4e-4, {}),
        ("gspo", 0.1, 0.15, {"clip": 0.1, "clip_high": 0.15}),
        ("cispo", 1, 4, {}),
        ("cispo", 1, 0.1, {"clip_high": 0.1}),
        ("rloo", 0.2, 0.2, {}),
    ],
)
def test_each_presets_gradient_is_its_formulas(name, low, high, changes, kl, off_policy):
    groups, models = make_groups(), three_policies(off_policy)
    metrics, got = ours(groups, *models, kl, batch_tokens=25, algorithm=name, **changes)
    expected = formula(name, groups, *models, kl, low, high)
    assert (got - expected).norm() < 1e-5 * expected.norm()
    assert not changes or (0 < metrics["clipped"] < 1) == off_policy


@pytest.mark.parametrize("off_policy", [False, True])
def test_ppos_two_gradients_are_the_formulas(off_policy):
    groups, (now, old, reference) = make_groups(), three_policies(off_policy)
    policy, critic = tiny.policy(dtype=torch.float64), Critic(tiny.policy(dtype=torch.float64), Batching(25), 1e9)
    torch.nn.init.normal_(critic.head.weight, std=0.1)
    objective = Objective(
        groups,
        Passes(policy, Sampling(1), Batching(25)),
        Algorithm(algorithm="ppo", kl=0.04, gamma=0.9, gae_lambda=0.8),
        CAP,
    )
    become(policy.model, reference)
    start = Reference(policy)
    become(policy.model, old)
    objective.prepare(start, critic, first=not off_policy)
    become(policy.model, now)
    objective.backward()

    body, head = tiny.model(dtype=torch.float64).model, copy.deepcopy(critic.head)
    ratios, estimates, values = [], [], []
    for trace, score in (pair for group in groups for pair in zip(group.traces, group.scores, strict=True)):
        p, p_old, p_ref = (tiny.stock_log_probs(model, trace.prompt, trace.tokens) for model in (now, old, reference))
        v = head(body(torch.tensor([trace.prompt + trace.tokens[:-1]]))[0][0, len(trace.prompt) - 1 :])[:, 0]
        r = -0.04 * (p_old - p_ref)
        r[-1] += score.reward
        delta = (r + 0.9 * torch.cat([v[1:], v.new_zeros(1)]) - v).detach()
        estimates += [sum(0.72**k * each for k, each in enumerate(delta[t:])) for t in range(len(delta))]
        ratios.append((p - p_old.detach()).exp())
        values.append(v)
    ratio, raw, value = torch.cat(ratios), torch.stack(estimates), torch.cat(values)
    a = (raw - raw.mean()) / (raw.std(correction=0) + 1e-4)
    (-torch.minimum(ratio * a, ratio.clamp(0.8, 1.2) * a).mean()).backward()
    assert (gradient(policy.model) - gradient(now)).norm() < 1e-5 * gradient(now).norm()

    (error := (value - (raw + value.detach())).square().mean() / 2).backward()
    critic.optimiser.update = lambda lr: 0.0
    assert critic.fit(objective.examples, objective.returns, 0) == pytest.approx(error.item(), rel=1e-5)
    got, expected = (
        torch.cat([gradient(a), gradient(b)]) for a, b in [(critic.policy.backbone, critic.head), (body, head)]
    )
    assert (got - expected).norm() < 1e-5 * expected.norm()


def test_dapos_length_penalty():
    assert [2 * length_penalty(n, 20480, 0.2) for n in (100, 16384, 18432, 20480, 30000)] == [0, 0, -0.5, -1, -1]


TRL = {
    "grpo": {"loss_type": "grpo"},
    "dr-grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "rloo": {},
}


@pytest.mark.parametrize(("updates", "kl"), [(1, 0), (2, 0.04)])
@pytest.mark.parametrize("name", TRL)
def test_loss_and_gradient_are_trls(name, updates, kl, tiny_model, tmp_path):
    """TRL samples, scores and normalises for itself. Its samples and their rewards are then given to ponder."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

    Config, Trainer = (RLOOConfig, RLOOTrainer) if name == "rloo" else (GRPOConfig, GRPOTrainer)
    own = TRL[name] | ({} if name == "rloo" else {"use_bias_correction_kl": False})

    seen = []

    def reward(prompts, completion_ids, **_):
        seen.extend((prompt, ids, sum(ids) % 3 / 2) for prompt, ids in zip(prompts, completion_ids, strict=True))
        return [value for *_, value in seen]

    rows = [{"prompt": [{"role": "user", "content": question}]} for question in ("one", "a longer one")]
    config = Config(
        str(tmp_path),
        **own,
        beta=kl,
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
    trainer = Trainer(tiny_model, reward, config, Dataset.from_list(rows))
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
    metrics, got = ours(groups, now, old, tiny.model(), kl, 0.6, algorithm=name)
    # RLOO's loss is one number a reply there, and is repeated for each token here.
    assert name == "rloo" or metrics["loss"] == pytest.approx(float(loss.detach()), abs=1e-5)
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
    passes, inputs, heads = Passes(policy, Sampling(1), Batching(1000)), [], []
    policy.core.model.embed_tokens.register_forward_pre_hook(lambda _, args: inputs.append(args[0].numel()))
    policy.core.lm_head.register_forward_pre_hook(lambda _, args: heads.append(len(args[0])))
    prepared(groups, passes).backward()
    sequences = [trace.prompt + trace.tokens for group in (groups[0], groups[2]) for trace in group.traces]
    assert inputs == [len({tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence))})]
    assert max(heads) == 4


def test_extreme_ratios_stay_finite():
    log_probs = torch.tensor([-1e4, 0.0, -1e4, 0.0], requires_grad=True)
    other, advantage = torch.tensor([0.0, -1e4, 0.0, -1e4]), torch.tensor([1.0, 1.0, -1.0, -1.0])
    loss = (clipped_surrogate(log_probs - other, advantage, 0.2, 0.2) + kl_estimate(log_probs, other)).sum()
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
        metrics = prepared([group], Passes(policy, sampling, Batching(100))).backward()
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
    objective = prepared([group], Passes(policy, Sampling(1), Batching(100)))
    objective.backward()
    torch.testing.assert_close(objective.old[:2], tiny.stock_log_probs(tiny.model(), [40], apart).detach())

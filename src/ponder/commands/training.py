"""ponder.grpo and ponder.sft."""

from collections.abc import Callable
from functools import partial

from ponder.commands.command import command
from ponder.commands.inputs import Need, a_fifth, a_tenth, read_held_out, read_training, separate, worth_learning
from ponder.commands.preferences import open_rewards
from ponder.core.run import Row, open_run
from ponder.core.settings import GrpoSettings, SftSettings
from ponder.thinking.budget import budgets_of
from ponder.train import tracking
from ponder.verify import Rewards, require_sandbox
from ponder.verify.routing import Routed


@command(GrpoSettings)
def grpo(settings: GrpoSettings) -> Row:
    """Teach a model to reason, by reinforcement learning on problems whose answers can be checked."""
    tracking.require(settings.track)
    with open_rewards(settings) as (rewards, load_rewards):
        return _reinforce(settings, rewards, load_rewards)


def _reinforce(settings: GrpoSettings, rewards: Routed, load_rewards: Callable[[], list[object]]) -> Row:
    budgets = budgets_of(settings, settings.budgets)
    largest = next(iter(budgets), None)
    need: Need = {"question", "gold"} if rewards.usual.needs_gold and not rewards.by_source else {"question"}
    problems, held_out = read_training(settings, need), read_held_out(settings, need)
    rewards.check_sources([*problems, *held_out])
    problems, held_out = (rewards.scorable(each, settings.skip_bad_rows) for each in (problems, held_out))

    from ponder.commands import setup
    from ponder.engine import Local
    from ponder.train.grpo import Grpo, longest_rollout

    with setup.within_memory(settings), open_run(settings.out, "grpo", settings) as folder:
        earlier, settings = folder.earlier(), setup.for_device(folder.keep_defaults(settings))
        problems, held_out = separate(settings, problems, held_out, a_fifth)
        settings, policy = setup.load(settings, earlier)
        settings = setup.fill(settings, max_tokens=setup.usual_reply(policy))
        assert settings.max_tokens
        value_model = setup.load_as(settings) if settings.baseline == "value" else None
        judges = [each for each in load_rewards() if isinstance(each, Local)]
        prompted = setup.prompts(settings, policy, problems, largest)
        longest = longest_rollout(policy.chat, prompted, settings.max_tokens, budgets)
        lengths = [each.length for each in prompted]
        settings, engine = setup.start_engine(settings, policy, earlier, longest, lengths)
        for judge in judges:  # whose own plans knew nothing of the optimiser
            judge.engine.room.limit = min(judge.engine.room.limit, engine.room.limit)
        settings = setup.fill(settings, lr=setup.default_lr(settings, policy, 1e-6))
        score = partial(rewards.score, max_steps=settings.steps, tokenizer=policy.chat.tokenizer)
        evaluate = setup.evaluation(settings, engine, held_out, score, largest)
        policy, value_model = setup.learner(settings, policy), value_model and setup.learner(settings, value_model)
        method = Grpo(settings, engine, policy, prompted, rewards, value_model)
        return setup.train(method, settings, folder, problems, len(prompted), evaluate, reward=rewards.fingerprint())


@command(SftSettings)
def sft(settings: SftSettings) -> Row:
    """Fine-tune a model on worked traces."""
    tracking.require(settings.track)
    problems = read_training(settings, ("question", "response"))
    held_out = read_held_out(settings, ("question", "gold"))

    from ponder.commands import setup
    from ponder.train.sft import Sft
    from ponder.train.traces import Traces

    with setup.within_memory(settings), open_run(settings.out, "sft", settings) as folder:
        earlier, settings = folder.earlier(), setup.for_device(folder.keep_defaults(settings))
        problems, held_out = separate(settings, problems, held_out, a_tenth)
        require_sandbox(held_out)
        problems = problems if settings.include_wrong else worth_learning(problems)
        settings, policy = setup.load(settings, earlier)
        examples = Traces(policy, problems, settings.max_length, settings.trace_format)
        # A student that learns to think at length must not be marked down for being cut off.
        room = (policy.context or 2 * examples.long_reply) * 3 // 4
        settings = setup.fill(settings, max_tokens=max(setup.usual_reply(policy), min(examples.long_reply, room)))
        settings, engine = setup.start_engine(settings, policy, earlier, examples.longest, [examples.longest_prompt])
        settings = setup.fill(settings, lr=setup.default_lr(settings, policy, 1e-5))
        evaluate = setup.evaluation(settings, engine, held_out, Rewards().score)
        method = Sft(settings, setup.learner(settings, policy), examples)
        return setup.train(method, settings, folder, problems, len(examples), evaluate)

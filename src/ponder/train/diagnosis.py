"""Telling, from its metrics, that a run cannot learn, and what to change."""

from ponder.core.run import Row
from ponder.core.statistics import mean
from ponder.train.loop import Halt

STRIKES = 3
MAX_SAMPLER_GAP = 0.25  # nats a token; rounding, even in bfloat16, gives far less


def diverged(history: list[Row]) -> Halt | None:
    if len(history) >= STRIKES and all(row["skipped_updates"] for row in history[-STRIKES:]):
        return Halt(
            f"The gradient was not finite in {STRIKES} steps in a row, and was not applied. "
            "Start a run with a lower --lr, or with --dtype float32."
        )
    return None


def mismatched(history: list[Row]) -> Halt | None:
    gaps = [row["sampler_gap"] for row in history if row["sampler_gap"] is not None][-STRIKES:]
    if len(gaps) == STRIKES and min(gaps) > MAX_SAMPLER_GAP:
        return Halt(
            f"The sampler and the trainer disagree by {gaps[-1]:.2f} nats a token, so updates would be wrong. "
            "Start a run with --dtype float32."
        )
    return None


def starved(history: list[Row], patience: int, max_tokens: int) -> Halt | None:
    """GRPO learns from differences within a group. This finds a run that has had none for `patience` steps."""
    recent = history[-patience:]
    if not patience or len(recent) < patience or any(row["teaching_replies"] for row in recent):
        return None
    accuracy, reward, truncated, teaching = (
        mean(row[name] for row in recent) for name in ("accuracy", "reward", "truncated", "teaching_groups")
    )
    solved = (accuracy or 0) > 0.9
    taught = [row["reward"] for row in history if row["teaching_replies"]]
    # A reward that rose to a level which no step has passed is a task learnt, not a run gone wrong.
    learnt = bool(taught) and (solved or (reward is not None and reward > max(taught)))
    if reward is None:
        cause = "No reply could be scored. Check the reward functions and the gold answers."
    elif solved:
        cause = f"The model already solves {accuracy:.0%} of these problems. Give it harder ones."
    elif learnt:
        cause = f"The reward rose to {reward:.3g}, and no reply earns more."
    elif (truncated or 0) >= 0.5 or teaching:
        cause = (
            f"{truncated:.0%} of replies were cut off at {max_tokens} tokens. Raise --max-tokens, or set a --budget."
        )
    elif accuracy == 0:
        cause = "No reply was correct. Use easier problems, a larger model or --group-size, or ponder sft first."
    else:
        cause = "Replies to a problem all earn the same. Check the reward, or raise --temperature or --group-size."
    return Halt(
        f"For {patience} steps no group has had rewards that differ, so there is nothing to learn from. {cause} "
        "Changed settings need a new --out; --patience 0 goes on as it is.",
        failed=not learnt,
    )

"""Rewards that vary between a random model's replies, and that can stop their own process at a given step."""

import os


def parity(completion_ids, trainer_state, **_):
    step, _, number = os.environ.get("SIGNAL_AT", "").partition(":")
    if step == str(trainer_state.global_step):
        os.kill(os.getpid(), int(number))
    return [sum(ids) % 2 for ids in completion_ids]


def low_tokens(completion_ids, **_):
    return [sum(token < 132 for token in ids) / len(ids) for ids in completion_ids]

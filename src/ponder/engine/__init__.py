"""Rollouts from the trainer's own weights, in the same process."""

from ponder.engine.rollout import Prompted, Scorer, prompt_all, roll_out
from ponder.engine.scheduler import Engine, Request, Steer

__all__ = ["Engine", "Prompted", "Request", "Scorer", "Steer", "prompt_all", "roll_out"]

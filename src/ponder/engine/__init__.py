"""Rollouts from the trainer's own weights, in the same process."""

from ponder.engine.engine import Engine, Request, Steer
from ponder.engine.local import Local
from ponder.engine.rollout import Scorer, roll_out

__all__ = ["Engine", "Local", "Request", "Scorer", "Steer", "roll_out"]

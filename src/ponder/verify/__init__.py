"""Checking answers and scoring replies. Nothing here imports torch."""

from ponder.verify.checker import Verdict, check_answer, judge
from ponder.verify.gold import read_gold
from ponder.verify.rewards import Rewards

__all__ = ["Rewards", "Verdict", "check_answer", "judge", "read_gold"]

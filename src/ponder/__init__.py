"""Teach an open language model to think before it answers.

Each command is a function here, with its flags as keyword arguments. Importing ponder does not import torch.
"""

from ponder.commands.demo import demo
from ponder.commands.measuring import eval, grade
from ponder.commands.training import grpo, sft
from ponder.core.errors import PonderError
from ponder.verify import check_answer

__all__ = ["PonderError", "check_answer", "demo", "eval", "grade", "grpo", "sft"]

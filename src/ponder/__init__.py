"""Teach an open language model to think before it answers.

Each command is a function here, with its flags as keyword arguments. Importing ponder does not import torch.
"""

import os

from ponder.commands.asking import Chat, ask
from ponder.commands.curating import curate
from ponder.commands.demo import demo
from ponder.commands.exporting import export
from ponder.commands.measuring import eval, grade
from ponder.commands.reporting import report
from ponder.commands.running import run
from ponder.commands.sampling import sample
from ponder.commands.serving import serve
from ponder.commands.training import grpo, sft
from ponder.core.errors import PonderError
from ponder.verify import check_answer

# When another program takes a core, two of PyTorch's threads share one, and each spins while the other cannot run:
# for milliseconds by default, at every operation. OpenMP reads this when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")

__all__ = [
    "Chat",
    "PonderError",
    "ask",
    "check_answer",
    "curate",
    "demo",
    "eval",
    "export",
    "grade",
    "grpo",
    "report",
    "run",
    "sample",
    "serve",
    "sft",
]

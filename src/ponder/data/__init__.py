"""Problem sets: built-in tasks, local files and Hub data sets."""

from ponder.data.load import load_problems
from ponder.data.splits import fingerprint, hold_out, without

__all__ = ["fingerprint", "hold_out", "load_problems", "without"]

"""Progress, as records sent to the "ponder" logger. They read as lines, and the command line draws them."""

import logging
from dataclasses import dataclass
from typing import Any

log = logging.getLogger("ponder")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


@dataclass(frozen=True)
class Working:
    """What is being done now, and how many of the run's steps are behind it."""

    activity: str
    done: int = 0
    total: int | None = None

    def __str__(self) -> str:
        return self.activity


@dataclass(frozen=True)
class Stepped:
    metrics: dict[str, Any]
    total: int
    seconds_left: float

    def __str__(self) -> str:
        columns = _REINFORCING if "teaching_groups" in self.metrics else _SUPERVISED
        shown = [form.format(self.metrics[key]) for key, form in columns if self.metrics[key] is not None]
        minutes, seconds = divmod(round(self.seconds_left), 60)
        return "  ".join([f"step {self.metrics['step']}/{self.total}", *shown, f"{minutes}:{seconds:02} left"])


_SUPERVISED = [("loss", "loss {:.3f}"), ("completion_tokens", "length {:3.0f}")]
# GRPO's loss is not shown: it is near zero however well the run is going.
_REINFORCING = [
    ("accuracy", "accuracy {:4.0%}"),
    ("reward", "reward {:.2f}"),
    ("completion_tokens", "length {:3.0f}"),
    ("truncated", "truncated {:4.0%}"),
    ("teaching_groups", "teaching {:4.0%}"),
]

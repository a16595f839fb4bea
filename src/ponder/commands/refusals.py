"""What a job that does not fit is told."""

import math
from typing import Any

from ponder.core import team
from ponder.core.errors import PonderError
from ponder.core.fields import DEFAULT_RANK, flag
from ponder.core.run import Row
from ponder.core.settings import GrpoSettings, Running, Training
from ponder.models import adapters, container
from ponder.models.memory import gigabytes


def savings(settings: Running, model: Any) -> dict[str, Running]:
    """Flags that would make the weights and their training smaller, each with the settings that it gives."""
    sharded = getattr(settings, "parallel", None) == "sharded"
    unquantisable = getattr(model, "stored_as", None) or settings.device == "mps" or sharded
    half, four_bits = {"dtype": "bfloat16"}, {} if unquantisable else {"quantize": True}
    rank = getattr(settings, "lora", 0)
    smaller = rank if adapters.stored(model) else min(rank, DEFAULT_RANK)  # an adapter continues at its own
    lora = {"lora": smaller or DEFAULT_RANK} if isinstance(settings, Training) else {}
    typed = {"dtype": "--dtype bfloat16", "lora": f"--lora {DEFAULT_RANK}" if rank else "--lora"}
    found = {}
    for changes in (half, lora, lora | half, lora | half | four_bits):
        if new := [typed.get(name, flag(name)) for name, value in changes.items() if getattr(settings, name) != value]:
            found[" ".join(new)] = settings.model_copy(update=changes)
    return found


def shortening(settings: Running, fitting: int, longest: int) -> list[str]:
    """Advice for sequences that are too long, if any length fits."""
    flags = "--max-length"
    if isinstance(settings, GrpoSettings):
        flags = "--budgets, " * bool(settings.budgets) + "--max-tokens or --max-prompt-tokens"
    advice = f"Sequences of up to {fitting:,} tokens would fit, and the longest has {longest:,}: lower {flags}."
    return [advice] if fitting else []


def refusal(settings: Running, earlier: Row, needed: float, allowed: int, advice: list[str]) -> PonderError:
    lines = [f"This job needs at least {gigabytes(needed)} of memory, and {_limit(settings, allowed)}.", *advice]
    if earlier:
        lines.append("With more memory this run resumes. Other precisions, adapters or lengths need another --out.")
    elif not advice:
        lines.append("Allow it more, or use a smaller model.")
    return PonderError("\n".join(lines))


def _limit(settings: Running, allowed: int) -> str:
    there = gigabytes(allowed, math.floor)
    if settings.memory == allowed:
        return f"--memory allows {there}"
    if settings.device == "cpu" and allowed == container.memory_limit() // team.neighbours():
        return f"its container or Slurm job allows {there}"
    if settings.device == "cpu" and container.addresses_left() < allowed:
        return f"ulimit -v leaves it {there}"
    return f"{settings.device} has {there} free"

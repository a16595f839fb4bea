"""Every slot is as long as the longest prompt needs, so a few long prompts may be better off by themselves."""

from collections.abc import Callable, Sequence

from ponder.thinking.sweep import Sweep

GAIN = 1.25  # that a split must promise, since its estimate is rough


def by_length(sweeps: Sequence[Sweep], steps: Callable[[Sequence[Sweep]], float]) -> list[Sequence[Sweep]]:
    """The sweeps in parts that run one after another, the longest first. Each part keeps its order."""
    splits, lengths = [], [len(sweep.prompt) for sweep in sweeps]
    cut, shortest = max(lengths), min(lengths)
    while (cut := cut // 2) >= max(shortest, 1):
        splits.append([[sweep for sweep in sweeps if (len(sweep.prompt) > cut) == long] for long in (True, False)])
    best = min(splits, key=lambda parts: sum(map(steps, parts)), default=None)
    if best is None or GAIN * sum(map(steps, best)) > steps(sweeps):
        return [sweeps]
    return [wave for part in best for wave in by_length(part, steps)]

"""How much a backward pass holds at one time. None of this changes the gradient."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ponder.core.fields import Recompute
from ponder.core.settings import Training
from ponder.train.batch import Example

PROMPTS_LONG = 4  # a batch of so many times a prompt's length spends on it what recomputing layers would cost


@dataclass(frozen=True)
class Batching:
    tokens: int
    recompute: Recompute = "none"
    above: int = 0  # sequences of up to this length have batches of their own, where nothing is recomputed

    @classmethod
    def of(cls, settings: Training) -> "Batching":
        assert settings.batch_tokens and settings.recompute, "memory must be planned"
        above = 0 if settings.recompute == "none" else settings.recompute_above or 0
        return cls(settings.batch_tokens, settings.recompute, above)

    def __str__(self) -> str:
        above = f" --recompute-above {self.above}" if self.above else ""
        return f"--batch-tokens {self.tokens} --recompute {self.recompute}{above}"

    def for_length(self, length: int) -> "Batching":
        return Batching(min(self.tokens, self.above)) if length <= self.above else self

    def parts(self, examples: Sequence[Example], indices: Sequence[int], shared: bool) -> dict["Batching", list[int]]:
        """These indices, by the way that their examples are batched. Those that share a long prompt count as one."""
        groups: Counter[tuple[int, ...]] = Counter()
        for index in indices:
            groups[tuple(examples[index].prompt)] += len(examples[index].completion)
        found: dict[Batching, list[int]] = {}
        for index in indices:
            prompt, reply = examples[index].prompt, len(examples[index].completion)
            together = shared and PROMPTS_LONG * len(prompt) > self.above
            length = len(prompt) + (groups[tuple(prompt)] if together else reply)
            found.setdefault(self.for_length(length), []).append(index)
        return found

    def smaller(self, failed: "Batching", longest: int) -> "Batching | None":
        """The next step down in memory, if there is one. Below `longest`, only the chunks of logits shrink."""
        if failed != self:
            return replace(self, above=0)
        if self.tokens <= longest and self.recompute != "layers":
            return replace(self, recompute="layers")
        return replace(self, tokens=self.tokens // 2) if self.tokens > min(longest, 64) else None

    def fullest(self, longest: int, padded: bool) -> list[int]:
        """The lengths in the largest batches that sequences of up to this length can make."""
        own = self.for_length(longest)
        count, rest = divmod(max(own.tokens, longest), longest)
        # A batch that has no place for the rest is fullest with one more row.
        more = [own.tokens // (count + 1)] * (count + 1) if padded or rest <= own.above else [rest]
        return [longest] * count + more * (rest > 1)

"""Finding out at load whether a fast path runs a model exactly."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ponder.core.errors import PonderError
from ponder.models import adapters, positions, quantized

Run = Callable[[list[list[int]]], list[Tensor]]  # gives the logits of each sequence's last tokens

# Relative errors of logits. In half precision the tolerance is twice the model's own rounding, within these bounds.
FULL_TOLERANCE, LEAST_TOLERANCE, MOST_TOLERANCE = 1e-3, 0.1, 0.5
LARGE_LOGIT = 200  # a soft cap hardly shows in small ones
DRAWS, NEAR_MISS = 3, 3  # the latter in tolerances; rounding alone has been seen to reach 2.2


def obstacle(config: Any) -> str | None:
    """A trait that rules the fast path out, and that a short probe could miss."""
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        return f"it has {' and '.join(sorted(kinds))} layers"
    if getattr(config, "is_heterogeneous", False):
        return "its layers differ in shape"
    if getattr(config, "kv_lora_rank", None) or getattr(config, "num_kv_shared_layers", None):
        return "its keys and values are latent or shared between layers"
    if positions.scalings(config, "dynamic", "longrope"):
        return "its rotary embedding depends on the sequence's length"
    if positions.widest_padded(config) < math.inf:
        return "it goes by a token's place in the batch"
    return None


class Sample:
    """Draws of a few short sequences, two with a common start, and the logits that the stock model gives them."""

    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        self.model, self.vocabulary = model, min(len(model.get_input_embeddings().weight), 1000)
        rng = random.Random(0)
        parts = [[self._tokens(rng, count) for count in (4, 5, 3, 6)] for _ in range(DRAWS)]
        sequences = [[a + b, a + c, d] for a, b, c, d in parts]
        self._batches = [torch.tensor(alike, device=model.device) for alike in zip(*sequences, strict=True)]
        try:
            logits = self._stock()
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            raise PonderError(f"transformers cannot run this model, or not with --lora: {error}") from error
        self.draws = list(zip(sequences, logits, strict=True))
        self.sequences, self.logits = self.draws[0]
        self.tolerance = FULL_TOLERANCE
        if (step := _coarseness(model)) > torch.finfo(torch.float32).eps:
            least = LEAST_TOLERANCE * (step / torch.finfo(torch.bfloat16).eps)
            self.tolerance = min(max(least, 2 * self._rounding(logits, step)), MOST_TOLERANCE)
        if min(_difference(first[:4], second[:4]) for first, second, _ in logits) > self.tolerance:
            raise PonderError(f"{type(model).__name__} is not a causal model: its tokens see those after them.")

    def fault(self, path: str, run: Run) -> str | None:
        """Why `run` is not the stock model, if it is not."""
        return _fault(path, ((run(sequences), logits) for sequences, logits in self.draws), self.tolerance)

    def fault_of_head(self, run: Callable[[Tensor], Tensor]) -> str | None:
        """The same for a head on the stock backbone, whose rounding excuses nothing. It is given a batch."""
        batch, tolerance = self._batches[0], min(self.tolerance, LEAST_TOLERANCE)
        gain = LARGE_LOGIT / self.logits[0].std(-1).mean()

        def enlarge(module: Any, inputs: Any, logits: Tensor) -> Tensor:
            return (logits - logits.mean(-1, keepdim=True)).mul_(gain)

        def errors() -> list[float]:
            with self.model.get_output_embeddings().register_forward_hook(enlarge):
                large = _difference(run(batch)[0], self.model(input_ids=batch, use_cache=False).logits[0].float())
            return [_difference(run(batch)[0], self.logits[0]), large]

        with torch.no_grad():
            return fault("chunked", "logits differ from stock", errors, tolerance)

    def fault_beside(self, path: str, run: Run, checked: Run, length: int = 8) -> str | None:
        """The same against a path that has been checked: at any length, and with an adapter that matters."""
        draws = ([self._tokens(random.Random(seed), length)] for seed in range(DRAWS))
        with adapters.exaggerated(self.model):
            return _fault(path, ((run(each), checked(each)) for each in draws), self.tolerance)

    def _tokens(self, rng: random.Random, count: int) -> list[int]:
        return [rng.randrange(self.vocabulary // 2, self.vocabulary) for _ in range(count)]

    def _stock(self) -> list[list[Tensor]]:
        batches = [self.model(input_ids=ids, use_cache=False).logits.float() for ids in self._batches]
        return [list(draw) for draw in zip(*batches, strict=True)]

    def _rounding(self, logits: list[list[Tensor]], nudge: float) -> float:
        """How far the stock model is from itself when a nudge to its embeddings makes every later rounding differ."""
        with self.model.get_input_embeddings().register_forward_hook(lambda module, inputs, out: out * (1 + nudge)):
            return fmean(map(_difference, chain(*self._stock()), chain(*logits)))


def _coarseness(model: Any) -> float:
    """The step from 1 to the next number in its products. GPTQ's and AWQ's round what they are given, as does TF32."""
    if model.dtype.itemsize < 4 or getattr(model, "stored_as", None) in quantized.FORWARDS_ONLY:
        return torch.finfo(torch.bfloat16).eps
    one = torch.eye(128, dtype=model.dtype, device=model.device)
    for step in (torch.finfo(each).eps for each in (torch.bfloat16, torch.float16)):
        if (one * (1 + step / 4) @ one).equal(one):
            return step
    return torch.finfo(model.dtype).eps


@torch.no_grad()
def _fault(path: str, draws: Iterator[tuple[list[Tensor], list[Tensor]]], tolerance: float) -> str | None:
    """Rounding sends the odd token far astray, and a fault shows in every draw. So a near miss gets the next one."""

    def errors() -> list[float]:
        for results in draws:
            found = [_difference(got, want[-len(got) :]) for got, want in zip(*results, strict=True)]
            if not tolerance < torch.tensor(found).max() < NEAR_MISS * tolerance:
                break
        return found

    return fault(path, "logits differ from stock", errors, tolerance)


def fault(path: str, complaint: str, errors: Callable[[], Iterable[float]], tolerance: float) -> str | None:
    """Why a fast path cannot be used, if it fails or any of its errors is too large."""
    try:
        wrong = [error for error in errors() if not error <= tolerance]
    except NotImplementedError as failure:
        return str(failure).partition(". ")[0]  # ours have one sentence, and PyTorch's a page
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # an architecture that we have never seen may fail in any way
        cause = str(failure).strip().partition("\n")[0][:100].rstrip(".")
        return f"{path} inference fails with {type(failure).__name__} ({cause})"
    return f"{path} {complaint} by {max(wrong):.2g}" if wrong else None


def _difference(got: Tensor, want: Tensor) -> float:
    # An offset to all logits means nothing, and a large one would hide an error.
    got, want = got - got.mean(-1, keepdim=True), want - want.mean(-1, keepdim=True)
    return float((got - want).norm() / want.norm())

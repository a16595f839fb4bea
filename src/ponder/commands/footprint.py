"""What a job's weights, gradients and optimiser take on each device, apart from its tokens. Sizes are in bytes."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import nn
from transformers.pytorch_utils import Conv1D

from ponder.core.settings import Running, Training
from ponder.models import adapters, quantized
from ponder.models.sizes import layers


@dataclass(frozen=True)
class Footprint:
    """Each method takes the number of ranks that the model is sharded over. With 1, every rank has it all."""

    weights: float  # of one whole model
    copies: int  # a value model is a second one
    trained: int  # how many weights learn
    largest: int  # how many the largest such tensor has
    state: int  # for each that learns: two moments, a float32 master if it needs one, and the reference
    gathered: float  # what is whole at one time in a sharded backward pass

    @classmethod
    def expected(cls, settings: Running, skeleton: Any) -> Self:
        """From the shapes of a model that has not been loaded."""
        head = skeleton.get_output_embeddings()
        kinds = nn.Linear, Conv1D  # the latter is GPT-2's
        linear = [each.weight for each in skeleton.modules() if isinstance(each, kinds) and each is not head]
        width, count = width_of(settings), skeleton.num_parameters()
        weights, trained = count * width, [weight.numel() for weight in skeleton.parameters()]
        if quantized.stays_quantised(skeleton.config):
            weights = count * quantized.BYTES_PER_WEIGHT
        elif settings.quantize:
            weights -= sum(weight.numel() for weight in linear) * (width - quantized.BYTES_PER_WEIGHT)
        if isinstance(settings, Training) and settings.lora:
            trained = adapters.stored(skeleton) or adapters.foreseen(skeleton, settings.lora)
            weights += sum(trained) * width
        elif isinstance(settings, Training) and settings.freeze_embeddings:
            frozen = {head.weight, skeleton.get_input_embeddings().weight}
            trained = [weight.numel() for weight in skeleton.parameters() if weight not in frozen]
        return cls._of(settings, skeleton, weights, trained)

    @classmethod
    def loaded(cls, settings: Running, model: nn.Module) -> Self:
        trained = [weight.numel() for weight in model.parameters() if weight.requires_grad]
        return cls._of(settings, model, sum(weight.nbytes for weight in model.parameters()), trained)

    @classmethod
    def _of(cls, settings: Running, model: nn.Module, weights: float, trained: list[int]) -> Self:
        whole = cls(weights, 1, 0, 0, 0, 0)
        if not isinstance(settings, Training):
            return whole
        width = width_of(settings)
        each = [sum(weight.numel() for weight in layer.parameters()) for layer in layers(model)]
        # All that is outside the layers, one layer and the next: each with its buffer, its gradient, and that one's.
        at_once = sum(weight.numel() for weight in model.parameters()) - sum(each) + 2 * max(each, default=0)
        return replace(
            whole,
            copies=2 if getattr(settings, "baseline", None) == "value" else 1,
            trained=sum(trained),
            largest=max(trained, default=0),
            state=8 + 4 * (width < 4) + width * bool(getattr(settings, "kl", 0)),
            gathered=at_once * (2 * width if settings.lora else 3 * width + 4),
        )

    def held(self, shards: int) -> float:
        """At all times."""
        return self.copies * (self.weights + self.trained * self.state) / shards

    def sampling(self, shards: int) -> float:
        return self.held(shards) + self.weights * (shards > 1)

    def learning(self, shards: int) -> float:
        """With the gradients, and what is on its way to being added to them."""
        return self.held(shards) + 4 * self.trained / shards + (self.gathered if shards > 1 else 4 * self.largest)


def width_of(settings: Running) -> int:
    return 2 if settings.dtype == "bfloat16" else 4

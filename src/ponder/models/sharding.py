"""FSDP2: a twin of the policy that learns, of whose weights each rank holds a part."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ponder.core import team
from ponder.core.errors import PonderError
from ponder.models.policy import Policy
from ponder.models.sizes import layers


class Sharded(Policy):
    """The policy that it is made from goes on to sample, and has its weights only inside `gathered`.

    All ranks must run a sharded model together, as often as each other.
    """

    def __init__(self, whole: Policy) -> None:
        # FSDP2 sums whatever gradients a layer has, by their places, so every rank must have the same ones.
        if whole.reached([0]) != whole.reached(whole.sample.sequences[0]):
            raise PonderError("This model cannot be sharded: which of its weights learn depends on the tokens.")
        shared = {id(weight): nn.Parameter(weight.data, weight.requires_grad) for weight in whole.model.parameters()}
        vars(self).update(deepcopy(vars(whole), shared | {id(whole.chat): whole.chat}))
        self.whole, self.sharded = whole, True
        with torch.no_grad():  # one draw, since no rank may run more often than another
            self.sample.draws = [(self.sample.sequences, whole._packed_logits(self.sample.sequences))]
        self.backbone = _Root(self.model, self.backbone)
        del shared
        self._release()

        mesh = init_device_mesh(self.device.type, (team.size(),))
        sums = MixedPrecisionPolicy(reduce_dtype=torch.promote_types(self.core.dtype, torch.float32))
        for module in [*reversed(layers(self.model)), self.backbone]:
            # The root stays whole after its forward pass, since the head then runs apart from it.
            unit: Any = fully_shard(
                module, mesh=mesh, mp_policy=sums, reshard_after_forward=module is not self.backbone
            )
            unit.set_gradient_divide_factor(1.0)  # the loss is normalised over all ranks already
            unit.set_force_sum_reduction_for_comms(True)
        reason = self.sample.fault("sharded", self._packed_logits)
        self.rest()
        if reason:
            raise PonderError(f"This model cannot be sharded: {reason}.")

    def rest(self) -> None:
        self.backbone.reshard()

    @contextmanager
    def gathered(self) -> Iterator[Policy]:
        with torch.no_grad():
            parts: dict[str, Any] = dict(self.model.named_parameters())
            for name, weight in self.whole.model.named_parameters():
                weight.data = parts[name].full_tensor()
        try:
            yield self.whole
        finally:
            self._release()

    def _release(self) -> None:
        for weight in self.whole.model.parameters():
            weight.data = weight.new_empty(0)


class _Root(nn.Module):
    """It owns every weight outside the layers, the head's too, and runs the backbone alone."""

    def __init__(self, model: nn.Module, backbone: nn.Module) -> None:
        super().__init__()
        self.model, self.call = model, backbone.__call__

    def forward(self, **arguments: Any) -> tuple[Tensor]:
        return (self.call(**arguments)[0],)


def is_part(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """The numbers that this rank holds, in place."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def start(tensor: Tensor) -> int:
    """How many of the whole tensor's numbers come before this rank's. Rows are dealt as `torch.chunk` does it."""
    if not isinstance(tensor, DTensor):
        return 0
    mesh = tensor.device_mesh
    return mesh.get_local_rank() * -(-len(tensor) // mesh.size()) * tensor.stride(0)


def placed_like(weight: Tensor, part: Tensor) -> Tensor:
    """This rank's part of something that has the weight's shape, with its place in the whole."""
    if not isinstance(weight, DTensor):
        return part
    return DTensor.from_local(part, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())

"""AdamW over float32 master weights, so that small updates are not rounded away."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from ponder.models.rounding import round_into


class Optimiser:
    def __init__(self, weights: Mapping[str, nn.Parameter], max_grad_norm: float) -> None:
        self.weights, self.max_grad_norm = weights, max_grad_norm
        self.masters: dict[str, Tensor] = {}
        for name, weight in weights.items():
            self.masters[name] = weight if weight.dtype.itemsize >= 4 else weight.detach().float()
            if self.masters[name] is not weight:
                weight.register_post_accumulate_grad_hook(partial(_collect, self.masters[name]))
        self.adam = torch.optim.AdamW(self.masters.values(), weight_decay=0.0, fused=True)
        # Made now and not at the first update: their memory is claimed early, and every checkpoint has one shape.
        for master in self.masters.values():
            moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
            self.adam.state[master] = {"step": torch.zeros((), device=master.device), **moments}

    def update(self, lr: float) -> float | None:
        """Apply the gradient and return its norm. One that is not finite is dropped, and gives None."""
        norm = nn.utils.clip_grad_norm_(self.masters.values(), self.max_grad_norm)
        if finite := bool(norm.isfinite()):
            self.adam.param_groups[0]["lr"] = lr
            self.adam.step()
            self.publish()
        self.discard()
        return float(norm) if finite else None

    def discard(self) -> None:
        self.adam.zero_grad()

    @torch.no_grad()
    def publish(self) -> None:
        """Bring the model's weights up to date with the masters."""
        for name, master in self.masters.items():
            if master is not self.weights[name]:
                round_into(self.weights[name], master)

    def tensors(self) -> dict[str, Tensor]:
        """The whole state of training. These are the live tensors: write into them, then publish, to restore."""
        return {
            f"{kind}/{name}": tensor.detach()
            for name, master in self.masters.items()
            for kind, tensor in {"weight": master, **self.adam.state[master]}.items()
        }


def _collect(master: Tensor, weight: Tensor) -> None:
    """Sum gradients in float32 too, or the result would depend on how a step is split into batches."""
    assert weight.grad is not None
    if master.grad is None:
        master.grad = weight.grad.float().contiguous()
    else:  # a CPU widens the addend in a copy first, which should fit in its cache
        size = 2**18 if master.is_cpu else master.numel()
        for total, part in zip(master.grad.view(-1).split(size), weight.grad.reshape(-1).split(size), strict=True):
            total.add_(part)
    weight.grad = None

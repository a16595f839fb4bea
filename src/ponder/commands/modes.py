"""A program that calls ponder may have changed how PyTorch makes and computes tensors."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def usual_modes() -> Iterator[None]:
    """PyTorch's defaults, and afterwards the caller's again. If it has not been imported, nothing has changed."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            stack.enter_context(torch.inference_mode(False))  # which turns gradients on too
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
                stack.enter_context(torch.autocast(kind, enabled=False))
            if torch.empty(0).device.type != "cpu":  # or else this would slow every operation for nothing
                stack.enter_context(torch.device("cpu"))
        yield

"""Measuring a device's memory, and holding a job to its share of it. All sizes are in bytes."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ponder.core import team
from ponder.models import container, heap


def total(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps":
        return int(torch.mps.recommended_max_memory())
    return int(min(psutil.virtual_memory().total, container.memory_limit())) // team.neighbours()


def used(device: torch.device) -> int:
    """What this process holds, once it has given back all that it can."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(device)
    heap.give_back()
    return int(psutil.Process().memory_info().rss) if device.type == "cpu" else torch.mps.driver_allocated_memory()


def free(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return int(psutil.virtual_memory().available) // team.neighbours()


def standing(device: torch.device, cap: int | None) -> tuple[int, int]:
    """What this process holds, and the most that it may."""
    taken = used(device)
    most = int(min(total(device), taken + container.addresses_left())) if device.type == "cpu" else total(device)
    there = min(taken + free(device), most)
    # Ordinary memory can be swapped, so there the user may claim more than is free.
    return taken, min(cap, there if device.type == "cuda" else most) if cap else there


def gigabytes(size: float, rounded: Callable[[float], int] = math.ceil) -> str:
    return f"{rounded(round(size / 1e8, 4)) / 10:,.1f} GB"


def tune_allocator(device: torch.device) -> None:
    if device.type == "cpu":
        # oneDNN and PyTorch each keep 1,024 compiled products, one for every number of rows: over a gigabyte in all.
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache, "128")
        if container.addresses_left() == math.inf:  # a hole in the heap keeps its addresses
            heap.keep_freed()


def claimed(device: torch.device, cap: int | None) -> AbstractContextManager[None]:
    """Hold the allocator to `cap`. A GPU's refuses to pass it, and a CPU's gives back what it has freed."""
    if device.type == "cpu":
        return heap.watched(standing(device, cap)[1])
    return _on_gpu(device, cap) if device.type == "cuda" else nullcontext()


@contextmanager
def _on_gpu(device: torch.device, cap: int | None) -> Iterator[None]:
    with torch.cuda.device(device):
        before = torch.cuda.get_per_process_memory_fraction()
        torch.cuda.set_per_process_memory_fraction(min(cap / total(device), before) if cap else before)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before)


def is_exhausted(error: BaseException) -> bool:
    # Only CUDA has a class for this. oneDNN gives no cause when it cannot map the code of a product.
    return bool(re.search("out of memory|can't allocate memory|bad_alloc|could not create a primitive$", str(error)))


def kept_by(work: Callable[[], Any], counts: Callable[[Tensor], bool] = torch.is_tensor) -> int:
    """The size of the tensors that `work` makes and that its result keeps alive, autograd's included."""
    saved: dict[StorageWeakRef, int] = {}
    # What autograd saves is noted and dropped, since there may be no room for it.
    with _Allocations(counts) as allocations, saved_tensors_hooks(lambda x: saved.update(_storages(x)), lambda x: x):
        _result = work()
    return sum(size for storage, size in allocations.made if storage in saved or not storage.expired())


def peak_of(work: Callable[[], Any], counts: Callable[[Tensor], bool] = torch.is_tensor) -> int:
    """The most that the tensors which `work` makes, or those of them that count, take at one time."""
    allocations = _Peak(counts)
    with allocations:
        work()
    return allocations.peak


class _Allocations(TorchDispatchMode):
    def __init__(self, counts: Callable[[Tensor], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts = counts
        self.made: list[tuple[StorageWeakRef, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given, new = _storages((args, kwargs)), _storages(result, self.counts)
        self.made += [(storage, size) for storage, size in new.items() if storage not in given]
        return result


class _Peak(_Allocations):
    peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.made = [(storage, size) for storage, size in self.made if not storage.expired()]
        self.peak = max(self.peak, sum(size for _, size in self.made))
        return result


def _storages(values: Any, counts: Callable[[Tensor], bool] = torch.is_tensor) -> dict[StorageWeakRef, int]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor) and counts(value))
    storages = (each.untyped_storage() for each in tensors if each.layout == torch.strided)  # oneDNN's have none
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}

"""Resumable state, through torch.distributed.checkpoint, so that any number of ranks can read what any other wrote.

It is kept as safetensors, since that library's usual format is unpickled when it is read.
"""

import json
import shutil
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.distributed import checkpoint as dcp

from ponder.core import team
from ponder.core.disk import PARTIAL, remove, replacing, writing
from ponder.core.errors import PonderError
from ponder.core.run import RunFolder

INDEX = "index.json"  # the sizes of the files beside it, and those that the logs had
# A file is copied twice in memory as it is written. At this share of the state, that fits where the gradients were.
FILE_SHARE, FILE_BYTES = 16, (2**22, 2**27)  # the least and the most, for each rank


class Stateful(Protocol):
    def tensors(self) -> dict[str, Tensor]:
        """The live tensors: they are written into, and then published, to restore it."""

    def publish(self) -> None: ...


State = Mapping[str, Stateful]  # by the prefix of their tensors' names


def save(folder: RunFolder, step: int, state: State) -> None:
    """Replace the checkpoint. The old one stands until the new one is whole."""
    path, tensors = folder.path / "checkpoints" / f"step-{step}", _tensors(state)
    if path in team.leading(folder.checkpoints)():  # only the logs have grown, by an evaluation
        return team.leading(_write_index)(path, folder.sizes())
    *before, whole = accumulate((tensor.nbytes for tensor in tensors.values()), initial=0)
    each = min(max(whole // FILE_SHARE // team.size(), FILE_BYTES[0]), FILE_BYTES[1]) * team.size()
    files = {name: 1 + size // each for name, size in zip(tensors, before, strict=True)}
    with ExitStack() as stack:
        draft = team.leading(stack.enter_context)(replacing(path))
        with writing(path):
            writer = dcp.HuggingFaceStorageWriter(str(draft), files, save_distributed=True)
            _through(dcp.save, tensors, storage_writer=writer)
        team.leading(_write_index)(draft, folder.sizes())
        team.leading(stack.close)()
    return _keep_only(folder, path)


def restore(folder: RunFolder, state: State) -> int:
    """Put the weights and the logs back as they were at the latest checkpoint, and return its step."""
    if not (path := _latest(folder)):
        folder.rewind({})
        return 0
    sizes = _check(path)
    try:
        _through(dcp.load, _tensors(state), storage_reader=dcp.HuggingFaceStorageReader(str(path)))
    except (OSError, ValueError, RuntimeError, AssertionError, SafetensorError) as error:
        raise PonderError(f"The checkpoint {path} is damaged: {error}") from error
    for part in state.values():
        part.publish()
    folder.rewind(sizes)
    return _step_of(path)


def _through(operation: Callable[..., Any], tensors: dict[str, Tensor], **storage: Any) -> None:
    """Every rank hears of a failure on any, and raises the first."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that there is one process
            operation(tensors, no_dist=team.size() == 1, process_group=team.group(), **storage)
    except dcp.CheckpointException as failed:
        raise failed.failures[min(failed.failures)][0] from None


def _tensors(state: State) -> dict[str, Tensor]:
    return {prefix + name: tensor for prefix, part in state.items() for name, tensor in part.tensors().items()}


def _write_index(path: Path, logs: Mapping[str, int]) -> None:
    with replacing(path / INDEX) as draft:
        draft.write_text(json.dumps({"logs": logs, "files": _sizes(path)}), encoding="utf-8")


def _sizes(path: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in sorted(path.glob("*.safetensors"))}


@team.leading
def _check(path: Path) -> dict[str, int]:
    """The logs' sizes. A shard that is gone would be loaded as a hole, with no complaint."""
    try:
        index, found = json.loads((path / INDEX).read_bytes()), _sizes(path)
        for name in index["files"] | found:
            if index["files"].get(name) != found.get(name):
                raise ValueError(f"{name} is missing, or is not as it was written")
    except (OSError, ValueError) as error:
        raise PonderError(f"The checkpoint {path} is damaged: {error}") from error
    return dict(index["logs"])


@team.leading
def _latest(folder: RunFolder) -> Path | None:
    path = max(folder.checkpoints(), key=lambda path: (_step_of(path), path.is_dir()), default=None)
    if path and path.is_file():
        path = _from_format_1(path)
    _keep_only(folder, path)
    if path:
        remove(path / (INDEX + PARTIAL))
    return path


def _from_format_1(file: Path) -> Path:
    """That was one file, with the logs' sizes in its header."""
    try:
        with safe_open(file, "pt") as opened:
            logs = json.loads(opened.metadata()["logs"])
    except SafetensorError as error:
        raise PonderError(f"The checkpoint {file} is damaged: {error}") from error
    with replacing(file.with_suffix("")) as draft:
        draft.mkdir()
        shutil.copyfile(file, draft / file.name)
        _write_index(draft, logs)
    return file.with_suffix("")


def _step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


@team.leading
def _keep_only(folder: RunFolder, latest: Path | None) -> None:
    with writing(folder.path):
        for other in [*folder.path.glob("checkpoints/step-*"), *folder.path.glob("checkpoints/.tmp*")]:
            if other != latest:
                remove(other)

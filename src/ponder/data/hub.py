"""Rows from the Hugging Face Hub, or from a folder laid out like one of its data sets."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets

from ponder.core.errors import PonderError, suggest
from ponder.data.arrow_rows import BATCH_ROWS, read_batches
from ponder.data.files import read_file
from ponder.data.rows import Row, check_count, check_size

_USUAL_SPLITS = {"train", "test", "validation", "valid", "val", "dev"}


def read_hub(name: str, options: list[str], default_split: str, known: Collection[str]) -> Iterator[Row]:
    """The rows of one split. `options` is what followed the name: a config, a split, or both."""
    config, split = _config_and_split(options)

    def choose(splits: Mapping[Any, Any]) -> Any:
        names = list(map(str, splits))
        wanted = split or (names[0] if len(names) == 1 else default_split)
        if wanted not in names:
            raise PonderError(
                f"it has no split {wanted!r}, only {', '.join(names)}.{suggest(wanted, names)} "
                f"Name one as in {name}:{config or ''}:{names[0]}."
            )
        return splits[wanted]

    try:
        if any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json")):
            saved = datasets.load_from_disk(name)
            yield from _read_split(choose(saved) if isinstance(saved, dict) else saved)
            return
        builder = datasets.load_dataset_builder(name, config)  # since version 4, this runs no remote code
        if builder.info.splits:  # refuse before downloading, where the card tells
            declared = choose(builder.info.splits)
            check_count(declared.num_examples or 0)
            check_size(declared.num_bytes or 0)
        if builder.name == "csv":  # the library's guess at types would turn 025 into 25
            yield from _read_tables(choose(builder.config.data_files), known)
        else:
            builder.download_and_prepare()
            yield from _read_split(choose(builder.as_dataset()))
    except PonderError:
        raise
    except Exception as error:  # datasets passes on whatever its parsers and its HTTP client raise
        raise PonderError(_explain(name, error)) from None


def _read_split(split: datasets.Dataset) -> Iterator[Row]:
    check_count(len(split))
    check_size(split.data.nbytes)
    return read_batches(split.with_format("arrow").iter(BATCH_ROWS))


def _read_tables(addresses: list[str], known: Collection[str]) -> Iterator[Row]:
    paths = [Path(datasets.DownloadManager().download(address)) for address in addresses]
    check_size(sum(path.stat().st_size for path in paths))
    for address, path in zip(addresses, paths, strict=True):
        try:
            for row in read_file(path, known):
                yield replace(row, place=f"{Path(address).name}, {row.place}")
        except PonderError as error:
            raise PonderError(f"{Path(address).name}: {error}") from None


def _config_and_split(options: list[str]) -> tuple[str | None, str | None]:
    match options:
        case []:
            return None, None
        case [word]:
            return (None, word) if word in _USUAL_SPLITS else (word or None, None)
        case [config, split]:
            return config or None, split or None
    raise PonderError("a data set is named as ID, ID:SPLIT, ID:CONFIG or ID:CONFIG:SPLIT.")


def _explain(name: str, error: Exception) -> str:
    if isinstance(error, datasets.exceptions.DatasetGenerationError) and error.__cause__:
        return f"one of its files cannot be read: {error.__cause__}"
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    if "Config" in cause:
        choices = str(error).partition("\nExample")[0].replace("\n", " ").rstrip(".")
        return f"{choices}. Name one as in {name}:CONFIG."
    if "gated" in cause:
        return f"{name} is gated. Accept its terms at huggingface.co/datasets/{name}, then run `hf auth login`."
    if Path(name).is_dir():
        return f"this folder is not a data set ({cause}). Name a file inside it."
    return (
        f"there is no such file, and the Hub did not supply {name} ({cause}). Check the name and the connection; "
        "a gated or private data set needs `hf auth login`."
    )

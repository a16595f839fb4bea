"""Rows from the Hugging Face Hub, or from a folder laid out like one of its data sets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets

from ponder.core.errors import PonderError, suggest
from ponder.data.arrow_rows import BATCH_ROWS, read_batches
from ponder.data.rows import Row, check_count, check_size

_USUAL_SPLITS = {"train", "test", "validation", "valid", "val", "dev"}


def read_hub(name: str, options: list[str], default_split: str) -> Iterator[Row]:
    """The rows of one split. `options` is what followed the name: a config, a split, or both."""
    config, split = _config_and_split(options)
    try:
        splits = _load(name, config, split or default_split)
    except PonderError:
        raise
    except Exception as error:  # datasets passes on whatever its parsers and its HTTP client raise
        raise PonderError(_explain(name, error)) from None
    if not split:
        split = next(iter(splits)) if len(splits) == 1 else default_split
    if split not in splits:
        raise PonderError(
            f"it has no split {split!r}, only {', '.join(splits)}.{suggest(split, splits)} "
            f"Name one as in {name}:{config or ''}:{next(iter(splits))}."
        )
    check_count(len(splits[split]))
    check_size(splits[split].data.nbytes)
    yield from read_batches(splits[split].with_format("arrow").iter(BATCH_ROWS))


def _config_and_split(options: list[str]) -> tuple[str | None, str | None]:
    match options:
        case []:
            return None, None
        case [word]:
            return (None, word) if word in _USUAL_SPLITS else (word or None, None)
        case [config, split]:
            return config or None, split or None
    raise PonderError("a data set is named as ID, ID:SPLIT, ID:CONFIG or ID:CONFIG:SPLIT.")


def _load(name: str, config: str | None, split: str) -> dict[str, Any]:
    """Every split by name. Since version 4, datasets runs no code from a data set's repository."""
    if any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json")):
        saved = datasets.load_from_disk(name)
        return saved if isinstance(saved, dict) else {"train": saved}
    builder = datasets.load_dataset_builder(name, config)
    if declared := (builder.info.splits or {}).get(split):  # refuse before downloading, where the card tells
        check_count(declared.num_examples or 0)
        check_size(declared.num_bytes or 0)
    builder.download_and_prepare()
    splits = builder.as_dataset()
    if builder.name == "csv":  # its guess at types turns 025 into 25 and None into nothing
        names = next(iter(splits.values())).column_names
        text = datasets.Features(dict.fromkeys(names, datasets.Value("string")))
        splits = datasets.load_dataset(name, config, features=text, keep_default_na=False)
    return {str(key): rows for key, rows in splits.items()}


def _explain(name: str, error: Exception) -> str:
    if isinstance(error, datasets.exceptions.DatasetGenerationError) and error.__cause__:
        return f"one of its files cannot be read: {error.__cause__}"
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    if "Config" in cause:
        choices = str(error).partition("\nExample")[0].replace("\n", " ").rstrip(".")
        return f"{choices}. Name one as in {name}:CONFIG."
    if Path(name).is_dir():
        return f"this folder is not a data set ({cause}). Name a file inside it."
    return (
        f"there is no such file, and the Hub did not supply it ({cause}). Check the name and the connection; "
        "a gated or private data set needs `hf auth login`."
    )

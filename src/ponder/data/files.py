"""Opening a local file and handing it to the reader for its format."""

import gzip
import io
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, cast

from ponder.core.errors import PonderError
from ponder.data.csv_rows import read_csv
from ponder.data.json_rows import read_json
from ponder.data.rows import Row, check_size

_JSON = {".json", ".jsonl", ".ndjson"}
_DELIMITED = {".csv", ".tsv"}
SUFFIXES = _JSON | _DELIMITED | {".parquet", ".gz", ".txt"}


def read_file(path: Path, known: Collection[str]) -> Iterator[Row]:
    """The rows of a file. `known` holds the plain names of the columns that are looked for."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if not path.is_file():
            raise PonderError("it is not an ordinary file. Save the data to a file first.")
        check_size(path.stat().st_size)
        with path.open("rb") as file:
            yield from _read(_unpacked(file), suffix, known)
    except UnicodeDecodeError as error:
        raise PonderError(
            f"it is not UTF-8 text (it has the byte {error.object[error.start]:#04x}). "
            'Save it as UTF-8, which spreadsheets call "CSV UTF-8".'
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise PonderError(f"the gzip data is damaged or cut short ({error}). Fetch or pack it again.") from None
    except OSError as error:
        raise PonderError(f"{error.strerror or error}.") from None


def _peek(file: IO[bytes], size: int) -> bytes:
    start = file.read(size)
    file.seek(0)
    return start


def _unpacked(file: IO[bytes]) -> IO[bytes]:
    if _peek(file, 2) != b"\x1f\x8b":
        return file
    unpacked = gzip.GzipFile(fileobj=file)
    # A first pass that keeps nothing, so that an oversized file is refused before it fills memory.
    while unpacked.read(2**20):
        check_size(unpacked.tell())
    unpacked.seek(0)
    return cast(IO[bytes], unpacked)


def _read(file: IO[bytes], suffix: str, known: Collection[str]) -> Iterator[Row]:
    magic = _peek(file, 4)
    if magic == b"PK\x03\x04":
        raise PonderError("it is a workbook or a zip archive. Save the sheet as CSV, or unpack the archive.")
    if magic == b"PAR1" or suffix == ".parquet":
        from ponder.data.arrow_rows import read_parquet  # pyarrow is slow to import

        yield from read_parquet(file)
        return
    with io.TextIOWrapper(file, encoding="utf-8-sig") as text:
        looks_like_json = text.read(4096).lstrip().startswith(("{", "["))
        text.seek(0)
        is_json = suffix in _JSON or (looks_like_json and suffix not in _DELIMITED)
        yield from (read_json if is_json else read_csv)(text, known)

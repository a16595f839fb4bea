"""Rows from Arrow data: Parquet files and what the datasets library loads."""

import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ponder.core.errors import PonderError
from ponder.data.rows import Row, check_count, check_size

BATCH_ROWS = 64  # small, because a compressed file's true size shows only as it is unpacked


def read_parquet(file: IO[bytes]) -> Iterator[Row]:
    try:
        # A copy that Arrow owns: given a Python file, its threads now and then abort the process at exit.
        copy = pa.BufferOutputStream()
        shutil.copyfileobj(file, copy)
        parquet = pq.ParquetFile(copy.getvalue())
        about = parquet.metadata
        check_count(about.num_rows)
        check_size(sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups)))
        yield from read_batches(parquet.iter_batches(BATCH_ROWS, use_threads=False))
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise PonderError(f"it is not a readable Parquet file: {error}") from None


def read_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[Row]:
    number = size = 0
    for batch in batches:
        check_size(size := size + batch.nbytes)
        names = batch.schema.names
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise PonderError(f"two columns are named {twice[0]!r}. Rename one of them.")
        for values in zip(*map(_values, batch.columns), strict=True):
            number += 1
            yield Row(f"row {number}", dict(zip(names, values, strict=True)))


def _values(column: pa.Array) -> list[Any]:
    if pa.types.is_float32(column.type):  # widened directly, 0.1 would become 0.10000000149
        column = column.cast(pa.string()).cast(pa.float64())
    return list(column.to_pylist())

"""Rows from delimited text. Every cell stays text, so 025 stays 025."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from typing import TextIO

from ponder.core.errors import PonderError
from ponder.data.rows import MAX_ROW_CHARS, Row, bounded_lines, check_count, check_length, plain_name

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 50  # lines


def read_csv(file: TextIO, known: Collection[str]) -> Iterator[Row]:
    """The rows below the header. `known` holds the plain names that mark a line as the header."""
    # The module's limit is process-wide, and its default is shorter than a long trace.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    delimiter, above = _find_header(file.read(2**18), known)
    file.seek(0)
    records = _records(islice(bounded_lines(file), above, None), delimiter, above)
    header = _trimmed(next(records, ("", []))[1])
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise PonderError(f"the header on line {above + 1} names {twice[0]!r} twice. Rename one of them.")
    for place, cells in records:
        filled = _trimmed(cells)
        if not filled or filled == header:  # files joined end to end repeat their header
            continue
        if len(filled) > len(names):
            fault = f"{len(filled)} cells under a header of {len(names)}; quote cells that hold {delimiter!r}"
            yield Row(place, fault=fault)
        else:
            padded = cells + [""] * (len(names) - len(cells))
            yield Row(place, dict(zip(names, padded, strict=False)), decimal_commas=delimiter == ";")


def _find_header(head: str, known: Collection[str]) -> tuple[str, int]:
    """The delimiter, and the number of lines above the header: the first line with the most known names."""
    lines = list(islice(io.StringIO(head), _HEADER_WITHIN))

    def likeness(candidate: tuple[str, int]) -> tuple[int, bool, int, int]:
        delimiter, index = candidate
        cells = next(csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True))
        names = {plain_name(cell) for cell in cells if cell.strip()}
        return sum(name in known for name in names), len(names) > 1, -index, len(cells)

    candidates = [
        (delimiter, index) for index, line in enumerate(lines) if line.strip() for delimiter in _DELIMITERS
    ]
    return max(candidates, key=likeness, default=(",", 0))


def _records(lines: Iterator[str], delimiter: str, above: int) -> Iterator[tuple[str, list[str]]]:
    """Each record with the line on which it starts. A quoted cell may span lines."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"line {above + 1}"
    try:
        for count, cells in enumerate(reader):
            check_count(count)
            check_length(sum(map(len, cells)), place)
            yield place, cells
            place = f"line {above + reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            check_length(MAX_ROW_CHARS + 1, place)
        raise PonderError(
            f"{place} has a cell that opens with a quotation mark and does not end with one. "
            'Put the whole cell in quotes, and double each " inside it.'
        ) from None


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that a spreadsheet adds on the right."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]

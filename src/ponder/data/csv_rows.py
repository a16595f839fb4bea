"""Rows from delimited text. Every cell stays text, so 025 stays 025."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest
from typing import TextIO

from ponder.core.errors import PonderError
from ponder.data.rows import MAX_ROW_CHARS, Row, bounded_lines, check_count, plain_name, too_long

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 50  # lines


def read_csv(file: TextIO, known: Collection[str]) -> Iterator[Row]:
    """The rows below the header. `known` holds the plain names that mark a line as the header."""
    # The module's limit is process-wide, and its default is shorter than a long trace.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    delimiter, above = _find_header(file.read(2**18), known)
    for count, _ in enumerate(_records(file, delimiter, above)):  # a quick pass that keeps nothing
        check_count(count)
    records = _records(file, delimiter, above)
    header = _trimmed(next(records, (0, []))[1])
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise PonderError(f"the header on line {above + 1} names {twice[0]!r} twice. Rename one of them.")
    for line, cells in records:
        filled = _trimmed(cells)
        is_fence = len(filled) == 1 and filled[0].strip() == "```"
        if not filled or is_fence or filled == header:  # files joined end to end repeat their header
            continue
        # Some programs leave out a row's last empty cells, but a row that lacks most of them is broken.
        if len(filled) > len(names) or 2 * len(cells) < len(names):
            fault = (
                f"the header has {len(names)} cells and this row has {len(filled)}; "
                f"a cell that holds {delimiter!r} or a line break needs quotes"
            )
            yield Row(f"line {line}", fault=fault)
        else:
            by_name = dict(zip_longest(names, cells[: len(names)], fillvalue=""))
            yield Row(f"line {line}", by_name, decimal_commas=delimiter != ",")


def _find_header(head: str, known: Collection[str]) -> tuple[str, int]:
    """The delimiter, and the number of lines above the header: the first line with the most known names."""
    lines = list(islice(io.StringIO(head), _HEADER_WITHIN))

    def likeness(candidate: tuple[str, int]) -> tuple[int, bool, int, int]:
        delimiter, index = candidate
        cells = next(csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True))
        names = {plain_name(cell) for cell in cells if cell.strip()}
        return sum(name in known for name in names), len(names) > 1, -index, len(cells)

    candidates = [(delimiter, index) for index, line in enumerate(lines) if line.strip() for delimiter in _DELIMITERS]
    return max(candidates, key=likeness, default=(",", 0))


def _records(file: TextIO, delimiter: str, above: int) -> Iterator[tuple[int, list[str]]]:
    """Each record from the header on, with the line on which it starts. A quoted cell may span lines."""
    file.seek(0)
    lines = islice(bounded_lines(file), above, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for cells in reader:
            yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"line {line}") from None
        raise PonderError(
            f"line {line} has a cell that opens with a quotation mark and does not end with one. "
            'Put the whole cell in quotes, and double each " inside it.'
        ) from None


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that a spreadsheet adds on the right."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]

"""The cells of an xlsx workbook, as its sheets show them. The cost follows the cells that hold something."""

import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from histograph.errors import InputError

MOST_BYTES, MOST_CELLS = 200 << 20, 50_000_000
_MOST_ROWS = 1 << 20  # as in Excel


def too_large(path: Path) -> InputError:
    cause = f"holds over {MOST_BYTES >> 20} MB or {MOST_CELLS // 10**6} million cells"
    return InputError(path, cause, "Give a table with one row for each slide, and nothing far beside or below it")


def read_sheets(path: Path) -> Iterator[list[list[str]]]:
    """The visible ones. Each row ends with its last value."""
    import openpyxl

    with zipfile.ZipFile(path) as packed:
        if sum(part.file_size for part in packed.infolist()) > MOST_BYTES:
            raise too_large(path)
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        for sheet in book.worksheets:
            if sheet.sheet_state == "visible":
                yield _grid(path, _filled_cells(sheet))


def _filled_cells(sheet: Any) -> dict[int, dict[int, str]]:
    """By row and column, from 1. openpyxl's public readers make every cell up to the last that has a format."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    book, rows = sheet.parent, dict[int, dict[int, str]]()
    with sheet._get_source() as source:
        parser = WorkSheetParser(source, sheet._shared_strings, True, book.epoch, book._date_formats)
        for number, parsed in parser.parse():
            if cells := [ReadOnlyCell(sheet, **cell) for cell in parsed if cell["value"] is not None]:
                rows[number] = {cell.column: _text(cell.value, cell.number_format) for cell in cells}
    last = min(max(rows, default=0), _MOST_ROWS)
    for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
        # A patient is often shown once, beside all their slides.
        if merged.min_col == merged.max_col and (text := rows.get(merged.min_row, {}).get(merged.min_col)):
            for number in rows.keys() & range(merged.min_row, min(merged.max_row, last) + 1):
                rows[number][merged.min_col] = text
    return rows


def _grid(path: Path, rows: dict[int, dict[int, str]]) -> list[list[str]]:
    if sum(map(max, rows.values())) > MOST_CELLS or max(rows, default=0) > _MOST_ROWS:
        raise too_large(path)
    grid: list[list[str]] = [[]] * max(rows, default=0)
    for number, cells in rows.items():
        grid[number - 1] = [cells.get(column, "") for column in range(1, max(cells) + 1)]
    return grid


def _text(value: object, number_format: str) -> str:
    """No `.0` on whole numbers, and the zeros of a format such as `000`."""
    if isinstance(value, int | float) and not isinstance(value, bool) and value == int(value):
        return str(int(value)).zfill(len(number_format) if set(number_format) == {"0"} else 0)
    return str(value)

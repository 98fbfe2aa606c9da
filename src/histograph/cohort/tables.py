"""Reading a table as people save it. Every cell stays text, so `007` is never 7."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from histograph.cohort.workbooks import MOST_BYTES, MOST_CELLS, read_sheets, too_large
from histograph.discovery import slide_id
from histograph.errors import InputError

_HEADER_WITHIN_ROWS = 30
_NO_VALUE = re.compile(
    r"[\[(<']*(?:[-–—?.]*|#?n/?a|n\.a\.|nan|null|missing|unknown|unk|unspecified|undetermined|pending|no data"
    r"|discrepancy|cannot be (?:assessed|determined)|not[ _](?:allowed to collect|applicable|assessed|available|done"
    r"|evaluated|graded|known|provided|recorded|reported|specified))[\])>]*"
)


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: list[tuple[int, list[str]]]
    """Each row's cells, after its number as a spreadsheet shows it."""

    def find(self, *names: str) -> int | None:
        """The first of `names` that is a column, in any letter case and with any separators."""
        keys = [column_key(cell) for cell in self.header]
        for name in map(column_key, names):
            if keys.count(name) > 1:
                raise InputError(self.path, f"has two columns called {name!r}", "Rename or delete one")
            if name in keys:
                return keys.index(name)
        return None

    def require(self, name: str, option: str) -> int:
        column = self.find(name)
        if column is None:
            raise InputError(self.path, f"has no column {name!r}", f"Give {option} one of: {', '.join(self.header)}")
        return column


def column_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def is_blank(cell: str) -> bool:
    """Empty, or one of the ways in which registries and programs write "no value"."""
    return bool(_NO_VALUE.fullmatch(cell.casefold()))


def id_in(cell: str) -> str:
    """The slide that a cell names, less its folder and extension."""
    return slide_id(re.split(r"[\\/]", cell)[-1])


def read_table(
    path: Path, key_columns: Collection[str], holding: str, also: Callable[[str], bool] | None = None
) -> Table:
    """The header is the first row with one of `key_columns`, or a title that `also` takes. Titles may stand above."""
    wanted = set(map(column_key, key_columns))
    for grid in read_grids(path):
        for number, cells in enumerate(grid[:_HEADER_WITHIN_ROWS], 1):
            has_key = wanted.intersection(map(column_key, cells)) or (also and any(map(also, cells)))
            if has_key and sum(map(bool, cells)) > 1:
                return _table(path, grid, number)
    cause = f"has no header with a column of {holding} and another column"
    raise InputError(path, cause, f"Call that column one of: {', '.join(key_columns)}")


def read_grids(path: Path) -> Iterator[list[list[str]]]:
    """Each way to see a file as cells: a workbook's sheets, or text split at each of the usual separators."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise too_large(path)
        for grid in read_sheets(path) if path.suffix.lower() in (".xlsx", ".xlsm") else _splittings(path):
            yield [cells and [cell and _clean(cell) for cell in cells] for cells in grid]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(path, f"row {line} is not UTF-8 text", 'Save it as "CSV UTF-8" or as .xlsx') from error
    except InputError:
        raise
    except Exception as error:  # a workbook can fail in its zip, its XML or its cells
        raise InputError(path, f"cannot be read as a table ({error})", "Give a CSV, TSV or .xlsx file") from error


def _table(path: Path, grid: list[list[str]], header_number: int) -> Table:
    header = grid[header_number - 1]
    rows = []
    for number, cells in enumerate(grid[header_number:], header_number + 1):
        if any(cells[len(header) :]):
            raise InputError(path, f"row {number} has more cells than the header", "Quote cells that hold a comma")
        if any(cells) and cells != header:
            rows.append((number, (cells + [""] * len(header))[: len(header)]))
        if len(rows) * len(header) > MOST_CELLS:
            raise too_large(path)
    return Table(path, header, rows)


def _splittings(path: Path) -> Iterator[list[list[str]]]:
    text = path.read_text(encoding="utf-8-sig")
    for delimiter in ",;\t|":
        yield list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))


def _clean(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).replace("\0", "").split())

"""CSV and JSON files. Users' text stays text when a spreadsheet opens them."""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import fields
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydantic_core import to_json

_FORMULA_START = tuple("=+-@\t\r")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)


def write_records(path: Path, records: Sequence[Any], until: str | None = None) -> None:
    """One row for each dataclass, of which there is at least one. The field `until` and those after it are left out."""
    names = list(takewhile(lambda name: name != until, (field.name for field in fields(records[0]))))
    write_csv(path, names, ([getattr(record, name) for name in names] for record in records))


def write_json(path: Path, content: object) -> None:
    path.write_bytes(to_json(content, indent=1))


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.8g}"
    if isinstance(value, str) and value.startswith(_FORMULA_START) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value

"""Splits that the user brings, as CLAM writes them: one file for each fold, with train, val and test columns."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from histograph.cohort.tables import Table, id_in, read_table
from histograph.discovery import named_paths
from histograph.errors import InputError, name_a_few
from histograph.options import Inputs
from histograph.progress import log

_PARTS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_NUMBER = re.compile(r"(\d+)(\.0)?")


@dataclass(frozen=True)
class GivenSplit:
    path: Path
    part_of: dict[str, str]
    """`train`, `val` or `test`, by slide id."""


def read_splits(splits: Inputs, slide_ids: Collection[str]) -> list[GivenSplit]:
    """Of a folder, the files `splits_<number>.csv`."""
    files = []
    for path in named_paths(splits):
        numbered = {int(found[1]): f for f in path.glob("*") if (found := re.fullmatch(r"splits_(\d+)\.csv", f.name))}
        if path.is_dir() and not numbered:
            raise InputError(
                path, "holds no file splits_0.csv", "Give CLAM's folder of splits, or the files themselves"
            )
        files += [numbered[number] for number in sorted(numbered)] or [path]
    given = [_read_split(file, slide_ids) for file in files if not file.stem.endswith("_descriptor")]
    # CLAM writes each split twice.
    return [split for i, split in enumerate(given) if all(split.part_of != other.part_of for other in given[:i])]


def _read_split(path: Path, slide_ids: Collection[str]) -> GivenSplit:
    table, part_of, unknown = read_table(path, _PARTS["train"], "the training slides"), dict[str, str](), []
    by_key = {name.casefold(): name for name in slide_ids}
    # pandas, which writes these files, makes 007 into 7, and into 7.0 in a column shorter than the others.
    by_number: dict[int, list[str]] = {}
    for name in filter(str.isdecimal, slide_ids):
        by_number.setdefault(int(name), []).append(name)
    for part, row, written in _entries(table):
        numbered = by_number.get(int(found[1]), []) if (found := _NUMBER.fullmatch(written)) else []
        name = by_key.get(written.casefold()) or (numbered[0] if len(numbered) == 1 else "")
        if not name:
            unknown.append(written)
        elif part_of.setdefault(name, part) != part:
            raise InputError(
                path, f"row {row} has {name} under {part}, and it is under {part_of[name]} too", "Keep one"
            )
    if empty := [part for part in ("train", "test") if part not in part_of.values()]:
        cause = f"names no labelled slide with a file under {empty[0]}"
        raise InputError(path, cause, "Give columns train, val and test, with ids that equal the file names")
    if unknown:
        log.warning("%d ids in %s have no file or no label: %s", len(unknown), path, name_a_few(unknown, 3))
    return GivenSplit(path, part_of)


def _entries(table: Table) -> list[tuple[str, int, str]]:
    """Part, row and id. In CLAM's `_bool` files the ids come first, and the columns say True or False."""
    columns = {part: column for part, names in _PARTS.items() if (column := table.find(*names)) is not None}
    cells = [(part, row, own[column], own[0]) for part, column in columns.items() for row, own in table.rows]
    if {cell.casefold() for _, _, cell, _ in cells} <= {"true", "false"}:
        return [(part, row, id_in(first)) for part, row, cell, first in cells if cell.casefold() == "true"]
    return [(part, row, id_in(cell)) for part, row, cell, _ in cells if cell and cell.casefold() != "nan"]

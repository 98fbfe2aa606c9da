"""The archive's record: one SQLite file with its cases, their features, and the embeddings' weights."""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from histograph.arrays import Floats
from histograph.cohort.patients import Identity
from histograph.errors import InputError, require_known_format
from histograph.features.recipe import Recipe
from histograph.features.source import Source
from histograph.retrieval.items import LEVELS, ItemLevel, Items, stack_descriptors
from histograph.slides.slide import Box
from histograph.storage import not_written

FORMAT_VERSION = 2
RECORD_FILE = "archive.sqlite"

_TABLES = {"settings", "cases", "items", "levels"}
_SCHEMA = (
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    """CREATE TABLE cases (
        number INTEGER PRIMARY KEY, id_key TEXT UNIQUE NOT NULL, patient_key TEXT, other_patient_key TEXT,
        fingerprint TEXT UNIQUE NOT NULL, first_item INTEGER NOT NULL, last_item INTEGER NOT NULL,
        description TEXT NOT NULL)""",
    "CREATE INDEX cases_by_patient ON cases (patient_key)",
    "CREATE INDEX cases_by_other_patient ON cases (other_patient_key)",
    """CREATE TABLE items (
        number INTEGER PRIMARY KEY AUTOINCREMENT, case_number INTEGER NOT NULL, level TEXT NOT NULL,
        x INTEGER, y INTEGER, width INTEGER, height INTEGER, label TEXT, features BLOB NOT NULL)""",
    "CREATE INDEX items_by_level ON items (level, number, case_number, label)",
    "CREATE TABLE levels (level TEXT PRIMARY KEY, revision TEXT NOT NULL, card TEXT NOT NULL, weights BLOB NOT NULL)",
)


@dataclass(frozen=True)
class Entry:
    """One archived file."""

    id: str
    label: str
    patient: str | None
    metadata: dict[str, str]
    is_image: bool
    fingerprint: str
    """The hash of the slide, or of the features where there is no slide."""
    source: Source | None = None
    bounds: Box | None = None
    annotations_sha256: str | None = None
    duplicates: tuple[str, ...] = ()
    """The ids that the user listed as of the same tissue."""
    other_patients: tuple[str, ...] = ()
    """Those of its copies, which are not archived again."""

    @property
    def identity(self) -> Identity:
        return Identity(self.id, self.patient, [self.fingerprint], self.duplicates, self.other_patients)


@dataclass(frozen=True)
class StoredCase:
    number: int
    items: range
    entry: Entry


@dataclass(frozen=True)
class StoredItem:
    number: int
    case_number: int
    box: Box | None
    label: str | None
    features: bytes


_ENTRY, _RECIPE = TypeAdapter(Entry), TypeAdapter(Recipe)


class Store:
    """One transaction on the record. A reader sees it as it was when opened, whatever a writer does."""

    def __init__(self, folder: Path, connection: sqlite3.Connection) -> None:
        self.folder, self._sql = folder, connection.execute
        self._connection = connection
        stored = self.setting("recipe")
        self.recipe = _RECIPE.validate_json(stored) if stored else None

    def setting(self, name: str) -> str | None:
        return next((value for (value,) in self._sql("SELECT value FROM settings WHERE name = ?", (name,))), None)

    def set_setting(self, name: str, value: str) -> None:
        self._sql("INSERT OR REPLACE INTO settings VALUES (?, ?)", (name, value))

    def set_recipe(self, recipe: Recipe) -> None:
        self.set_setting("recipe", _RECIPE.dump_json(recipe).decode())
        self.recipe = recipe

    def cases(self) -> Iterator[StoredCase]:
        return self._cases("1")

    def case(self, number: int) -> StoredCase:
        return next(self._cases("number = ?", number))

    def case_called(self, name: str) -> StoredCase | None:
        return next(self._cases("id_key = ?", name.casefold()), None)

    def case_with(self, fingerprint: str) -> StoredCase | None:
        return next(self._cases("fingerprint = ?", fingerprint), None)

    def cases_of(self, patient: str) -> list[StoredCase]:
        return list(self._cases("patient_key = ? OR other_patient_key = ?", patient.casefold(), patient.casefold()))

    def _cases(self, condition: str, *values: object) -> Iterator[StoredCase]:
        query = f"SELECT number, first_item, last_item, description FROM cases WHERE {condition} ORDER BY number"
        for number, first, last, description in self._sql(query, values):
            yield StoredCase(number, range(first, last + 1), _ENTRY.validate_json(description))

    def last_item(self) -> int:
        """Item numbers only grow, and a case's are consecutive."""
        return next((number for (number,) in self._sql("SELECT seq FROM sqlite_sequence WHERE name = 'items'")), 0)

    def insert(self, entry: Entry, parts: Sequence[Items]) -> None:
        first = self.last_item() + 1
        last = first + sum(len(part.descriptors) for part in parts) - 1
        patients = [*Identity(entry.id, entry.patient).patient_names, None, None][:2]
        keys = (entry.id.casefold(), *patients, entry.fingerprint)
        description = _ENTRY.dump_json(entry).decode()
        number = self._sql(
            "INSERT INTO cases VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", (*keys, first, last, description)
        ).lastrowid
        for part in parts:
            boxes: Any = repeat([None] * 4) if part.boxes is None else part.boxes.tolist()
            rows = zip(boxes, part.labels or repeat(None), part.descriptors.astype("<f4", copy=False), strict=False)
            self._connection.executemany(
                "INSERT INTO items VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)",
                ((number, part.level, *box, label, descriptor.tobytes()) for box, label, descriptor in rows),
            )

    def delete(self, case: StoredCase) -> None:
        self._sql("DELETE FROM items WHERE number >= ? AND number < ?", (case.items.start, case.items.stop))
        self._sql("DELETE FROM cases WHERE number = ?", (case.number,))

    def item_numbers(self, level: ItemLevel, within: range | None = None, labelled: bool = False) -> list[int]:
        start, stop = (within.start, within.stop) if within is not None else (0, self.last_item() + 1)
        query = "SELECT number FROM items WHERE level = ? AND number >= ? AND number < ?"
        query += " AND label IS NOT NULL" * labelled + " ORDER BY number"
        return [number for (number,) in self._sql(query, (level, start, stop))]

    def whole_case_items(self) -> list[int]:
        """The item that stands for all of each slide or image, in the order of the cases."""
        query = """SELECT number FROM items WHERE level = 'slide' OR (level = 'region' AND case_number NOT IN
            (SELECT case_number FROM items WHERE level = 'slide')) ORDER BY case_number"""
        return [number for (number,) in self._sql(query)]

    def count_items(self, level: ItemLevel) -> int:
        return self._sql("SELECT count(*) FROM items WHERE level = ?", (level,)).fetchone()[0]

    def own_labels(self, level: ItemLevel) -> list[tuple[int, int, str]]:
        """Item number, case number and label, for each item that has a label of its own."""
        query = "SELECT number, case_number, label FROM items WHERE level = ? AND label IS NOT NULL"
        return self._sql(query, (level,)).fetchall()

    def items(self, numbers: Sequence[int]) -> list[StoredItem]:
        """In the order asked for."""
        query = """SELECT number, case_number, x, y, width, height, label, features
            FROM json_each(?) AS wanted CROSS JOIN items ON items.number = wanted.value ORDER BY wanted.key"""
        return [
            StoredItem(number, case, None if x is None else Box(x, y, width, height), label, features)
            for number, case, x, y, width, height, label, features in self._sql(query, (json.dumps(list(numbers)),))
        ]

    def descriptors(self, items: Sequence[StoredItem]) -> Floats:
        width = self.recipe.width if self.recipe else 0
        return stack_descriptors([np.frombuffer(item.features, "<f4").reshape(-1, width) for item in items])

    def parts_of(self, case: StoredCase) -> list[Items]:
        """A case's items as they were inserted."""
        parts = []
        for level in LEVELS:
            if items := self.items(self.item_numbers(level, case.items)):
                boxes = np.array([item.box for item in items]) if items[0].box else None
                parts.append(Items(level, self.descriptors(items), boxes, [item.label for item in items]))
        return parts

    def level(self, level: ItemLevel) -> tuple[str, str, bytes] | None:
        """The revision that names its index, its card as JSON, and its embedding's weights."""
        return self._sql("SELECT revision, card, weights FROM levels WHERE level = ?", (level,)).fetchone()

    def revisions(self) -> dict[ItemLevel, str]:
        return dict(self._sql("SELECT level, revision FROM levels"))

    def set_level(self, level: ItemLevel, revision: str, card: str, weights: bytes) -> None:
        self._sql("INSERT OR REPLACE INTO levels VALUES (?, ?, ?, ?)", (level, revision, card, weights))

    def drop_level(self, level: ItemLevel) -> None:
        self._sql("DELETE FROM levels WHERE level = ?", (level,))


@contextmanager
def open_store(folder: Path, write: bool = False) -> Iterator[Store]:
    """All that a writer does takes effect at the end of the block, or not at all."""
    path = folder / RECORD_FILE
    missing = InputError(folder, "is not an archive, or nothing has been added to it yet", "Fill it with `index add`")
    if not write and not path.is_file():
        raise missing
    # Write-ahead logging needs to create files even for reading; a read-only copy cannot change anyway.
    mode = "mode=rwc" if os.access(folder, os.W_OK) or Path(f"{path}-wal").exists() else "immutable=1"
    try:
        with closing(
            sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", timeout=30, isolation_level=None, uri=True)
        ) as connection:
            tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
            if tables and not tables >= _TABLES:
                raise InputError(path, "is a database that Histograph did not write", "Give another folder")
            if write:
                for pragma in (
                    "page_size = 16384",
                    "journal_mode = WAL",
                    "synchronous = FULL",
                    "secure_delete = ON",
                    "cache_size = -262144",
                ):
                    connection.execute(f"PRAGMA {pragma}")
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            require_known_format(folder, version, FORMAT_VERSION)
            if version == 0 and not write:
                raise missing
            for statement in _SCHEMA if version == 0 else ():
                connection.execute(statement)
            if write and version < FORMAT_VERSION:  # the tables are the same, but an earlier release may misread a row
                connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            yield Store(folder, connection)
            connection.execute("COMMIT")
    except sqlite3.DatabaseError as error:
        if write and error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            raise not_written(path, error) from error
        raise InputError(path, f"cannot be used ({error})", "Check the disk, or restore it from a copy") from error

"""Each slide's label, patient and site, from the user's table."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from histograph.cohort.classes import class_key
from histograph.cohort.names import patient_in_name
from histograph.cohort.tables import Table, column_key, read_table
from histograph.discovery import slide_id
from histograph.errors import InputError, name_a_few
from histograph.progress import log

_ID_COLUMNS = (
    *("slide_id", "image_id", "slide", "wsi", "filename", "slide_name", "image", "image_name"),
    *("file", "path", "id", "name"),
)
_PATIENT_COLUMNS = ("patient_id", "patient", "case_id", "case", "subject_id", "subject", "participant_id")
_ISUP_COLUMNS = ("isup_grade", "isup", "isup_grade_group", "grade_group")
_GLEASON_COLUMNS = ("gleason_score", "gleason")
_GLEASON_PAIRS = (("gleason_primary", "gleason_secondary"), ("primary_gleason", "secondary_gleason"))
_PLAIN_COLUMNS = ("label", "class", "grade", "diagnosis", "target", "category")


@dataclass(frozen=True)
class Case:
    label: str
    """As spelt; empty if the cell was blank."""
    patient: str | None
    site: str | None = None
    row: int = field(default=0, compare=False)
    """0 if it comes from a file's name or folder rather than from a table."""
    other_columns: dict[str, str] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Matching:
    cases: dict[str, Case]
    """By slide id, for the slides that have a label."""
    without_label: list[str]
    without_file: list[str]

    def log_leftovers(self, fate: str = "have no label and are left out") -> None:
        if self.without_label:
            log.warning(
                "%d slides %s: %s",
                len(self.without_label),
                fate,
                name_a_few(self.without_label),
            )
        if self.without_file:
            log.info(
                "%d rows of the table have no file: %s",
                len(self.without_file),
                name_a_few(self.without_file, 3),
            )


@dataclass(frozen=True)
class Labels:
    path: Path
    column: str
    patient_column: str | None
    zero_is_benign: bool
    cases: dict[str, Case]
    """By slide id as the table spells it, less folder and extension."""

    def match(self, slide_ids: Iterable[str]) -> Matching:
        """Pair slides with rows, whatever the letter case, and list what is left on either side."""
        ids = list(slide_ids)
        by_key = {name.casefold(): case for name, case in self.cases.items()}
        cases = {name: by_key[name.casefold()] for name in ids if name.casefold() in by_key}
        cases = {name: case for name, case in cases.items() if case.label}
        if not cases:
            raise InputError(
                self.path,
                f"gives none of the slides a label: it lists {name_a_few(list(self.cases), 3) or 'nothing'}, "
                f"and the files are {name_a_few(ids, 3)}",
                "Make the ids equal the file names",
            )
        present = {name.casefold() for name in ids}
        return Matching(
            cases,
            [name for name in ids if name not in cases],
            [name for name in self.cases if name.casefold() not in present],
        )


def read_labels(
    path: Path,
    label_column: str | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    slide_ids: Collection[str] = (),
    usual: tuple[str | None, str | None] = (None, None),
) -> Labels:
    """Columns that are not named are recognised by their usual names. Nothing ambiguous is guessed.

    Of several id columns, the one that names most of `slide_ids` is taken. `usual` are a label and a
    patient column to prefer, if the table has them.
    """
    table = read_table(path, _ID_COLUMNS)
    wanted = {name.casefold() for name in slide_ids}
    ids = max(
        (column for name in _ID_COLUMNS if (column := table.find(name)) is not None),
        key=lambda column: len(wanted & {_id_in(cells[column]).casefold() for cells in table.rows.values()}),
    )
    usual_label, usual_patient = (name if name and table.find(name) is not None else None for name in usual)
    patient_column = patient_column or usual_patient
    patients = table.require(patient_column, "--patient-column") if patient_column else _patient_column(table)
    if patients is None and (slides := table.find("slide_id", "slide")) != ids:
        patients = slides  # images cut from one slide belong together
    sites = table.require(site_column, "--site-column") if site_column else None
    labels = _label_columns(table, label_column or usual_label, taken={ids, patients, sites})

    plain = ("", "label", "patient", "patientid")
    others = {i for i, name in enumerate(table.header) if column_key(name) not in plain} - {ids}
    cases: dict[str, tuple[str, Case]] = {}
    for number, cells in table.rows.items():
        name = _id_in(cells[ids])
        if not name:
            continue
        parts = [cells[column] for column in labels]
        label = "+".join(map(class_key, parts)) if len(parts) > 1 else parts[0]
        case = Case(
            label if all(map(class_key, parts)) else "",
            _unless_blank(cells, patients) or patient_in_name(name),
            _unless_blank(cells, sites),
            number,
            {table.header[i]: cell for i, cell in enumerate(cells) if i in others and cell},
        )
        _, first = cases.setdefault(name.casefold(), (name, case))
        if (class_key(first.label), first.patient, first.site) != (
            class_key(case.label),
            case.patient,
            case.site,
        ):
            raise InputError(path, f"rows {first.row} and {number} disagree about slide {name}", "Keep one of them")
    title = " + ".join(table.header[column] for column in labels)
    is_grade = any(word in column_key(title) for word in ("isup", "gleason", "gradegroup"))
    return Labels(path, title, None if patients is None else table.header[patients], is_grade, dict(cases.values()))


def _id_in(cell: str) -> str:
    return slide_id(re.split(r"[\\/]", cell)[-1])


def _unless_blank(cells: list[str], column: int | None) -> str | None:
    return cells[column] if column is not None and class_key(cells[column]) else None


def _patient_column(table: Table) -> int | None:
    """A column that may hold patients is never passed over in silence: the split would leak."""
    column = table.find(*_PATIENT_COLUMNS)
    numbered = re.compile(r"(patient|pat|pt|case|subject)(id|no|nr|num|number|code|name|barcode|identifier)|mrn|pid")
    likely = [i for i, name in enumerate(table.header) if numbered.fullmatch(column_key(name))]
    return column if column is not None or not likely else likely[0]


def _label_columns(table: Table, named: str | None, taken: set[int | None]) -> list[int]:
    pairs = [[table.find(name) for name in pair] for pair in _GLEASON_PAIRS]
    gleason = next(([a, b] for a, b in pairs if a is not None and b is not None), None)
    if named:
        return [table.require(part, "--label-column") for part in (named.split(" + ") if gleason else [named])]
    if (score := table.find(*_GLEASON_COLUMNS)) is not None and gleason is None:
        gleason = [score]
    isup = table.find(*_ISUP_COLUMNS)
    graded = [isup] if isup is not None else gleason
    candidates = [[column] for name in _PLAIN_COLUMNS if (column := table.find(name)) is not None]
    candidates += [graded] if graded else []
    candidates = candidates or [[i] for i, name in enumerate(table.header) if name and i not in taken]
    if len(candidates) != 1:
        names = [table.header[columns[0]] for columns in candidates]
        cause = f"has several columns that could be the label ({name_a_few(names, 8)})" if names else "has no labels"
        raise InputError(table.path, cause, "Name the label's column with --label-column")
    return candidates[0]

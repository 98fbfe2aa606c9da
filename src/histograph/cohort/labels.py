"""Each slide's label, patient and site, from the user's table."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from histograph.cohort.classes import Classes, class_key, find_classes, is_tumour_grade, is_ungraded, stray_label
from histograph.cohort.columns import label_columns
from histograph.cohort.gleason import Ambiguous, GleasonColumn, from_patterns, names_grade_groups
from histograph.cohort.joining import one_table
from histograph.cohort.names import is_normal_sample, patient_in_name
from histograph.cohort.patient_column import patient_column_of, refuse_possible_patients
from histograph.cohort.patients import Identity
from histograph.cohort.tables import column_key, id_in, is_blank
from histograph.discovery import named_paths
from histograph.errors import InputError, name_a_few
from histograph.options import Inputs
from histograph.progress import log

_MOST_NAMED = 20


@dataclass(frozen=True)
class Case:
    label: str
    """As spelt; empty if the cell was blank."""
    patient: str | None
    site: str | None = None
    row: int = field(default=0, compare=False)
    """0 if it comes from a file's name or folder rather than from a table."""
    other_columns: dict[str, str] = field(default_factory=dict, compare=False)
    duplicates: Sequence[str] = ()
    """The ids of the slides that the user lists as of the same tissue."""
    why_unlabelled: str = field(default="the label is blank", compare=False)

    def identity(self, slide_id: str, fingerprints: Sequence[str] = ()) -> Identity:
        return Identity(slide_id, self.patient, fingerprints, self.duplicates)


@dataclass(frozen=True)
class Matching:
    cases: dict[str, Case]
    """By slide id, for the slides that have a label."""
    without_label: dict[str, str]
    """Why, by slide id."""
    without_file: list[str]

    def log_leftovers(self, fate: str = "have no label and are left out") -> None:
        by_reason = defaultdict(list)
        for name, reason in self.without_label.items():
            by_reason[reason].append(name)
        for reason, names in by_reason.items():
            log.warning("%d slides %s, as %s: %s", len(names), fate, reason, name_a_few(names, _MOST_NAMED))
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
        if cases and not any(case.label for case in cases.values()):
            cause = f"column {self.column!r} is blank for all of these slides"
            raise InputError(self.path, cause, "Fill it in, or name another with --label-column")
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
            {
                name: by_key[name.casefold()].why_unlabelled if name.casefold() in by_key else "the table has no row"
                for name in ids
                if name not in cases
            },
            [name for name in self.cases if name.casefold() not in present],
        )


def checked_classes(labels: list[str], table: Labels, order: Sequence[str] | None) -> Classes:
    if order is None and (stray := stray_label(labels)):
        row = next(case.row for case in table.cases.values() if case.label == stray)
        cause = f"row {row} has {stray!r} in column {table.column!r}, which otherwise holds grades"
        raise InputError(table.path, cause, "Correct or empty that cell, or give its place with --class-order")
    classes = find_classes(labels, order, table.zero_is_benign)
    if not 2 <= len(classes.names) <= max(len(labels) // 2, 2):
        raise InputError(
            table.path,
            f"column {table.column!r} gives these {len(labels)} slides {len(classes.names)} class(es) "
            f"({name_a_few(list(classes.names))})",
            "Training needs two or more classes with a few slides each; check --label-column",
        )
    return classes


def read_labels(
    tables: Inputs,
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
    table, ids, from_slide_table = one_table(named_paths(tables), patient_column, slide_ids)
    usual_label, usual_patient = (name if name and table.find(name) is not None else None for name in usual)
    patients = patient_column_of(table, patient_column or usual_patient)
    is_unsettled = patients is None and not patient_column
    if patients is None and (slides := table.find("slide_id", "slide")) != ids:
        patients = slides  # images cut from one slide belong together
    sites = table.require(site_column, "--site-column") if site_column else None
    columns = label_columns(table, label_column or usual_label, taken={ids, patients, sites, *from_slide_table})
    if is_unsettled:
        refuse_possible_patients(table, ids, {ids, patients, sites, *columns})
    title = " + ".join(table.header[column] for column in columns)

    plain = ("", "label", "patient", "patientid")
    others = {i for i, name in enumerate(table.header) if column_key(name) not in plain} - {ids}
    rows = [(number, cells) for number, cells in table.rows if id_in(cells[ids])]
    cases: dict[str, tuple[str, Case]] = {}
    for (number, cells), label in zip(rows, _labels_in(table.path, title, columns, rows), strict=True):
        name = id_in(cells[ids])
        patient, site = _unless_blank(cells, patients) or patient_in_name(name), _unless_blank(cells, sites)
        more = {table.header[i]: cell for i, cell in enumerate(cells) if i in others and cell}
        _, first = cases.setdefault(name.casefold(), (name, Case(label, patient, site, number, more)))
        if (class_key(first.label), first.patient, first.site) != (class_key(label), patient, site):
            raise InputError(
                table.path, f"rows {first.row} and {number} disagree about slide {name}", "Keep one of them"
            )
    is_grade = names_grade_groups(column_key(title)) or "gleason" in column_key(title)
    patient_title = None if patients is None else table.header[patients]
    is_patients_label = bool(from_slide_table) and columns[0] not in from_slide_table
    kept = _without_inherited_labels(dict(cases.values()), is_patients_label, [table.header[i] for i in columns])
    return Labels(table.path, title, patient_title, is_grade or len(columns) > 1, kept)


def _without_inherited_labels(cases: dict[str, Case], is_patients_label: bool, titles: list[str]) -> dict[str, Case]:
    """A table that was joined by patient, here or by the user, gives the tumour's label to normal tissue too."""
    of_tumours = {class_key(case.label) for name, case in cases.items() if is_normal_sample(name) is False}
    return cases | {
        name: replace(
            case,
            label="",
            other_columns={title: cell for title, cell in case.other_columns.items() if title not in titles},
            why_unlabelled="TCGA's sample code says normal tissue, and the label is the tumour's",
        )
        for name, case in cases.items()
        if case.label
        and is_normal_sample(name)
        and (class_key(case.label) in of_tumours or (is_patients_label and is_tumour_grade(case.label)))
    }


def _labels_in(path: Path, title: str, columns: list[int], rows: list[tuple[int, list[str]]]) -> list[str]:
    """Empty where it is blank."""

    def on_each_row(read: Callable[[Any], str], values: Iterable[object]) -> Iterator[str]:
        for (number, _), value in zip(rows, values, strict=True):
            try:
                yield read(value)
            except Ambiguous as doubt:
                raise InputError(path, f"row {number} of column {title!r} {doubt.args[0]}", doubt.args[1]) from None

    if len(columns) > 1:
        spelt = list(on_each_row(from_patterns, ([cells[column] for column in columns] for _, cells in rows)))
    else:
        written = (cells[columns[0]] for _, cells in rows)
        spelt = ["" if is_blank(cell) or is_ungraded(cell) else cell for cell in written]
    return list(on_each_row(GleasonColumn(column_key(title), spelt).read, spelt))


def _unless_blank(cells: list[str], column: int | None) -> str | None:
    return cells[column] if column is not None and not is_blank(cells[column]) else None

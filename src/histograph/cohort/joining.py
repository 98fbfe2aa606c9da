"""One table of slides, from one file or from STAMP's pair: a table of patients and a table of their slides."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from histograph.cohort.classes import class_key
from histograph.cohort.columns import ID_COLUMNS, id_column
from histograph.cohort.patient_column import PATIENT_COLUMNS, names_patients, patient_column_of
from histograph.cohort.tables import Table, column_key, id_in, is_blank, read_table
from histograph.errors import InputError, UsageError


def one_table(paths: list[Path], patient_column: str | None, slide_ids: Collection[str]) -> tuple[Table, int, range]:
    """The table, its id column and, if it is joined from two, the columns that came with the slides."""
    if not 1 <= len(paths) <= 2:
        raise UsageError("--labels takes one table, or a table of patients and a table of their slides.")
    wanted = {name.casefold() for name in slide_ids}
    tables = [_slides_or_patients(path, patient_column) for path in paths]
    *rest, slides = sorted(tables, key=lambda table: id_column(table, wanted)[0])
    if (ids := id_column(slides, wanted)[1]) is None:
        raise InputError(
            slides.path,
            "has no column of slide ids",
            f"Give --labels a second time, with a table of each patient's slides, "
            f"or call that column one of: {', '.join(ID_COLUMNS)}",
        )
    if not rest:
        return slides, ids, range(0)
    joined = _join(slides, rest[0], ids, patient_column)
    return joined, len(joined.header) - 1, range(len(rest[0].header), len(joined.header))


def _slides_or_patients(path: Path, patient_column: str | None) -> Table:
    try:
        return read_table(path, ID_COLUMNS, "slide ids")
    except InputError:
        with suppress(InputError):
            return read_table(path, [patient_column] if patient_column else PATIENT_COLUMNS, "patients", names_patients)
        raise


def _join(slides: Table, clinical: Table, ids: int, patient_column: str | None) -> Table:
    """STAMP's pair: a row for each slide, under the number of its patient's row. The ids come last."""
    ours, theirs = (patient_column_of(table, patient_column) for table in (slides, clinical))
    if ours is None or theirs is None:
        cause = "has no column of patients to join the two tables by"
        raise InputError((slides if ours is None else clinical).path, cause, "Name it with --patient-column")
    rows_of: dict[str, list[tuple[int, list[str]]]] = {}
    for number, cells in clinical.rows:
        rows_of.setdefault(cells[theirs].casefold(), []).append((number, cells))
    rows, first_with = [], dict[str, tuple[int, str]]()
    for own_number, own in slides.rows:
        patient = "" if is_blank(own[ours]) else own[ours].casefold()
        first, other = first_with.setdefault(name := id_in(own[ids]).casefold(), (own_number, patient))
        if name and other != patient:
            raise InputError(slides.path, f"rows {first} and {own_number} give slide {name} two patients", "Keep one")
        found = (patient and rows_of.get(patient)) or [(0, [""] * len(clinical.header))]
        rows += [(number, cells, own) for number, cells in found]

    def adds_nothing(column: int) -> bool:
        """A column that both have is kept twice if they disagree, so that using it is refused."""
        same = [i for i, name in enumerate(clinical.header) if column_key(name) == column_key(slides.header[column])]
        return bool(same) and all(class_key(a[same[0]]) == class_key(b[column]) for number, a, b in rows if number)

    kept = [i for i in range(len(slides.header)) if i not in (ours, ids) and not adds_nothing(i)] + [ids]
    header = clinical.header + [slides.header[i] for i in kept]
    joined = Path(f"{clinical.path} (joined with {slides.path.name})")
    return Table(joined, header, [(number, cells + [own[i] for i in kept]) for number, cells, own in rows])

"""Recognising a label table's columns by their usual names."""

from histograph.cohort.classes import class_key
from histograph.cohort.gleason import PATTERNS
from histograph.cohort.tables import Table, id_in
from histograph.errors import InputError, name_a_few

ID_COLUMNS = (
    *("slide_id", "image_id", "slide", "wsi", "filename", "slide_name", "image", "image_name"),
    *("file", "path", "id", "name"),
)
_ISUP_COLUMNS = ("isup_grade", "isup", "isup_grade_group", "grade_group", "gg", "gleason_grade_group")
_GLEASON_COLUMNS = ("gleason_score", "gleason")
_GLEASON_PAIRS = [
    *((form.format("primary"), form.format("secondary")) for form in ("gleason_{}", "{}_gleason", "{}", "{}_pattern")),
    ("primary_gleason_grade", "secondary_gleason_grade"),
    ("gleason_1", "gleason_2"),
]
_PLAIN_COLUMNS = ("label", "class", "grade", "diagnosis", "target", "category")


def id_column(table: Table, wanted: set[str]) -> tuple[int, int | None]:
    """How many of the `wanted` ids the best of the id columns names, and that column."""
    columns = (column for name in ID_COLUMNS if (column := table.find(name)) is not None)
    counts = {c: len(wanted & {id_in(cells[c]).casefold() for _, cells in table.rows}) for c in columns}
    best = max(counts, key=counts.__getitem__, default=None)
    return (-1, None) if best is None else (counts[best], best)


def label_columns(table: Table, named: str | None, taken: set[int | None]) -> list[int]:
    """One column, or the two of a Gleason score."""
    pairs = [[table.find(name) for name in pair] for pair in _GLEASON_PAIRS]
    gleason = next(([a, b] for a, b in pairs if a is not None and b is not None and _hold_patterns(table, a, b)), None)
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


def _hold_patterns(table: Table, primary: int, secondary: int) -> bool:
    return any({class_key(cells[primary]), class_key(cells[secondary])} <= PATTERNS for _, cells in table.rows)

"""Finding the column that names patients. One that may do so is never passed over, since every split would leak."""

import re
from collections.abc import Collection

from histograph.cohort.names import patient_in_name
from histograph.cohort.tables import Table, column_key, id_in, is_blank
from histograph.errors import InputError

PATIENT_COLUMNS = ("patient_id", "patient", "subject_id", "subject", "participant_id", "case_id", "case")
NO_COLUMN = "none"

_PERSON = "patient|participant|subject|subj|donor|person|individual|case|mrn|medicalrecord|pid|pseudonym"
_NUMBER = "id|uid|uuid|guid|no|nr|num|number|code|name|barcode|identifier|key|ref|hash|index|idx"
_KIND = "anon|anonymous|anonymi[sz]ed|deid|deidentified|pseudo|pseudonymi[sz]ed|hashed|coded|unique|study|submitter"
_WORD = f"(?:{_NUMBER}|{_KIND}|bcr|tcga)"
_NAMES_PATIENTS = re.compile(f"{_WORD}*(?:(?:{_PERSON})s?{_WORD}*|(?:pat|pt){_WORD}+)")
_MAY_NAME_PATIENTS = re.compile(f"{_PERSON}|accession|specimen|sample|block|animal|mouse|(?:id|no|nr|number|code)$")
_SAYS_OTHERWISE = re.compile(
    "site|cent(er|re)|scanner|batch|stain|label|class|grade|gleason|stage|tnm|icd|type|fold|split|date|year"
    "|(?<!im)age|sex|gender|race|weight|height|status|outcome|survival|magnification"
)
_FEWEST_VALUES, _FEWEST_CODES, _MOST_ROWS_A_CODE = 4, 8, 12


def names_patients(title: str) -> bool:
    return bool(_NAMES_PATIENTS.fullmatch(column_key(title)))


def patient_column_of(table: Table, named: str | None) -> int | None:
    """The column `named`, or else the one whose header says that it names patients."""
    if named:
        is_waived = named.casefold() == NO_COLUMN and table.find(named) is None
        return None if is_waived else table.require(named, "--patient-column")
    keys = list(map(column_key, table.header))
    found = [table.find(*PATIENT_COLUMNS), *(i for i, key in enumerate(keys) if names_patients(key))]
    columns = [column for column in dict.fromkeys(found) if column is not None and any(_values(table, column))]
    # One patient may be several cases.
    columns = [column for column in columns if "case" not in keys[column]] or columns
    for other in columns[1:]:
        _require_agreement(table, columns[0], other)
    return next(iter(columns), None)


def refuse_possible_patients(table: Table, ids: int, used: Collection[int | None]) -> None:
    """For a table without a patient column: stop at any other column that could be one under an unusual header."""
    if all(patient_in_name(id_in(cells[ids])) for _, cells in table.rows):
        return
    for column, title in enumerate(table.header):
        key, values = column_key(title), list(filter(None, _values(table, column)))
        distinct = set(values)
        if column in used or _SAYS_OTHERWISE.search(key) or not _FEWEST_VALUES <= len(distinct) < len(values):
            continue
        are_many = len(distinct) >= max(_FEWEST_CODES, len(values) / _MOST_ROWS_A_CODE)
        are_codes = all(re.fullmatch(r"(?=.*\d)(?=.*[^\W\d])[\w/-]+", value) for value in distinct)
        if _MAY_NAME_PATIENTS.search(key) or (are_many and are_codes):
            raise InputError(
                table.path,
                f"column {title!r} may name patients, and several slides share its values",
                f"Give --patient-column {title!r} if it does, or --patient-column {NO_COLUMN} if no column does",
            )


def _values(table: Table, column: int) -> list[str]:
    return ["" if is_blank(cells[column]) else cells[column].casefold() for _, cells in table.rows]


def _require_agreement(table: Table, chosen: int, other: int) -> None:
    first_with: dict[str, tuple[int, str]] = {}
    for (row, _), patient, value in zip(table.rows, _values(table, chosen), _values(table, other), strict=True):
        first, earlier = first_with.setdefault(value, (row, patient))
        if value and first != row and (patient != earlier or not patient):
            raise InputError(
                table.path,
                f"rows {first} and {row} are one patient by column {table.header[other]!r}, "
                f"and not by column {table.header[chosen]!r}",
                "Name the right one with --patient-column",
            )

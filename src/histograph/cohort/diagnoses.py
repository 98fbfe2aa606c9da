"""Each file's diagnosis, from a table or, without one, from its name and folder."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from histograph.cohort.labels import Case, Labels
from histograph.cohort.names import patient_in_name, read_breakhis_name
from histograph.progress import log


def find_diagnoses(files: dict[str, Path], table: Labels | None, known: Collection[str] = ()) -> dict[str, Case]:
    """A case for every file; its label is empty if nothing tells it.

    Folders count as classes if the files lie in several, with more than one file in each on average,
    or if a folder is named as one of the `known` labels. Where labels are known, one folder must be.
    """
    folders = {name: path.absolute().parent.name for name, path in files.items()}
    distinct = set(folders.values())
    are_classes = 2 <= len(distinct) < len(files) and (not known or not distinct.isdisjoint(known))
    if table is not None:
        table.match(files).log_leftovers("have no label")
    rows = {name.casefold(): case for name, case in table.cases.items()} if table else {}

    cases = {}
    for name, folder in folders.items():
        breakhis = read_breakhis_name(name)
        label = breakhis.label if breakhis else folder if are_classes or folder in known else ""
        case = rows.get(name.casefold()) or Case("" if table else label, patient_in_name(name))
        if breakhis:
            named = {"subtype": breakhis.subtype, "magnification": breakhis.magnification}
            case = replace(case, other_columns=named | case.other_columns)
        cases[name] = case
    if table is None and (labels := sorted({case.label for case in cases.values()} - {""})):
        log.info("No table was given, so labels are read from folders and names: %s", ", ".join(labels))
    return cases

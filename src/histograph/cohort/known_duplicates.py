"""The user's list of slides that are of the same tissue."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from histograph.cohort.labels import Case
from histograph.cohort.splits import group_by_shared_keys
from histograph.cohort.tables import id_in, read_grids
from histograph.errors import InputError
from histograph.options import StrPath


def with_known_duplicates(
    cases: dict[str, Case], table: StrPath | None, others: Collection[str] = ()
) -> dict[str, Case]:
    """`others` are further slides that the table may name, such as those of a label table that have no file here."""
    if table is None:
        return cases
    listed = read_known_duplicates(Path(table), [*cases, *others])
    return {name: replace(case, duplicates=listed.get(name.casefold(), ())) for name, case in cases.items()}


def read_known_duplicates(path: Path, slide_ids: Collection[str]) -> dict[str, list[str]]:
    """For each id in the table, in lower case, all the ids that it is paired with or chained to, and itself.

    Ids are in the two columns that name most of `slide_ids`, and in any other that is mostly such.
    A header is not needed.
    """
    wanted = {name.casefold() for name in slide_ids}
    for grid in read_grids(path):
        rows = [[id_in(cell).casefold() for cell in cells] for cells in grid if sum(map(bool, cells)) > 1]
        counts = Counter(column for cells in rows for column, name in enumerate(cells) if name in wanted)
        if rows and not rows[0][0]:  # pandas numbers its rows in a column without a name, and its columns too
            del counts[0], rows[0]
        ranked = [column for column, _ in counts.most_common()]
        if len(ranked) == 1 and {len(cells) for cells in rows} == {2}:  # the others are another cohort's
            ranked = [0, 1]
        if len(ranked) >= 2:
            columns = ranked[:2] + [column for column in ranked[2:] if _is_mostly(wanted, rows, column)]
            pairs = [[cells[c] for c in columns if c < len(cells) and cells[c]] for cells in rows]
            groups = group_by_shared_keys(pairs).tolist()
            members = defaultdict(set)
            for pair, group in zip(pairs, groups, strict=True):
                members[group].update(pair)
            return {name: names for names in map(sorted, members.values()) for name in names}
    raise InputError(path, "has no two columns that name these slides", "Give one pair of slide ids in each row")


def _is_mostly(wanted: set[str], rows: list[list[str]], column: int) -> bool:
    filled = [cells[column] for cells in rows if column < len(cells) and cells[column]]
    return 2 * len(wanted.intersection(filled)) > len(filled)

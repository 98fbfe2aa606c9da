"""The user's list of slides that are of the same tissue."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from histograph.cohort.splits import group_by_shared_keys
from histograph.cohort.tables import id_in, read_grids
from histograph.errors import InputError


def read_known_duplicates(path: Path, slide_ids: Collection[str]) -> dict[str, int]:
    """A group number for each id in the table, in lower case. Chains of pairs are one group.

    Ids are in the two columns that name most of `slide_ids`, and in any other that is mostly such.
    A header is not needed.
    """
    wanted = {name.casefold() for name in slide_ids}
    for grid in read_grids(path):
        rows = [[id_in(cell).casefold() for cell in cells] for cells in grid if sum(map(bool, cells)) > 1]
        counts = Counter(column for cells in rows for column, name in enumerate(cells) if name in wanted)
        if rows and not rows[0][0]:  # pandas numbers its rows in a column without a name, and its columns too
            del counts[0], rows[0]
        if len(counts) >= 2:
            ranked = [column for column, _ in counts.most_common()]
            columns = ranked[:2] + [column for column in ranked[2:] if _is_mostly(wanted, rows, column)]
            pairs = [[cells[c] for c in columns if c < len(cells) and cells[c]] for cells in rows]
            groups = group_by_shared_keys(pairs).tolist()
            return {name: group for pair, group in zip(pairs, groups, strict=True) for name in pair}
    raise InputError(path, "has no two columns that name these slides", "Give one pair of slide ids in each row")


def _is_mostly(wanted: set[str], rows: list[list[str]], column: int) -> bool:
    filled = [cells[column] for cells in rows if column < len(cells) and cells[column]]
    return 2 * len(wanted.intersection(filled)) > len(filled)

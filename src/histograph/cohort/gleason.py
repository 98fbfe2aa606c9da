"""Gleason scores in a label table: reading them, and refusing those that could mean two things."""

import re
from collections.abc import Iterable

from histograph.cohort.classes import class_key, isup_of
from histograph.cohort.tables import is_blank

PATTERNS = frozenset("012345")
_SUM = re.compile(r"(?:gleason|gs)? ?(?:score )?(6|7|8|9|10)(?:\.0)?")
_ONLY_PATTERNS = {"6": "3+3", "10": "5+5"}
_WITH_SUM = re.compile(r"(\d) ?\+ ?(\d) ?= ?(\d+)|(\d+) ?\( ?(\d) ?\+ ?(\d)")
_GRADE_GROUP = re.compile(r"isup|gg|grade group")


class Ambiguous(Exception):
    """The cause and the remedy."""


def names_grade_groups(title_key: str) -> bool:
    return title_key == "gg" or "isup" in title_key or "gradegroup" in title_key


def from_patterns(cells: list[str]) -> str:
    """One label from a primary and a secondary pattern. A word such as `benign` needs no second cell."""
    primary, secondary = keys = ["" if is_blank(cell) else class_key(cell) for cell in cells]
    if primary and not primary[0].isdigit() and secondary in ("", primary):
        return cells[0]
    if odd := [cell for cell, key in zip(cells, keys, strict=True) if key and key not in PATTERNS]:
        raise Ambiguous(f"has {odd[0]!r}, which is no Gleason pattern", "Give 3, 4 or 5, or 0 for benign")
    return "+".join(keys) if all(keys) else ""


class GleasonColumn:
    """What the rest of a column implies for one of its labels."""

    def __init__(self, title_key: str, labels: Iterable[str]) -> None:
        texts = {label.casefold() for label in labels}
        self._has_patterns = any(isup_of(class_key(text)) for text in texts)
        self._has_groups = any(map(_GRADE_GROUP.match, texts)) or names_grade_groups(title_key)
        named = "gleason" in title_key or title_key == "gs" or any(t.startswith(("gleason", "gs")) for t in texts)
        self._has_scores = self._has_patterns or named

    def read(self, label: str) -> str:
        text = label.casefold()
        if found := _WITH_SUM.search(text):
            *patterns, total = found.group(1, 2, 3) if found[1] else found.group(5, 6, 4)
            if sum(map(int, patterns)) != int(total):
                raise Ambiguous(f"has {label!r}, whose patterns do not add up", "Correct that cell")
        if self._has_scores and (found := _SUM.fullmatch(text)):
            if found[1] == "7" or (self._has_patterns and found[1] not in _ONLY_PATTERNS):
                raise Ambiguous(
                    f"has a bare Gleason {found[1]}, which does not tell its patterns",
                    "Write them, as in 3+4 or 4+3. To train on the sums, give plain numbers in a column called label",
                )
            label = _ONLY_PATTERNS[found[1]] if self._has_patterns else label
        if self._has_patterns and not self._has_groups and class_key(label) in PATTERNS - {"0"}:
            raise Ambiguous(f"has {label!r} among Gleason scores", "Write both patterns, or call the column isup_grade")
        group = isup_of(class_key(label))
        return f"ISUP {group}" if group and self._has_groups else label

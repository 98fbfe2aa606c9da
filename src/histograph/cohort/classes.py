"""What a label means: which spellings are one class, whether classes have an order, and which are benign."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from histograph.errors import UsageError, name_a_few

_BLANK = {"", "na", "n/a", "#n/a", "nan", "null", "-", "–", "—", "?"}
_BENIGN = {"benign", "normal", "negative", "0+0", "no tumor", "no tumour", "non-cancer", "normal_tissue"}
_NO_CANCER = {"0", "0+0", "negative"}
_NUMBER = re.compile(
    r"(?:(?:isup|gg|grade group|grade|group|pattern|gleason|g)[ _-]*)*(-?\d+(?:[.,]\d+)?(?:e[+-]\d\d?)?)\+?"
)
_GLEASON = re.compile(r"(?:gleason|gs)? ?(?:\d+ ?\( ?)?([0-5])(?:\.0)? ?\+ ?([0-5])(?:\.0)?(?: ?\)| ?= ?\d+)?")
_ROMAN = re.compile(r"(?:(?:isup|gg|grade group|grade)[ _-]*)+(i|ii|iii|iv|v)")
_UNGRADED = re.compile(r"(?:isup|gg|grade group|grade|gleason|g)[ _-]*x")
_GRADE_WORD = re.compile(r"(low|intermediate|high)[ _-]grade")


def isup_of(key: str) -> int | None:
    """The grade group of a Gleason score of cancer, such as `3+4`."""
    if not (found := re.fullmatch(r"([1-5])\+([1-5])", key)):
        return None
    total = int(found[1]) + int(found[2])
    return 1 if total < 7 else 2 + (int(found[1]) > 3) if total == 7 else min(total - 4, 5)


@functools.lru_cache(4096)
def class_key(label: str) -> str:
    """The same for every spelling of a class: `2`, `2.0` and `GG2`; `3+4` and `3 + 4 = 7`. Empty if blank."""
    text = " ".join(label.casefold().split())
    if text in _BLANK:
        return ""
    if gleason := _GLEASON.fullmatch(text):
        return f"{gleason[1]}+{gleason[2]}"
    if roman := _ROMAN.fullmatch(text):
        return str(("i", "ii", "iii", "iv", "v").index(roman[1]) + 1)
    if number := _NUMBER.fullmatch(text):
        return f"{float(number[1].replace(',', '.')):.12g}"
    return text


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    """As the labels were spelt; from lowest to highest if `ordered`."""
    ordered: bool
    benign: tuple[str, ...] = ()

    @property
    def are_grades(self) -> bool:
        """With two classes, order changes nothing."""
        return self.ordered and len(self.names) > 2

    @property
    def benign_indices(self) -> tuple[int, ...]:
        return tuple(map(self.names.index, self.benign))

    def index(self, label: str) -> int | None:
        keys = [class_key(name) for name in self.names]
        key = class_key(label)
        if key not in keys and {"1", "2"} <= set(keys) and isup_of(key):  # grade groups take a Gleason score too
            key = str(isup_of(key))
        if key in keys:
            return keys.index(key)
        same = (index for index in self.benign_indices if key in _NO_CANCER and keys[index] in _NO_CANCER)
        return next(same, None) if self.ordered else None


def find_classes(labels: Iterable[str], order: Sequence[str] | None = None, zero_is_benign: bool = False) -> Classes:
    """Classes are ordered only if they are numbers or grades, or `order` says so."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label in labels:
        spellings[class_key(label)][label] += 1
    zero_is_benign |= any(label.casefold().startswith(("isup", "gg")) for label in spellings.get("0", ()))
    benign = [key for key in spellings if key in _BENIGN or (key == "0" and zero_is_benign)]
    ranks = {key: _rank(key) for key in spellings if key not in benign}
    kinds = {rank[0] if rank else None for rank in ranks.values()}
    ordered = len(kinds) == 1 and None not in kinds

    if order is not None:
        keys = [class_key(name) for name in order]
        if left_out := [spellings[key].most_common(1)[0][0] for key in spellings if key not in keys]:
            raise UsageError(f"--class-order leaves out {name_a_few(left_out)}. List every class once.")
        if len(set(keys)) < len(keys):
            raise UsageError("--class-order names a class twice. List every class once.")
        keys, ordered = [key for key in keys if key in spellings], True
    elif ordered:
        synonyms = [key for key in benign if key in _NO_CANCER]
        for other in synonyms[1:]:  # PANDA's two centres write `0+0` and `negative`
            spellings[synonyms[0]] += spellings.pop(other)
        benign = sorted((key for key in benign if key in spellings), key=lambda key: (key == "benign", key))
        keys = benign + sorted(ranks, key=lambda key: ranks[key] or ())
    else:
        keys = sorted(spellings)
    name = {key: min(spellings[key], key=lambda text: (-spellings[key][text], len(text), text)) for key in keys}
    return Classes(tuple(name.values()), ordered, tuple(name[key] for key in keys if key in benign))


def is_ungraded(label: str) -> bool:
    """`GX` is the registries' code for a grade that cannot be assessed."""
    return bool(_UNGRADED.fullmatch(label.casefold()))


def is_tumour_grade(label: str) -> bool:
    return class_key(label) not in _NO_CANCER and _rank(class_key(label)) is not None


def stray_label(labels: Sequence[str]) -> str | None:
    """The first label that is not on the scale of the grades around it. It would cost the classes their order."""
    counts = Counter(key for key in map(class_key, labels) if key not in _BENIGN)
    scales = {key: rank[0] for key in counts if (rank := _rank(key))}
    if not scales:
        return None
    scale, grades = Counter(scales.values()).most_common(1)[0]
    odd = {key for key in counts if scales.get(key) != scale}
    if grades < 2 or (grades == 2 and 2 * sum(counts[key] for key in odd) > len(labels)):
        return None
    return next((label for label in labels if class_key(label) in odd), None)


def _rank(key: str) -> tuple[str, float, float] | None:
    """The kind of scale, and the place on it."""
    if gleason := _GLEASON.fullmatch(key):
        primary, secondary = int(gleason[1]), int(gleason[2])
        return "gleason", primary + secondary, primary
    if word := _GRADE_WORD.fullmatch(key):
        return "word", ("low", "intermediate", "high").index(word[1]), 0
    return ("number", float(key), 0) if _NUMBER.fullmatch(key) else None

"""What `inspect` found, for people."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from histograph.cli.columns import columns
from histograph.errors import name_a_few

if TYPE_CHECKING:
    from histograph.workflows.inspection import Inspection, Labelling


def inspection(result: Inspection) -> Iterator[str]:
    yield from columns([(title, text) for title, text in _findings(result) if text])


def _findings(result: Inspection) -> Iterator[tuple[str, str]]:
    from histograph.progress import spelt_duration

    files = result.files
    size = _size(sum(each.size_bytes for each in files))
    yield "files", f"{len(files)} usable, of {size}; {len(result.failures)} problems"
    yield "formats", _counts(Counter(each.format for each in files).most_common())
    scales = Counter(f"{each.slide_mpp:.2f}" if each.slide_mpp else "unknown" for each in files)
    yield "µm/px", _counts(sorted(scales.items()))
    yield "tiles a slide", _spread([each.tiles for each in files if each.tiles], ".0f")
    yield "tissue, mm²", _spread([each.tissue_mm2 for each in files if each.tissue_mm2], ".3g")
    yield "likely duplicates", _groups(result.duplicates) or "none found"
    if passed_over := sum(each.tiles is None for each in files):
        yield "", f"{passed_over} slides were checked for exact copies only; raise --sample, or inspect their features"
    if result.labelling:
        yield from _labelling(result.labelling)
    if expected := result.expected:
        needs = f"{spelt_duration(expected.seconds)} on this machine, and {_size(expected.disk_bytes)} of disk"
        yield "extraction", f"about {expected.tiles} tiles, {needs}"


def _labelling(found: Labelling) -> Iterator[tuple[str, str]]:
    yield "labels", f"column {found.column}: {_counts(list(found.counts.items()))}"
    yield "patients", f"{found.patients}; {found.without_patient} slides have no patient id"
    for title, names in (("without a label", found.without_label), ("without a file", found.without_file)):
        yield title, f"{len(names)}: {name_a_few(names)}" if names else ""
    yield "of them, labelled apart", _groups(found.duplicates_that_disagree)


def _counts(counts: list[tuple[str, int]]) -> str:
    return name_a_few([f"{name} ({count})" for name, count in counts], 12)


def _groups(groups: list[list[str]]) -> str:
    return f"{len(groups)}: {name_a_few([' = '.join(group) for group in groups])}" if groups else ""


def _spread(values: Sequence[float], form: str) -> str:
    if not values:
        return ""
    least, median, most = (format(pick(values), form) for pick in (min, statistics.median, max))
    return f"{least} to {most}, median {median}, in {len(values)} files"


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"

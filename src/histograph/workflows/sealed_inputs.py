"""Refusing inputs that do not verify."""

import logging
from collections.abc import Iterable
from pathlib import Path

from histograph.errors import Failure, InputError, name_a_few, printable
from histograph.features.other_tools import clam_patches_of
from histograph.options import StrPath
from histograph.robustness.seal_trust import Trust
from histograph.robustness.seals import in_full
from histograph.slides.opening import folder_of_parts, slide_files
from histograph.workflows.sealing import as_failures, verify

log = logging.getLogger(__name__)


def require_sealed(key: StrPath, paths: Iterable[StrPath | None]) -> None:
    unnamed = []
    for path in filter(None, paths):
        found = verify(path, key=key)
        if found.name is None:
            unnamed.append(printable(path))
        if failures := found.failures:
            first, more = failures[0], f", and {len(failures) - 1} more files do not verify" * (len(failures) > 1)
            raise InputError(first.source, first.cause + more, first.remedy)
    _warn_of(unnamed)


def keep_sealed(key: StrPath, named: Iterable[Path], files: dict[str, Path]) -> tuple[dict[str, Path], list[Failure]]:
    """The slides all of whose files verify, and a failure for each file under `named` that does not."""
    trust, failures, checked, unnamed = Trust.of(Path(key)), dict[str, Failure](), set[Path](), []
    parts = {
        name: [in_full(part) for part in filter(None, [*slide_files(path), clam_patches_of(path)])]
        for name, path in files.items()
    }
    for path in [*map(in_full, named), *(part for own in parts.values() for part in own)]:
        if checked.isdisjoint([path, *path.parents]):
            try:
                seal = trust.seal_over(path)
                failures |= {each.source: each for each in as_failures(seal.check(path)[1])}
                if seal.name is None:
                    unnamed.append(printable(path))
                checked.add(path)
            except InputError as error:
                failures[str(path)] = error.as_failure()
    for name, path in files.items():
        if (folder := folder_of_parts(path)) is not None:
            try:
                if missing := trust.seal_over(folder).missing(folder):
                    raise InputError(
                        path, f"{missing[0]} may be a part of it, and is missing", "Restore the sealed files"
                    )
            except InputError as error:
                failures[str(parts[name][0])] = error.as_failure()
    kept = {name: files[name] for name, own in parts.items() if failures.keys().isdisjoint(map(str, own))}
    _warn_of(unnamed)
    return kept, list(dict.fromkeys(failures.values()))  # a refused seal is named once, not for each slide under it


def _warn_of(unnamed: list[str]) -> None:
    if unnamed:
        log.warning("%s: a version 1 seal names nothing, so a swap would go unseen. Seal again", name_a_few(unnamed))

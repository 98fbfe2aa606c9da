"""Refusing inputs that do not verify."""

from collections.abc import Iterable
from pathlib import Path

from histograph.errors import Failure, InputError
from histograph.features.other_tools import clam_patches_of
from histograph.options import StrPath
from histograph.robustness.keys import read_public_key
from histograph.robustness.seals import Seal, in_full
from histograph.slides.opening import folder_of_parts, slide_files
from histograph.workflows.sealing import as_failures, verify


def require_sealed(key: StrPath, paths: Iterable[StrPath | None]) -> None:
    for path in filter(None, paths):
        if failures := verify(path, key=key).failures:
            first, more = failures[0], f", and {len(failures) - 1} more files do not verify" * (len(failures) > 1)
            raise InputError(first.source, first.cause + more, first.remedy)


def keep_sealed(key: StrPath, named: Iterable[Path], files: dict[str, Path]) -> tuple[dict[str, Path], list[Failure]]:
    """The slides all of whose files verify, and a failure for each file under `named` that does not."""
    public, failures, checked = read_public_key(Path(key)), dict[str, Failure](), set[Path]()
    parts = {
        name: [in_full(part) for part in filter(None, [*slide_files(path), clam_patches_of(path)])]
        for name, path in files.items()
    }
    for path in [*map(in_full, named), *(part for own in parts.values() for part in own)]:
        if checked.isdisjoint([path, *path.parents]):
            try:
                failures |= {each.source: each for each in as_failures(Seal.over(path, public).check(path)[1])}
                checked.add(path)
            except InputError as error:
                failures[str(path)] = error.as_failure()
    for name, path in files.items():
        if (folder := folder_of_parts(path)) is not None:
            try:
                if missing := Seal.over(folder, public).missing(folder):
                    raise InputError(
                        path, f"{missing[0]} may be a part of it, and is missing", "Restore the sealed files"
                    )
            except InputError as error:
                failures[str(parts[name][0])] = error.as_failure()
    kept = {name: files[name] for name, own in parts.items() if failures.keys().isdisjoint(map(str, own))}
    return kept, list(failures.values())

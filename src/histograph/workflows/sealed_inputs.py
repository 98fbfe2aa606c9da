"""Refusing inputs that do not verify."""

from collections.abc import Iterable
from pathlib import Path

from histograph.errors import Failure, InputError
from histograph.options import StrPath
from histograph.robustness.keys import read_public_key
from histograph.robustness.seals import Seal, in_full
from histograph.slides.opening import slide_files
from histograph.workflows.sealing import as_failures, verify


def require_sealed(key: StrPath, paths: Iterable[StrPath | None]) -> None:
    for path in filter(None, paths):
        if failures := verify(path, key=key).failures:
            first, more = failures[0], f", and {len(failures) - 1} more files do not verify" * (len(failures) > 1)
            raise InputError(first.source, first.cause + more, first.remedy)


def keep_sealed(key: StrPath, named: Iterable[Path], files: dict[str, Path]) -> tuple[dict[str, Path], list[Failure]]:
    """The slides all of whose files verify, and a failure for each file under `named` that does not."""
    public, failures = read_public_key(Path(key)), dict[str, Failure]()
    checked: set[Path] = set()
    parts = {name: [in_full(part) for part in slide_files(path)] for name, path in files.items()}
    # A slide of several files has parts that lie beside the one that was named.
    for path in [*(in_full(path) for path in named), *(part for own in parts.values() for part in own)]:
        if not checked.isdisjoint([path, *path.parents]):
            continue
        try:
            seal = Seal.over(path, public)
        except InputError as error:
            failures[str(path)] = error.as_failure()
        else:
            failures |= {failure.source: failure for failure in as_failures(seal.check(path)[1])}
            checked.add(path)
    kept = {name: files[name] for name, own in parts.items() if failures.keys().isdisjoint(map(str, own))}
    return kept, list(failures.values())

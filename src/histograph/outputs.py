"""The one owner of what commands write. It replaces or deletes only what the same command wrote, and never an input.

Feature files, archives and seals say themselves that they are ours. Every other file gets a receipt: an empty file
named by the hash of its name and content. Receipts need no lock, so workers can write them.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from histograph.errors import InputError
from histograph.options import StrPath
from histograph.storage import GENERATED_MARKER, OWN_FOLDER, atomic_path, hash_file, hash_values, not_ours, writing


@dataclass(frozen=True)
class OutputFolder:
    path: Path
    owner: str
    """The kind of result. Commands that share one may replace each other's files."""
    inputs: frozenset[str] = frozenset()

    @classmethod
    def of(cls, path: StrPath, owner: str, inputs: Iterable[StrPath | None] = ()) -> Self:
        return cls(Path(path), owner, frozenset(os.path.realpath(each) for each in inputs if each))

    def check(self, *names: str) -> None:
        """Refuse unless each of these files may be written. Call it before the work, so that none is wasted."""
        for name in names:
            path = self.path / name
            if blocking := next((p for p in path.parents if os.path.lexists(p) and not p.is_dir()), None):
                raise InputError(blocking, "is not a folder, so nothing can be written in it", "Write somewhere else")
            if os.path.lexists(path):
                if os.path.realpath(path) in self.inputs:
                    raise InputError(path, "is an input, and would be overwritten", "Write somewhere else")
                if self._receipt_of(name) is None:
                    raise not_ours(path)

    def check_generated(self, *names: str) -> None:
        for name in names:
            self.check(f"{name}/.{self.owner}")
            require_generated(self.path / name)

    @contextmanager
    def file(self, name: str, generated: bool = False) -> Iterator[Path]:
        """A place to write to, which becomes `name` if the block ends well.

        `generated` marks its subfolder as one that searches for inputs pass over, as pictures need.
        """
        self.check(name)
        earlier, path = self._receipt_of(name), self.path / name
        if generated:
            generated_folder(path.parent)
        receipts: list[Path] = []
        with atomic_path(path, lambda partial: receipts.append(self._sign(name, partial))) as partial:
            yield partial
        if earlier and earlier not in receipts:
            earlier.unlink(missing_ok=True)

    def write(self, name: str, content: bytes, generated: bool = False) -> None:
        with self.file(name, generated) as path:
            path.write_bytes(content)

    def remove(self, *names: str) -> None:
        """Those that `check` would let be replaced. Any other stays."""
        for name in names:
            if os.path.realpath(self.path / name) not in self.inputs and (receipt := self._receipt_of(name)):
                (self.path / name).unlink()
                receipt.unlink()

    def matching(self, *patterns: str) -> list[str]:
        return sorted(path.relative_to(self.path).as_posix() for each in patterns for path in self.path.glob(each))

    def adopt(self, *patterns: str) -> None:
        """For a folder that is known to be ours and has no receipts, as release 0.3 wrote none."""
        if not self._receipts.exists():
            with writing(self.path):
                (staged := self.working("adopted")).mkdir(parents=True, exist_ok=True)
                for name in self.matching(*patterns):
                    if (self.path / name).is_file():
                        (staged / self._receipt_for(name, self.path / name).name).touch()
                staged.rename(self._receipts)

    def holds_other_results(self) -> bool:
        """Whether another kind of command has written here."""
        return any(each != self._receipts and any(each.iterdir()) for each in self.working("").glob("written-by-*"))

    def working(self, name: str) -> Path:
        """A place for what only Histograph reads."""
        return self.path / OWN_FOLDER / name

    @property
    def _receipts(self) -> Path:
        return self.working(f"written-by-{self.owner}")

    def _receipt_for(self, name: str, content: Path) -> Path:
        return self._receipts / hash_values(name, hash_file(content))[:32]

    def _receipt_of(self, name: str) -> Path | None:
        path = self.path / name
        with suppress(OSError):
            if path.is_file() and not path.is_symlink() and self._receipts.exists():
                return receipt if (receipt := self._receipt_for(name, path)).exists() else None
        return None

    def _sign(self, name: str, content: Path) -> Path:
        self._receipts.mkdir(parents=True, exist_ok=True)
        (receipt := self._receipt_for(name, content)).touch()
        return receipt


@dataclass(frozen=True)
class OutputFile:
    """A single result, under the name that the user gives it. It is checked at once."""

    folder: OutputFolder
    name: str

    @classmethod
    def of(cls, path: StrPath, owner: str, inputs: Iterable[StrPath | None]) -> Self:
        path = Path(path).absolute()
        (folder := OutputFolder.of(path.parent, owner, inputs)).check(path.name)
        return cls(folder, path.name)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        with self.folder.file(self.name) as path:
            yield path


def is_generated(folder: Path) -> bool:
    return (folder / GENERATED_MARKER).exists()


def holds_files(folder: Path) -> bool:
    return os.path.lexists(folder) and (not folder.is_dir() or any(file.name[0] != "." for file in folder.iterdir()))


def require_generated(folder: Path) -> None:
    """Marking a folder of the user's would hide their slides from later commands."""
    # The marker is looked for again after the listing, since another worker may be writing both.
    if not is_generated(folder) and holds_files(folder) and not is_generated(folder):
        raise InputError(folder, "holds files that Histograph did not write, and could overwrite", "Give another --out")


def generated_folder(folder: Path) -> Path:
    """Create a folder that later searches for inputs pass over."""
    require_generated(folder)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / GENERATED_MARKER).touch()
    return folder

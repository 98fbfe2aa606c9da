"""Writing files so that nothing half-written is ever seen, and naming things by their content."""

import fnmatch
import functools
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from histograph.errors import InputError, OutputError

LOCK_FILE = ".lock"
GENERATED_MARKER = ".histograph-generated"
"""A folder with this file holds our own pictures or working files, which are not inputs."""
OWN_FOLDER = ".histograph"
"""Inside an output folder. It holds working files and records, and nothing of the user's."""
_PARTIAL = ".partial"


@contextmanager
def atomic_path(path: Path, before_renaming: Callable[[Path], object] | None = None) -> Iterator[Path]:
    """Yield a hidden sibling to write to. It becomes `path` only if the block ends well."""
    partial = _partial_in(path.parent)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            if before_renaming:
                before_renaming(partial)
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` if the disk refuses, as a full one does."""
    try:
        yield
    except OSError as error:
        raise not_written(path, os.strerror(error.errno) if error.errno else error) from error


def not_written(path: Path, cause: object) -> OutputError:
    return OutputError(f"{path}: cannot be written ({cause}). Free some space or check the folder, and run this again.")


def not_ours(path: Path) -> InputError:
    cause = "would be overwritten, and this command did not write it, or it has been changed since, or is release 0.3's"
    return InputError(path, cause, "Write somewhere else, or move it away with the rest of those results")


def _partial_in(folder: Path) -> Path:
    return folder / f".{uuid.uuid4().hex}{_PARTIAL}"


@contextmanager
def beacon_in(folder: Path) -> Iterator[Path]:
    """A file that lasts as long as the block, in an `exclusive_folder`. Workers that see it share the folder."""
    beacon = _partial_in(folder)
    beacon.touch()
    try:
        yield beacon
    finally:
        _sweep(folder)  # also what workers that were killed left behind


def _sweep(folder: Path) -> None:
    """Also our own subfolders, unless one has a lock and so is another run's."""
    for place, subfolders, names in os.walk(folder):
        subfolders[:] = [
            name
            for name in subfolders
            if OWN_FOLDER in Path(place, name).relative_to(folder).parts
            or (Path(place, name, GENERATED_MARKER).exists() and not Path(place, name, LOCK_FILE).exists())
        ]
        for name in fnmatch.filter(names, f".{'[0-9a-f]' * 32}{_PARTIAL}"):
            Path(place, name).unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


@contextmanager
def exclusive_folder(folder: Path) -> Iterator[None]:
    """Create an output folder, keep other runs out of it, and sweep up after a killed one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(folder / LOCK_FILE) and (folder / LOCK_FILE).lstat().st_size:  # locking would empty it
            raise not_ours(folder / LOCK_FILE)
        lock = FileLock(folder / LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise InputError(
            folder, "another run is writing to this folder", "Wait for it, or give another --out"
        ) from None
    except OSError as error:
        raise InputError(
            folder, f"cannot be used as a folder to write to ({error.strerror})", "Give another --out"
        ) from error
    with lock:
        _sweep(folder)
        yield


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """An empty place for working files inside an `exclusive_folder`. What a killed run left there goes too."""
    scratch = folder / OWN_FOLDER / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def cache_folder() -> Path:
    """Where compiled encoders are kept. Everything in it can be rebuilt."""
    return Path(os.environ.get("HISTOGRAPH_CACHE") or platformdirs.user_cache_path("histograph"))


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp_of_file(path: Path) -> tuple[int, int, int, int]:
    """While it stands, the content need not be hashed again."""
    found = path.stat()
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino


def remembered_hash(path: Path) -> str:
    """For large files that are asked about again and again, such as weights and the viewer's slides."""
    return _hash_at(path.absolute(), stamp_of_file(path))


@functools.lru_cache(1024)
def _hash_at(path: Path, stamp: object) -> str:
    return hash_file(path)


def hash_values(*values: object) -> str:
    """SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()

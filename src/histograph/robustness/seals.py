"""A signed list of files and their hashes, with the name of the folder or file that it is for.

A seal is one line with the signature in hexadecimal, followed by the JSON that it signs. It names no key:
only the one that the reader brings is trusted.
"""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Literal, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from histograph.errors import InputError, UsageError, require_known_format
from histograph.storage import LOCK_FILE, hash_file, write_bytes

FORMAT_VERSION = 2
SEAL_FILE = "histograph.seal"
_CONTEXT = b"Histograph seal\n"  # so that nothing else signed with this key can pass for a seal
_SIGNATURE_LINE = re.compile(rb"[0-9a-f]{128}\n")
_SIGNATURE_LINE_BYTES = 129

Fault = Literal["changed", "missing", "added"]


def in_full(path: Path) -> Path:
    """Links are left as they are: a linked file is sealed where the link lies. Only a step up needs them resolved."""
    parts = path.absolute().parts
    last_up = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=1)
    return Path(*parts[:last_up]).resolve().joinpath(*parts[last_up:])


def seal_file(path: Path) -> Path:
    """Inside a folder, or beside a file."""
    return path / SEAL_FILE if path.is_dir() else path.with_name(f"{path.name}.seal")


def parts_of(name: str) -> tuple[str, ...]:
    """File systems differ in how they spell accents."""
    return PurePosixPath(unicodedata.normalize("NFC", name)).parts


def ends_in(path: Path, name: str) -> bool:
    """Whether `name` is the last part of `path`, or its last few, but never all of an absolute path."""
    own, wanted = parts_of(path.as_posix()), parts_of(name)
    return 0 < len(wanted) < len(own) and own[-len(wanted) :] == wanted


def write_seal(path: Path, key: Ed25519PrivateKey, name: str | None = None) -> Seal:
    """Without a `name`, that of the seal which it replaces is kept if it still fits. Otherwise it is the path's own."""
    file = seal_file(path)
    if file.name == SEAL_FILE and path.is_file():
        raise InputError(path, f"would take {SEAL_FILE}, its folder's seal, for its own", "Seal the folder instead")
    if name is not None and not ends_in(path, name):
        example = path.relative_to(path.parent.parent).as_posix()
        raise UsageError(f"--name is {name!r}. Give the last parts of the path that is sealed, such as {example!r}.")
    replaced = _seal_to_replace(file)
    if name is None and replaced and replaced.is_signed_by(key.public_key()) and ends_in(path, replaced.name or ""):
        name = replaced.name
    names = sorted(_names(path, file))
    hashes = dict(zip(names, _hashes(file.parent / each for each in names), strict=True))
    if unreadable := [each for each, digest in hashes.items() if digest is None]:
        raise InputError(file.parent / unreadable[0], "cannot be read, so it cannot be sealed", "Mend or remove it")
    if not names:
        raise InputError(path, "holds no files", "Give the folder or file to seal")
    signed = {
        "format_version": FORMAT_VERSION,
        "name": PurePosixPath(name or path.name).as_posix(),
        "sealed_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "sha256": hashes,
    }
    content = json.dumps(signed, indent=0).encode()
    stored = key.sign(_CONTEXT + content).hex().encode() + b"\n" + content
    write_bytes(file, stored)
    return Seal.parse(file, stored)


def _seal_to_replace(file: Path) -> Seal | None:
    if not os.path.lexists(file):
        return None
    remedy = "Move it away or, if you do not need it, delete it; then seal again"
    if file.is_symlink():
        raise InputError(file, "is a link, and sealing would replace it", remedy)
    try:
        return Seal.parse(file, _stored(file))
    except InputError as error:
        raise InputError(file, f"{error.cause}, and sealing would replace it", remedy) from None


def _stored(file: Path) -> bytes:
    """Empty unless it starts as a seal does: another file of that name may be huge, or a pipe."""
    if not file.is_file():
        return b""
    with file.open("rb") as opened:
        line = opened.read(_SIGNATURE_LINE_BYTES)
        return line + opened.read() if _SIGNATURE_LINE.fullmatch(line) else b""


def _is_signed(stored: bytes, key: Ed25519PublicKey) -> bool:
    line, _, content = stored.partition(b"\n")
    try:
        key.verify(bytes.fromhex(line.decode()), _CONTEXT + content)
    except InvalidSignature:
        return False
    return True


def _sealed_place(file: Path) -> Path:
    return file.parent if file.name == SEAL_FILE else file.with_name(file.name.removesuffix(".seal"))


@dataclass(frozen=True)
class Seal:
    file: Path
    name: str | None
    """The last part or parts of the path that it was made for. None in version 1."""
    sealed_at: str
    sha256: dict[str, str]
    stored: bytes

    @classmethod
    def read(cls, file: Path, key: Ed25519PublicKey) -> Self | None:
        """None unless `key` signed it. Until then nothing in it is parsed."""
        stored = _stored(file)
        return cls.parse(file, stored) if _is_signed(stored, key) else None

    @classmethod
    def parse(cls, file: Path, stored: bytes) -> Self:
        """It does not check the signature."""
        try:
            signed = json.loads(stored.partition(b"\n")[2])
            require_known_format(file, signed["format_version"], FORMAT_VERSION)
            is_named, sealed_at, sha256 = signed["format_version"] != 1, signed["sealed_at"], signed["sha256"]
            name = signed["name"] if is_named else ""
            os.fsencode("".join([name, sealed_at, *sha256, *sha256.values()]))  # all is text that a path can hold
        except ValueError, TypeError, KeyError, AttributeError, RecursionError:
            raise InputError(
                file, "is not a Histograph seal, or is a damaged one", "Restore it, or delete it and seal again"
            ) from None
        if is_named and file.name != SEAL_FILE and len(sha256) == 1:
            # `name` says which file it is for, so one that was renamed can still be checked.
            sha256 = dict.fromkeys([_sealed_place(file).name], *sha256.values())
        return cls(file, name if is_named else None, sealed_at, sha256, stored)

    @property
    def place(self) -> Path:
        """The folder that it lies in, or the file that it lies beside."""
        return _sealed_place(self.file)

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of the seal's own file."""
        return hashlib.sha256(self.stored).hexdigest()

    def is_signed_by(self, key: Ed25519PublicKey) -> bool:
        return _is_signed(self.stored, key)

    def check(self, path: Path) -> tuple[int, dict[Path, Fault]]:
        """How many files at or under `path` are intact, and what is wrong with the others."""
        root, path = self.file.parent, in_full(path)
        sealed, present = self._sealed_under(path), set(_names(path, self.file))
        both = sorted(sealed & present)
        changed = [
            name
            for name, digest in zip(both, _hashes(root / name for name in both), strict=True)
            if digest != self.sha256[name]
        ]
        faults: dict[Fault, Iterable[str]] = {
            "changed": changed,
            "missing": sealed - present,
            "added": present - sealed,
        }
        return len(both) - len(changed), {
            root / name: fault for fault, names in faults.items() for name in sorted(names)
        }

    def missing(self, folder: Path) -> list[Path]:
        files = (self.file.parent / name for name in sorted(self._sealed_under(in_full(folder))))
        return [file for file in files if not file.exists()]

    def hashes_under(self, path: Path) -> dict[str, str]:
        """By the path from `path`, which is `.` for a file. Two seals of the same files give the same."""
        start = len(path.relative_to(self.file.parent).parts)
        return {"/".join(name.split("/")[start:]) or ".": self.sha256[name] for name in self._sealed_under(path)}

    def _sealed_under(self, path: Path) -> set[str]:
        own = path.relative_to(self.file.parent).as_posix()
        return {name for name in self.sha256 if own in (".", name) or name.startswith(f"{own}/")}


def _names(path: Path, seal: Path) -> Iterator[str]:
    """Hidden files too, since they can steer a run. Only the seal itself and empty lock files are left out."""
    for file in _files(path):
        is_lock = file.name == LOCK_FILE and file.is_file() and not file.stat().st_size
        if file != seal and not is_lock:
            yield file.relative_to(seal.parent).as_posix()


def _files(top: Path) -> Iterator[Path]:
    waiting: list[tuple[Path, tuple[Path, ...]]] = [(top, ())]  # not recursion, which deep folders would exhaust
    while waiting:
        path, above = waiting.pop()
        if not path.is_dir():
            yield from [path] if os.path.lexists(path) else []
        elif (real := path.resolve()) not in above:  # a link that leads back up
            waiting += [(child, (*above, real)) for child in path.iterdir()]


def _hashes(files: Iterable[Path]) -> list[str | None]:
    def digest(file: Path) -> str | None:
        try:
            return hash_file(file) if file.is_file() else None  # a pipe or a device would never end
        except OSError:
            return None

    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, 8)) as pool:
        return list(pool.map(digest, files))

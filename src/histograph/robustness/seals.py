"""A signed list of files and their hashes.

A seal is one line with the signature in hexadecimal, followed by the JSON that it signs. It names no key:
only the one that the reader brings is trusted.
"""

import json
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from histograph.errors import InputError, require_known_format
from histograph.storage import LOCK_FILE, hash_file, write_bytes

FORMAT_VERSION = 1
SEAL_FILE = "histograph.seal"
_CONTEXT = b"Histograph seal\n"  # so that nothing else signed with this key can pass for a seal

Fault = Literal["changed", "missing", "added"]


def in_full(path: Path) -> Path:
    """Links are left as they are: a linked file is sealed where the link lies. Only a step up needs them resolved."""
    parts = path.absolute().parts
    last_up = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=1)
    return Path(*parts[:last_up]).resolve().joinpath(*parts[last_up:])


def seal_file(path: Path) -> Path:
    """Inside a folder, or beside a file."""
    return path / SEAL_FILE if path.is_dir() else path.with_name(f"{path.name}.seal")


def write_seal(path: Path, key: Ed25519PrivateKey) -> int:
    """Returns how many files it covers."""
    file = seal_file(path)
    names = sorted(_names(path, file))
    hashes = dict(zip(names, _hashes(file.parent / name for name in names), strict=True))
    if unreadable := [name for name, digest in hashes.items() if digest is None]:
        raise InputError(file.parent / unreadable[0], "cannot be read, so it cannot be sealed", "Mend or remove it")
    if not names:
        raise InputError(path, "holds no files", "Give the folder or file to seal")
    now = datetime.now(UTC).isoformat(timespec="seconds")
    signed = {"format_version": FORMAT_VERSION, "sealed_at": now, "sha256": hashes}
    content = json.dumps(signed, indent=0).encode()
    write_bytes(file, key.sign(_CONTEXT + content).hex().encode() + b"\n" + content)
    return len(names)


@dataclass(frozen=True)
class Seal:
    file: Path
    sealed_at: str
    sha256: dict[str, str]

    @classmethod
    def read(cls, file: Path, key: Ed25519PublicKey) -> Self:
        line, _, content = file.read_bytes().partition(b"\n")
        try:
            signature = bytes.fromhex(line.decode())
            if signature.hex().encode() != line:  # capitals and spaces would read the same
                raise InvalidSignature
            key.verify(signature, _CONTEXT + content)
        except (InvalidSignature, ValueError):
            cause = "was not signed with this key, or has been altered since"
            raise InputError(
                file, cause, "Trust nothing under it; check the key, or restore the files and their seal"
            ) from None
        signed = json.loads(content)
        require_known_format(file, signed["format_version"], FORMAT_VERSION)
        return cls(file, signed["sealed_at"], signed["sha256"])

    @classmethod
    def over(cls, path: Path, key: Ed25519PublicKey) -> Self:
        """The nearest seal: the path's own, or that of a folder above it."""
        path = in_full(path)
        for file in (seal_file(path), *(parent / SEAL_FILE for parent in path.parents)):
            if file.is_file():
                return cls.read(file, key)
        raise InputError(
            path, "is under no seal", "Restore its seal or, if you trust it, seal it with `histograph seal`"
        )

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

    def _sealed_under(self, path: Path) -> set[str]:
        own = path.relative_to(self.file.parent).as_posix()
        return {name for name in self.sha256 if own in (".", name) or name.startswith(f"{own}/")}


def _names(path: Path, seal: Path) -> Iterator[str]:
    """Hidden files too, since they can steer a run. Only the seal itself and empty lock files are left out."""
    for file in _files(path, ()):
        is_lock = file.name == LOCK_FILE and file.is_file() and not file.stat().st_size
        if file != seal and not is_lock:
            yield file.relative_to(seal.parent).as_posix()


def _files(path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if not path.is_dir():
        yield from [path] if os.path.lexists(path) else []
    elif (real := path.resolve()) not in above:  # a link that leads back up
        for child in path.iterdir():
            yield from _files(child, (*above, real))


def _hashes(files: Iterable[Path]) -> list[str | None]:
    def digest(file: Path) -> str | None:
        try:
            return hash_file(file) if file.is_file() else None  # a pipe or a device would never end
        except OSError:
            return None

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return list(pool.map(digest, files))

"""`keygen`, `seal` and `verify`."""

from dataclasses import dataclass
from pathlib import Path

from histograph.errors import Failure, InputError, printable
from histograph.options import StrPath
from histograph.robustness.keys import read_private_key, write_keys
from histograph.robustness.seal_trust import Trust
from histograph.robustness.seals import Fault, in_full, write_seal

_CAUSES = {
    "changed": "has changed since it was sealed",
    "missing": "was sealed and is missing",
    "added": "is not in the seal",
}


@dataclass(frozen=True)
class Keys:
    private: Path
    public: Path


@dataclass(frozen=True)
class Sealed:
    seal: Path
    files: int
    name: str
    fingerprint: str


@dataclass(frozen=True)
class Verification:
    """All is well if there are no `failures`."""

    sealed_at: str
    intact: int
    changed: list[Path]
    missing: list[Path]
    added: list[Path]
    failures: list[Failure]
    name: str | None
    """What the seal was made for. None if it is of version 1, which names nothing."""
    fingerprint: str
    pinned: bool


def keygen(*, out: StrPath) -> Keys:
    """Write an Ed25519 private key to `out`, readable by its owner alone, and its public key to `out.pub`."""
    keys = Keys(Path(out), Path(f"{Path(out)}.pub"))
    write_keys(keys.private, keys.public)
    return keys


def seal(path: StrPath, *, key: StrPath, name: str | None = None) -> Sealed:
    """Sign the name and the hashes of a file, or of all files under a folder.

    Args:
        path: The folder or file.
        key: The private key.
        name: The last parts of `path`, such as `site-a/slides`. It then verifies only where its path ends so.
            By default the name that it was sealed with before, or else the last part alone.
    """
    sealed, private = in_full(Path(path)), read_private_key(Path(key))
    if Path(key).resolve().is_relative_to(sealed.resolve()):
        raise InputError(key, "lies in what it would seal, where a tamperer could use it", "Move the key elsewhere")
    written = write_seal(sealed, private, name)
    return Sealed(written.file, len(written.sha256), printable(written.name), written.fingerprint)


def verify(path: StrPath, *, key: StrPath, name: str | None = None, pin: str | None = None) -> Verification:
    """Check a sealed file or folder, or a part of one. Another key's seal, or another place's, is an error.

    Args:
        path: The folder or file.
        key: The public key. If `<key>.pins` exists, only seals whose fingerprints it lists are accepted.
        name: The name that the seal must have. By default, that of the place where it lies.
        pin: The fingerprint of the one seal to accept, in place of `<key>.pins`.
    """
    trust = Trust.of(Path(key), pin)
    found = trust.seal_over(Path(path), name)
    intact, faults = found.check(Path(path))
    if not intact and not faults:
        raise InputError(path, f"holds no files, and {found.file} lists none there", "Check the path")
    changed, missing, added = ([file for file, fault in faults.items() if fault == kind] for kind in _CAUSES)
    return Verification(
        found.sealed_at,
        intact,
        changed,
        missing,
        added,
        as_failures(faults),
        found.name and printable(found.name),
        found.fingerprint,
        trust.pins is not None,
    )


def as_failures(faults: dict[Path, Fault]) -> list[Failure]:
    return [
        Failure(str(file), _CAUSES[fault], "Restore the sealed files or, if you trust these, seal again")
        for file, fault in faults.items()
    ]

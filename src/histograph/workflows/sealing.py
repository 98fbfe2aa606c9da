"""`keygen`, `seal` and `verify`."""

from dataclasses import dataclass
from pathlib import Path

from histograph.errors import Failure, InputError
from histograph.options import StrPath
from histograph.robustness.keys import read_private_key, read_public_key, write_keys
from histograph.robustness.seals import Fault, Seal, in_full, seal_file, write_seal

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


@dataclass(frozen=True)
class Verification:
    """All is well if there are no `failures`."""

    sealed_at: str
    intact: int
    changed: list[Path]
    missing: list[Path]
    added: list[Path]
    failures: list[Failure]


def keygen(*, out: StrPath) -> Keys:
    """Write an Ed25519 private key to `out`, readable by its owner alone, and its public key to `out.pub`."""
    keys = Keys(Path(out), Path(f"{Path(out)}.pub"))
    write_keys(keys.private, keys.public)
    return keys


def seal(path: StrPath, *, key: StrPath) -> Sealed:
    """Sign the hashes of a file, or of all files under a folder, with the private `key`."""
    sealed, private = in_full(Path(path)), read_private_key(Path(key))
    if Path(key).resolve().is_relative_to(sealed.resolve()):
        raise InputError(key, "lies in what it would seal, where a tamperer could use it", "Move the key elsewhere")
    return Sealed(seal_file(sealed), write_seal(sealed, private))


def verify(path: StrPath, *, key: StrPath) -> Verification:
    """Check a sealed file or folder, or a part of one, against the public `key`. Another key's seal is an error."""
    found = Seal.over(Path(path), read_public_key(Path(key)))
    intact, faults = found.check(Path(path))
    if not intact and not faults:
        raise InputError(path, f"holds no files, and {found.file} lists none there", "Check the path")
    changed, missing, added = ([file for file, fault in faults.items() if fault == kind] for kind in _CAUSES)
    return Verification(found.sealed_at, intact, changed, missing, added, as_failures(faults))


def as_failures(faults: dict[Path, Fault]) -> list[Failure]:
    return [
        Failure(str(file), _CAUSES[fault], "Restore the sealed files or, if you trust these, seal again")
        for file, fault in faults.items()
    ]

"""Which seal speaks for a path. A good signature is not enough: one key seals many folders, each many times."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from histograph.errors import InputError, UsageError
from histograph.robustness.keys import read_public_key
from histograph.robustness.seals import SEAL_FILE, Seal, ends_in, in_full, parts_of, seal_file

_FINGERPRINT = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class Pins:
    """The fingerprints of the only seals to accept."""

    fingerprints: frozenset[str]
    source: str

    @classmethod
    def given(cls, fingerprint: str) -> Self:
        if not _FINGERPRINT.fullmatch(fingerprint.lower()):
            raise UsageError(f"--pin is {fingerprint!r}. Give the fingerprint that `seal` printed, all 64 characters.")
        return cls(frozenset([fingerprint.lower()]), "--pin")

    @classmethod
    def read(cls, file: Path) -> Self:
        """Each line starts with one, as `sha256sum` writes them."""
        remedy = "Start each line with a seal's fingerprint, or with #"
        if not file.is_file():
            raise InputError(file, "is not a file that can be read", "Restore the list of pinned seals")
        lines = [line.split() for line in file.read_text("utf-8-sig", errors="replace").lower().splitlines()]
        found = [words[0] for words in lines if words and not words[0].startswith("#")]
        if wrong := [word for word in found if not _FINGERPRINT.fullmatch(word)]:
            raise InputError(file, f"holds {wrong[0][:80]!r}, which is no fingerprint", remedy)
        return cls(frozenset(found), str(file))


@dataclass(frozen=True)
class Trust:
    key: Ed25519PublicKey
    pins: Pins | None

    @classmethod
    def of(cls, key: Path, pin: str | None = None) -> Self:
        """Pins lie beside the public key, in the one place that is trusted already. `pin` takes their place."""
        public, listed = read_public_key(key), Path(f"{key}.pins")
        if pin is not None:
            return cls(public, Pins.given(pin))
        return cls(public, Pins.read(listed) if os.path.lexists(listed) else None)

    def seal_over(self, path: Path, name: str | None = None) -> Seal:
        """The nearest seal at or above `path`, if it belongs there. With `name`, it must have that name instead."""
        path = in_full(path)
        nearest = self._nearest(path)
        if name is None:
            _require_own_place(nearest)
        else:
            _require_name(nearest, name)
        seals = [nearest]
        for outer, place in self._outer(nearest):
            _require_own_place(outer)
            _require_agreement(nearest, path, outer, place / path.relative_to(nearest.place))
            seals.append(outer)
        if self.pins and self.pins.fingerprints.isdisjoint(seal.fingerprint for seal in seals):
            cause = (
                f"is a seal of {nearest.sealed_at} that {self.pins.source} does not pin: it may be older, or another's"
            )
            raise InputError(
                nearest.file, cause, "Restore the pinned version or, if you sealed it again, pin that seal"
            )
        return nearest

    def _nearest(self, path: Path) -> Seal:
        for file in (seal_file(path), *(parent / SEAL_FILE for parent in path.parents)):
            if file.is_file():
                if seal := Seal.read(file, self.key):
                    return seal
                cause = "was not signed with this key, or has been altered since"
                raise InputError(
                    file, cause, "Trust nothing under it; check the key, or restore the files and their seal"
                )
        raise InputError(
            path, "is under no seal", "Restore its seal or, if you trust it, seal it with `histograph seal`"
        )

    def _outer(self, inner: Seal) -> Iterator[tuple[Seal, Path]]:
        """This key's seals further up, also of where a link leads, each with the inner one's place as it sees it.

        Other keys' are passed over: a model that a colleague sealed may lie in a folder that you sealed.
        """
        seen = {inner.file.parent.resolve() / inner.file.name}
        for place in (inner.place, inner.place.resolve()):
            for parent in place.parents:
                if (file := parent / SEAL_FILE).is_file() and (real := parent.resolve() / SEAL_FILE) not in seen:
                    seen.add(real)
                    if seal := Seal.read(file, self.key):
                        yield seal, place


def _require_own_place(seal: Seal) -> None:
    if seal.name is None or ends_in(seal.place, seal.name):
        return
    remedy = (
        "Put back what belongs there. If you renamed it yourself, give it its name back, "
        "or check it with `histograph verify --name OLD_NAME` and seal it again"
    )
    if ends_in(seal.place.resolve(), seal.name):  # not accepted, since a link would swap folders as well as a move
        remedy = "It is reached through a link. If you made that link yourself, give the path that it leads to"
    raise InputError(seal.place, f"was sealed as {seal.name!r}, so it has been renamed or swapped for another", remedy)


def _require_name(seal: Seal, name: str) -> None:
    if seal.name is None:
        cause = "is a version 1 seal, which names nothing"
        raise InputError(seal.file, cause, "Leave out --name; once it verifies, seal it again")
    if parts_of(name) != parts_of(seal.name):
        cause = f"was sealed as {seal.name!r}, not as {name!r}"
        raise InputError(seal.place, cause, "Check --name, or put back what belongs there")


def _require_agreement(inner: Seal, path: Path, outer: Seal, outer_path: Path) -> None:
    """The two must list the same files under `path`, apart from the seal that lies there itself."""
    own, theirs = inner.hashes_under(path), outer.hashes_under(outer_path)
    differing = {path / name for name, _ in own.items() ^ theirs.items()} - {inner.file}
    if differing:
        raise InputError(
            min(differing),
            f"is not the same in {inner.file} as in {outer.file}, so {inner.place.name!r} may have been swapped",
            "Restore the sealed files or, if you changed them yourself, seal both again, the inner one first",
        )

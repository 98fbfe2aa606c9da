"""The record of which slide a feature file was made from."""

from dataclasses import dataclass
from pathlib import Path

from histograph.errors import InputError, require_utf8
from histograph.slides.opening import slide_files
from histograph.storage import hash_file, hash_values, remembered_hash, stamp_of_file


@dataclass(frozen=True)
class Source:
    path: str
    sha256: str
    stamp: str
    """Sizes and change times. While they stand, the content need not be hashed again."""
    declared_mpp: float | None = None
    mask_sha256: str | None = None

    @classmethod
    def of(
        cls,
        path: Path,
        declared_mpp: float | None = None,
        mask: Path | None = None,
        known: Source | None = None,
    ) -> Source:
        require_utf8(str(path.absolute()), path)
        try:
            stamp, place = stamp_of(path), path.absolute()
            content = known.sha256 if known and (known.path, known.stamp) == (str(place), stamp) else _hash(place)
            return cls(str(path.absolute()), content, stamp, declared_mpp, hash_file(mask) if mask else None)
        except OSError as error:
            raise InputError(
                error.filename or path,
                f"cannot be read ({error.strerror})",
                "Check the path and its permissions",
            ) from error

    def gives_same_tiles(self, other: Source) -> bool:
        return (self.sha256, self.declared_mpp, self.mask_sha256) == (
            other.sha256,
            other.declared_mpp,
            other.mask_sha256,
        )

    def require_successor(self, earlier: Source, holder: Path) -> None:
        """Refuse to take over what `holder` keeps of `earlier`, unless this is that slide or lies in its place."""
        if self.sha256 != earlier.sha256 and Path(self.path).resolve() != Path(earlier.path).resolve():
            cause = f"{holder} holds another slide of the same name, {earlier.path}"
            raise InputError(self.path, cause, "Rename one of the slides, or give another --out")

    def is_still_there(self) -> bool:
        """Whether the slide is where it was, unchanged."""
        path = Path(self.path)
        return path.is_file() and Source.of(path, known=self).sha256 == self.sha256


def stamp_of(path: Path) -> str:
    return hash_values(list(map(stamp_of_file, slide_files(path))))


def _hash(path: Path) -> str:
    hashes = list(map(remembered_hash, slide_files(path)))
    return hashes[0] if len(hashes) == 1 else hash_values(sorted(hashes))

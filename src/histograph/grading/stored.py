"""A model by its folder, which is how it travels to a worker."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from histograph.errors import HistographError, InputError
from histograph.grading.grader import CARD_FILE, Grader
from histograph.parallel.workers import Portable
from histograph.storage import hash_file


@dataclass(frozen=True)
class StoredGrader(Portable):
    folder: Path
    card_sha256: str
    """The card holds the hash of the weights."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        grader = Grader.load(folder)
        stored = cls(folder, hash_file(folder / CARD_FILE))
        vars(stored)["grader"] = grader
        return stored

    @cached_property
    def grader(self) -> Grader:
        try:
            again = self.open(self.folder)
        except InputError as error:  # or each slide would be blamed for it
            raise HistographError(f"On a worker, {error}") from error
        if again != self:
            raise HistographError(f"{self.folder} is another model on a worker, or has changed. Run this again.")
        return again.grader

"""The errors that users can act on. Each says what is at fault, why, and what to do."""

from dataclasses import dataclass
from os import PathLike


class HistographError(Exception):
    """Base of every error that Histograph raises on purpose."""


class UsageError(HistographError):
    """The call itself is wrong: an unknown name, or a value out of range."""


class InputError(HistographError):
    """A file, or something in it, cannot be used."""

    def __init__(self, source: str | PathLike[str], cause: str, remedy: str) -> None:
        super().__init__(source, cause, remedy)
        self.source, self.cause, self.remedy = str(source), cause, remedy

    def __str__(self) -> str:
        return f"{self.source}: {self.cause}. {self.remedy}."

    def as_failure(self) -> "Failure":
        return Failure(self.source, self.cause, self.remedy)


@dataclass(frozen=True)
class Failure:
    """An input that was left out while the rest of the cohort went on."""

    source: str
    cause: str
    remedy: str

    def as_error(self) -> InputError:
        return InputError(self.source, self.cause, self.remedy)

    def __str__(self) -> str:
        return str(self.as_error())


def name_a_few(names: list[str], most: int = 5) -> str:
    """List names in a message without flooding it."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest

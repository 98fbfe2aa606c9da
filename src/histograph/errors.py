"""The errors that users can act on. Each says what is at fault, why, and what to do."""

import importlib.util
import re
from dataclasses import dataclass
from os import PathLike

THIS_SLIDE = "This slide"
"""The source of an error that is raised where the slide's file is not known."""
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f\x85\u2028\u2029]")


class HistographError(Exception):
    """Base of every error that Histograph raises on purpose."""


class UsageError(HistographError):
    """The call itself is wrong: an unknown name, or a value out of range."""


class InputError(HistographError):
    """A file, or something in it, cannot be used."""

    def __init__(self, source: str | PathLike[str], cause: str, remedy: str) -> None:
        super().__init__(source, cause, remedy)
        self.source, self.cause, self.remedy = _on_one_line(source), _on_one_line(cause), remedy

    def __str__(self) -> str:
        return f"{self.source}: {self.cause}. {self.remedy}."

    def as_failure(self, slide: str | PathLike[str] = THIS_SLIDE) -> Failure:
        return Failure(_on_one_line(slide) if self.source == THIS_SLIDE else self.source, self.cause, self.remedy)


class OutputError(HistographError, OSError):
    """A result cannot be written. It stops the whole run, since the next would fare no better."""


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


def printable(text: object) -> str:
    """With the bytes of a file name that are not UTF-8 written out."""
    return str(text).encode(errors="surrogateescape").decode(errors="backslashreplace")


def _on_one_line(text: object) -> str:
    return CONTROL_CHARACTER.sub(lambda found: repr(found[0])[1:-1], printable(text))


def require_utf8(name: str, source: str | PathLike[str]) -> None:
    if printable(name) != name:
        raise InputError(source, "has a name or folder that is not UTF-8, so no record could hold it", "Rename it")


def briefly(error: BaseException) -> str:
    """Another library's message, on one line."""
    return " ".join(str(error).split())[:300]


def require_known_format(source: str | PathLike[str], found: int, newest: int) -> None:
    if found > newest:
        raise InputError(source, "was written by a newer Histograph", "Upgrade Histograph")


def require_extra(module: str, extra: str, needed_by: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(f'{needed_by} needs an extra. In the Histograph folder, run: pip install ".[{extra}]"')


def name_a_few(names: list[str], most: int = 5) -> str:
    """List names in a message without flooding it."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest

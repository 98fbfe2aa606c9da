"""A slide that is decoded in another process, so that a crash or a hang is that slide's failure alone."""

import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from histograph.arrays import Pixels
from histograph.errors import InputError
from histograph.parallel.guard import Guard, shared_readers
from histograph.slides.opening import open_slide
from histograph.slides.slide import Box, Slide

_DESCRIPTION = (
    "size",
    "bounds",
    "downsamples",
    "recorded_mpp",
    "objective_power",
    "source_tile_px",
    "is_plain",
    "kind",
)


class IsolatedSlide(Slide):
    def __init__(self, path: Path) -> None:
        self.path, self._guard = path, Guard(path)
        self._ticket = uuid.uuid4().hex, path.absolute()
        try:
            vars(self).update(self._call(_describe))
        except BaseException:
            self.close()
            raise

    def read(self, box: Box, size: tuple[int, int]) -> Pixels:
        return self._call(_forward, "read", box, size)

    def read_all(self, boxes: list[Box], size: tuple[int, int]) -> Pixels:
        # A plain image is decoded whole by each reader that opens it.
        return self._call(_forward, "read_all", boxes, size, anywhere=not self.is_plain)

    def _read_level(self, level: int, x: int, y: int, width: int, height: int) -> Image.Image:
        return self._call(_forward, "_read_level", level, x, y, width, height)

    def _set_cache(self, size_bytes: int) -> None:
        self._call(_forward, "_set_cache", size_bytes)

    def close(self) -> None:
        self._guard.close()
        for reader in shared_readers():
            reader.send(_close, self._ticket)

    def _call(self, function: Any, *arguments: object, anywhere: bool = False) -> Any:
        try:
            return self._guard.call(function, self._ticket, *arguments, anywhere=anywhere)
        except InputError as error:  # by the name that the user gave
            raise InputError(self.path, error.cause, error.remedy) from None


def start_readers(count: int) -> None:
    """Let them load their libraries while this process loads others."""
    for reader in shared_readers(count):
        reader.send(_close, None)


# What follows runs in the reader. Any call opens its slide if need be, since a lost reader's successor has none open.


_open_slides: dict[tuple[str, Path], Slide] = {}


def _slide(ticket: tuple[str, Path]) -> Slide:
    return _open_slides.get(ticket) or _open_slides.setdefault(ticket, open_slide(ticket[1]))


def _describe(ticket: tuple[str, Path]) -> dict[str, Any]:
    return {name: getattr(_slide(ticket), name) for name in _DESCRIPTION}


def _forward(ticket: tuple[str, Path], method: str, *arguments: object) -> Any:
    return getattr(_slide(ticket), method)(*arguments)


def _close(ticket: Any) -> None:
    with suppress(KeyError):
        _open_slides.pop(ticket).close()

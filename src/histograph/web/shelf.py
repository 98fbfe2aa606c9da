"""The slides that the viewer may show: those under the folders that it was given, and no others."""

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fastapi import HTTPException

from histograph.discovery import SLIDE_SUFFIXES, slide_id
from histograph.errors import InputError, printable
from histograph.slides.opening import open_slide, slide_files
from histograph.slides.slide import Slide
from histograph.slides.zooming import ZoomTiles
from histograph.storage import hash_values
from histograph.workflows.gathering import gather

_OPEN_AT_ONCE = 6


@dataclass
class Item:
    id: str
    path: Path
    error: str | None = None
    """Why it could not be shown or graded, when last tried."""

    @functools.cached_property
    def key(self) -> str:
        """Stands for the slide in addresses, which keeps its name out of the browser's history."""
        return hash_values(self.id)[:12]


class Shelf:
    def __init__(self, folders: Sequence[Path]) -> None:
        self._roots = [folder.resolve() for folder in folders]
        files, self.failures = gather(folders, SLIDE_SUFFIXES, class_folders=True) if folders else ({}, [])
        items = (Item(printable(name), path) for name, path in files.items() if not _may_show_a_name(path))
        self.items = {item.key: item for item in items}
        self._by_path = {item.path.resolve(): item for item in self.items.values()}
        self._turns = {key: threading.Lock() for key in self.items}
        self._opened = functools.lru_cache(_OPEN_AT_ONCE)(lambda path, _: open_tiles(lambda: self.open(path)))

    def __getitem__(self, key: str) -> Item:
        if key not in self.items:
            raise HTTPException(404, "There is no such slide in the folders that the viewer was given.")
        return self.items[key]

    def item_at(self, path: str) -> Item | None:
        return self._by_path.get(real) if self._holds(real := Path(path).resolve()) else None

    def checked(self, path: Path) -> Path:
        """A link may lead anywhere, and may have changed since the folder was listed."""
        try:
            parts = [part.resolve(strict=True) for part in slide_files(path)]
        except OSError as error:
            raise InputError(
                path, f"cannot be read ({error.strerror})", "Put it back, or start the viewer again"
            ) from error
        if not all(map(self._holds, parts)):
            raise InputError(path, "is a link to a file outside the folders given", "Add that folder to --slides")
        return path

    def open(self, path: Path) -> Slide:
        return open_slide(self.checked(path))

    def tiles(self, item: Item) -> ZoomTiles:
        try:
            with self._turns[item.key]:  # or each of a browser's requests would decode a plain image anew
                return self._opened(item.path, item.path.stat().st_mtime_ns if item.path.exists() else None)
        except InputError as error:
            item.error = str(error)
            raise

    def _holds(self, real: Path) -> bool:
        return any(map(real.is_relative_to, self._roots))


def _may_show_a_name(path: Path) -> bool:
    return slide_id(path.name).casefold().endswith(("label", "macro"))


def open_tiles(opener: Callable[[], Slide]) -> ZoomTiles:
    """They are closed once no request uses them, rather than when they leave a cache."""
    tiles = ZoomTiles(opener())
    weakref.finalize(tiles, ZoomTiles.close, copy.copy(tiles))
    return tiles

"""The viewer's searches. The encoder and the archive's indexes stay loaded between them."""

import io
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from fastapi import HTTPException
from PIL import Image, UnidentifiedImageError

from histograph.discovery import slide_id
from histograph.errors import InputError, UsageError
from histograph.features.bag import Bag
from histograph.features.source import Source
from histograph.retrieval.items import ItemLevel
from histograph.retrieval.levels import Level
from histograph.retrieval.map import ArchiveMap, map_archive
from histograph.retrieval.searching import Answer, Searcher
from histograph.retrieval.store import open_store
from histograph.slides.opening import open_slide
from histograph.slides.slide import Box
from histograph.workflows.inputs import RecipeFollower
from histograph.workflows.searching import answer_query

MOST_QUERY_PIXELS = 25_000_000
_MOST_CHOICES = 50
_UPLOAD = "image"


class SearchDesk:
    def __init__(self, follower: RecipeFollower, scratch: Path) -> None:
        self._follower, self._scratch = follower, scratch
        self._loaded: dict[str, Level] = {}
        self._hashing = threading.Lock()
        self._lock = threading.Lock()  # more searches at once would only slow each other

    def prepare_for(self, path: Path) -> None:
        """A search needs the slide's hash, to leave out its own case. One slide is hashed at a time."""
        if self._hashing.acquire(blocking=False):
            try:
                with suppress(InputError):
                    Source.of(path)
            finally:
                self._hashing.release()

    def by_region(self, name: str, path: Path, box: Box, k: int, where: Sequence[tuple[str, str]]) -> Answer:
        if box.width * box.height > MOST_QUERY_PIXELS:
            raise HTTPException(413, f"A box may hold {MOST_QUERY_PIXELS // 10**6} million pixels. Draw a smaller one.")
        return self._search(replace(self._follower, region=box), name, path, name, None, k, where)

    def by_image(
        self,
        content: bytes,
        file_name: str,
        patient: str | None,
        mpp: float | None,
        k: int,
        where: Sequence[tuple[str, str]],
    ) -> Answer:
        """`file_name` is the user's text. It names the query, and never a file."""
        name = slide_id(file_name.rpartition("/")[2]) or _UPLOAD
        too_large = HTTPException(413, f"An image may have {MOST_QUERY_PIXELS // 10**6} million pixels. Crop it.")
        try:
            image = Image.open(io.BytesIO(content), formats=("PNG", "JPEG", "TIFF"))
        except Image.DecompressionBombError:
            raise too_large from None
        except UnidentifiedImageError, OSError:
            raise UsageError("That is not a PNG, JPEG or TIFF image. Save it as one of those.") from None
        if image.width * image.height > MOST_QUERY_PIXELS:
            raise too_large
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            (path := Path(folder, f"{_UPLOAD}.{str(image.format).lower()}")).write_bytes(content)
            follower = replace(self._follower, slide_mpp=mpp, mask=None)
            try:
                with open_slide(path) as slide:  # of an OME-TIFF, the first page need not be the largest
                    if slide.size[0] * slide.size[1] > MOST_QUERY_PIXELS:
                        raise too_large
                return self._search(follower, _UPLOAD, path, name, patient, k, where)
            except InputError as error:
                remedy = "Enter its pixel size" if "--slide-mpp" in error.remedy else error.remedy
                raise InputError("The image", error.cause, remedy) from error

    def map(self, level: ItemLevel) -> ArchiveMap:
        with self._searcher(1, ()) as searcher:
            return map_archive(searcher, searcher.level_for(level, exactly=False))

    def filters(self) -> dict[str, list[str]]:
        """Each column that has few enough values to choose from."""
        values = defaultdict(set)
        with self._searcher(1, ()) as searcher:
            for case in searcher.store.cases():
                for column, value in ({"label": case.entry.label} | case.entry.metadata).items():
                    values[column].add(value)
            values["label"] |= {label for level in searcher.levels for *_, label in searcher.store.own_labels(level)}
        return {
            column: sorted(found - {""}) for column, found in values.items() if 0 < len(found - {""}) <= _MOST_CHOICES
        }

    def _search(
        self,
        follower: RecipeFollower,
        file_id: str,
        path: Path,
        name: str,
        patient: str | None,
        k: int,
        where: Sequence[tuple[str, str]],
    ) -> Answer:
        """`file_id` finds the mask and names working files. `name` is the query's, and may tell its patient."""
        with self._lock, self._searcher(k, where) as searcher, tempfile.TemporaryDirectory(dir=self._scratch) as folder:

            def answer(bag: Bag) -> Answer:
                return answer_query(searcher, replace(bag, id=name), follower.region, "auto", patient)

            answers, failures = follower.apply(answer, {file_id: path}, Path(folder), "Searching")
        if failures:
            raise failures[0].as_error()
        return answers[0]

    @contextmanager
    def _searcher(self, k: int, where: Sequence[tuple[str, str]]) -> Iterator[Searcher]:
        """Opened for each request, so cases added meanwhile are found."""
        with open_store(self._follower.home) as store:
            yield Searcher(store, k, where, self._loaded)

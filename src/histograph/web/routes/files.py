"""Answers that are pictures or files."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from fastapi import HTTPException, Response
from fastapi.responses import FileResponse
from starlette.background import BackgroundTask

from histograph.slides.zooming import ZoomTiles
from histograph.web.viewer import Viewer


class Jpeg(Response):
    media_type = "image/jpeg"


class Png(Response):
    media_type = "image/png"


def zoom_tile(tiles: ZoomTiles, power: int, column: int, row: int) -> Jpeg:
    if not tiles.has(power, column, row):
        raise HTTPException(404, "That tile lies outside the slide.")
    return Jpeg(tiles.jpeg(power, column, row))


def download(viewer: Viewer, name: str, write: Callable[[Path], object]) -> Response:
    """The very file that a command would write."""
    folder = tempfile.TemporaryDirectory(dir=viewer.scratch)
    write(path := Path(folder.name, "file"))
    return FileResponse(
        path, filename=name, media_type="application/octet-stream", background=BackgroundTask(folder.cleanup)
    )

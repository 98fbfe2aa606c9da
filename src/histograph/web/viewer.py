"""All that the routes work with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Depends, HTTPException, Request

from histograph.features.tiler import Tiler
from histograph.web.attack_desk import AttackDesk
from histograph.web.grading_desk import GradingDesk
from histograph.web.search_desk import SearchDesk
from histograph.web.shelf import Shelf


@dataclass(frozen=True)
class Viewer:
    shelf: Shelf
    tiler: Tiler
    scratch: Path
    grading: GradingDesk | None
    attacks: AttackDesk | None
    search: SearchDesk | None


def needed[T](desk: T | None, option: str) -> T:
    if desk is None:
        raise HTTPException(409, f"Start the viewer with {option} for this.")
    return desk


async def _viewer(request: Request) -> Viewer:
    return request.app.state.viewer


TheViewer = Annotated[Viewer, Depends(_viewer)]

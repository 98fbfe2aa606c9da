"""Attacking one slide, and looking at what came of it."""

from dataclasses import dataclass

from fastapi import APIRouter, HTTPException

from histograph.errors import printable
from histograph.robustness.attacks.table import ATTACKS, find_attack
from histograph.robustness.trials import Openings, Trial, read_budget
from histograph.robustness.victims import GraderVictim
from histograph.web.attack_desk import Run, View
from histograph.web.routes.files import Jpeg, Png, zoom_tile
from histograph.web.viewer import TheViewer, Viewer, needed
from histograph.workflows.attacking import AttackedSlide
from histograph.workflows.catalogue import AttackEntry, list_attacks

router = APIRouter(prefix="/attacks", tags=["attack"])


@dataclass(frozen=True)
class AttackRequest:
    key: str
    attack: str = "pgd"
    budget: str | None = None
    target: str | None = None
    tiles: int | None = None


@dataclass(frozen=True)
class AttackState:
    """It is still running while both `result` and `error` are None."""

    id: str
    key: str
    attack: str
    result: AttackedSlide | None
    error: str | None
    gain: int | None
    """How much the difference is magnified. None for an attack on the graph."""
    tile_side: int | None


@router.get("")
def offered(viewer: TheViewer) -> list[AttackEntry]:
    """Those that this model and a single slide allow."""
    return [entry for entry in list_attacks() if _openings(viewer).obstacle_to(ATTACKS[entry.name]) is None]


@router.post("")
def start(viewer: TheViewer, request: AttackRequest) -> AttackState:
    attack = find_attack(request.attack)
    trial = Trial(attack, read_budget(request.budget or attack.budget), request.target)
    trial.require_possible(_openings(viewer))
    return _state(needed(viewer.attacks, "--model").start(viewer.shelf[request.key], trial, request.tiles))


@router.get("/{run}")
def state(viewer: TheViewer, run: str) -> AttackState:
    return _state(needed(viewer.attacks, "--model")[run])


@router.get("/{run}/picture.png", response_class=Png)
def picture(viewer: TheViewer, run: str) -> Png:
    found = needed(viewer.attacks, "--model")[run]
    if found.result is None:
        raise HTTPException(404, "That attack has not finished.")
    return Png(found.picture.read_bytes())


@router.get("/{run}/{view}/{power}/{column}/{row}.jpg", response_class=Jpeg)
def tile(viewer: TheViewer, run: str, view: View, power: int, column: int, row: int) -> Jpeg:
    views = needed(viewer.attacks, "--model")[run].views
    if view not in views:
        raise HTTPException(404, "That attack has changed no pixels.")
    return zoom_tile(views[view], power, column, row)


def _openings(viewer: Viewer) -> Openings:
    victim = GraderVictim.of(needed(viewer.grading, "--model").grader)
    return Openings(victim.classes, True, victim.reads_edges, victim.safeguards is not None, two_classes=False)


def _state(run: Run) -> AttackState:
    result, view = run.result, run.views.get("attacked")
    gain, side = (run.gain, view.side) if view else (None, None)
    return AttackState(run.id, run.item.key, str(run.trial), result, run.error and printable(run.error), gain, side)

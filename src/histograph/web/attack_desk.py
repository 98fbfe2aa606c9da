"""The viewer's attacks: run one at a time, and the last few kept to look at."""

import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fastapi import HTTPException

from histograph.robustness.attacks.table import EPSILON
from histograph.robustness.trials import Trial
from histograph.slides.comparing import AttackedView
from histograph.slides.opening import open_slide
from histograph.slides.zooming import ZoomTiles
from histograph.web.grading_desk import GradingDesk
from histograph.web.jobs import Worker
from histograph.web.shelf import Item, Shelf, open_tiles
from histograph.workflows.attacking import AttackedSlide, attack

View = Literal["attacked", "difference"]
_KEPT = 4
_CORRUPTION_GAIN = 4


@dataclass
class Run:
    id: str
    item: Item
    trial: Trial
    folder: Path
    result: AttackedSlide | None = None
    error: str | None = None
    views: dict[View, ZoomTiles] = field(default_factory=dict)

    @property
    def gain(self) -> int:
        return max(127 // self.trial.levels, 1) if self.trial.attack.unit is EPSILON else _CORRUPTION_GAIN

    @property
    def picture(self) -> Path:
        return self.folder / "pictures" / f"{self.result.slide_id if self.result else ''}.png"


class AttackDesk:
    def __init__(self, grading: GradingDesk, shelf: Shelf, scratch: Path) -> None:
        self.worker, self._grading, self._shelf, self._scratch = Worker(), grading, shelf, scratch
        self._runs: dict[str, Run] = {}

    def __getitem__(self, name: str) -> Run:
        if name not in self._runs:
            raise HTTPException(404, f"Only the last {_KEPT} attacks are kept. Run it again.")
        return self._runs[name]

    def start(self, item: Item, trial: Trial, tiles: int | None) -> Run:
        if self.worker.progress.waiting:
            raise HTTPException(429, "Another attack is waiting already. Try again when it has started.")
        for old in list(self._runs.values())[: 1 - _KEPT]:
            shutil.rmtree(self._runs.pop(old.id).folder, ignore_errors=True)
        name = secrets.token_hex(6)
        run = self._runs[name] = Run(name, item, trial, self._scratch / name)
        self.worker.submit(name, lambda: self._attack(run, tiles), lambda error: setattr(run, "error", error))
        return run

    def _attack(self, run: Run, tiles: int | None) -> None:
        follower, path, trial = self._grading.follower, self._shelf.checked(run.item.path), run.trial
        with suppress(FileNotFoundError):  # a graded slide need not be encoded again
            (features := run.folder / "features").mkdir(parents=True)
            shutil.copy(self._grading.features_of(run.item), features)
        found = attack(
            follower.home,
            path,
            out=run.folder,
            attack=trial.attack.name,
            epsilon=trial.budget,
            target=trial.target,
            tiles=tiles,
            slide_mpp=follower.slide_mpp,
            mask=follower.mask,
            weights=follower.weights,
            runtime=follower.runtime,
            encoder=follower.declared.encoder,
        )
        if found.failures:
            raise found.failures[0].as_error()
        if trial.attack.unit.surface == "pixels":
            (copy,) = (file for file in (run.folder / "attacked").iterdir() if file.suffix in (".tiff", ".png"))

            def tiles_of(gain: int | None) -> ZoomTiles:
                return open_tiles(lambda: AttackedView(self._shelf.open(path), open_slide(copy), gain))

            run.views = {"attacked": tiles_of(None), "difference": tiles_of(run.gain)}
        run.result = found.slides[0]

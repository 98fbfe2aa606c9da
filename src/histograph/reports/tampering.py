"""A slide before and after an attack: one of its tiles, or its graph."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from histograph.arrays import Floats, Integers
from histograph.grading.batch import Sample
from histograph.reports.charts import as_png, as_text
from histograph.reports.pictures import COLOURS
from histograph.reports.tables import write_csv
from histograph.robustness.judge import Tampered
from histograph.slides.comparing import magnified_difference

_GREY, _ADDED, _REMOVED = "#c4c9d1", COLOURS[1], COLOURS[0]


def draw_tampering(clean: Sample, tampered: Tampered, title: str, before: str, after: str) -> bytes:
    """A PNG. `before` and `after` are the grades."""
    figure = Figure((4.9, 2.15), layout="constrained") if tampered.tiles else Figure((4.9, 2.9), layout="constrained")
    panels = figure.subplots(1, 3 if tampered.tiles else 2)
    if tampered.tiles:
        gain = max(127 // max(int(np.abs(np.subtract(*tampered.tiles, dtype=np.int16)).max()), 1), 1)
        difference = magnified_difference(*tampered.tiles, gain)
        for panel, picture in zip(panels, (*tampered.tiles, difference), strict=True):
            panel.imshow(picture)
        panels[2].set_title(f"difference × {gain}", size=8)
    else:
        _graphs(panels, clean, tampered.sample or clean)
        figure.supxlabel("orange: added or changed    blue: removed", size=7)
    panels[0].set_title(as_text(f"clean: {before}"), size=8)
    panels[1].set_title(as_text(f"attacked: {after}"), size=8)
    for panel in panels:
        panel.set_axis_off()
    figure.suptitle(as_text(title), size=9)
    return as_png(figure)


def write_flips(path: Path, clean: Sample, attacked: Sample) -> None:
    """Tiles are numbered in the feature file's order, from 0."""
    before, after = clean.graph.pairs, attacked.graph.pairs
    changes = {"added": np.setdiff1d(after, before), "deleted": np.setdiff1d(before, after)}
    rows = [(*divmod(pair, len(clean.x)), change) for change, pairs in changes.items() for pair in pairs.tolist()]
    write_csv(path, ("tile", "other_tile", "change"), rows)


def _graphs(panels: Any, clean: Sample, attacked: Sample) -> None:
    places, moved = _places(clean, attacked)
    _edges(panels[0], places, clean.graph.pairs, _GREY)
    panels[0].scatter(*places.T, s=10, c="#444444", zorder=3)
    _edges(panels[1], moved, attacked.graph.pairs, _GREY)
    before, after = ({row.tobytes() for row in sample.x.numpy()} for sample in (clean, attacked))
    is_new = np.array([row.tobytes() not in before for row in attacked.x.numpy()])
    panels[1].scatter(*moved.T, s=10, c=np.where(is_new, _ADDED, "#444444"), zorder=3)
    if len(attacked.x) < len(clean.x):
        panels[1].scatter(*places[[row.tobytes() not in after for row in clean.x.numpy()]].T, marker="x", c=_REMOVED)
    elif not is_new.any():
        _edges(panels[1], places, np.setdiff1d(attacked.graph.pairs, clean.graph.pairs), _ADDED, 1.4)
        _edges(panels[1], places, np.setdiff1d(clean.graph.pairs, attacked.graph.pairs), _REMOVED, 1.4)
    for panel in panels:
        panel.update_datalim(np.concatenate([places, moved]))
        panel.set_aspect("equal")
        panel.invert_yaxis()


def _places(clean: Sample, attacked: Sample) -> tuple[Floats, Floats]:
    """Without positions, the clean features' two main axes stand in."""
    if clean.coords is not None and attacked.coords is not None:
        return clean.coords, attacked.coords
    axes = torch.linalg.svd(clean.x - clean.x.mean(dim=0), full_matrices=False).Vh
    axes = axes[[0, min(1, len(axes) - 1)]].T
    return (clean.x @ axes).numpy(), (attacked.x @ axes).numpy()


def _edges(panel: Any, places: Floats, pairs: Integers, colour: str, width: float = 0.5) -> None:
    ends = places[np.stack(np.divmod(pairs, len(places)), axis=1)]
    panel.add_collection(LineCollection(list(ends), colors=colour, linewidths=width))

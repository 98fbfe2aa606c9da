"""The embeddings of similar and of dissimilar pairs, side by side (figure 6 of the retrieval paper)."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from histograph.arrays import Floats
from histograph.reports.gallery import Card
from histograph.reports.pictures import look_at

_COLOURS = ("black", "#d55e00")
_MOST_VALUES = 128


@dataclass(frozen=True)
class Pair:
    cards: tuple[Card, Card]
    embeddings: Floats
    """(2, width)."""
    alike: bool


def write_pairs(pairs: Sequence[Pair], title: str, path: Path) -> None:
    figure = Figure((12, 2.2 * len(pairs) + 0.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    grid = figure.subplots(len(pairs), 3, width_ratios=(1, 1, 4), squeeze=False)
    for (*frames, plot), pair in zip(grid, pairs, strict=True):
        for frame, card, values, colour in zip(frames, pair.cards, pair.embeddings, _COLOURS, strict=True):
            frame.set_axis_off()
            frame.set_title(card.lines[0], color=colour, fontsize=10, parse_math=False)
            if picture := look_at(card.source, card.box, 256):
                frame.imshow(np.asarray(picture))
            plot.plot(np.arange(len(values))[-_MOST_VALUES:], values[-_MOST_VALUES:], color=colour, linewidth=0.9)
        distance = np.linalg.norm(pair.embeddings[0] - pair.embeddings[1])
        plot.set_title(f"{'Same class' if pair.alike else 'Different classes'}: distance {distance:.2f}", fontsize=10)
    grid[-1, -1].set_xlabel(f"embedding dimension (at most the last {_MOST_VALUES})")
    figure.savefig(path, format="png", dpi=100)

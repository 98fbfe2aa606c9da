"""What all charts share."""

import io
from typing import Any

from matplotlib.figure import Figure

MARKERS = "os^DvPX*"


def new_chart(**labels: Any) -> tuple[Figure, Any]:
    figure = Figure((4.9, 3.1), layout="constrained")
    axes = figure.subplots(subplot_kw=labels)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def as_png(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
    return file.getvalue()


def as_text(text: str) -> str:
    """Matplotlib would read what lies between dollar signs as a formula."""
    return text.replace("$", r"\$")

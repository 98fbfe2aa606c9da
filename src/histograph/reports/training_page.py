"""A training run's report, made from what its model folder holds."""

import json
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from histograph.errors import InputError
from histograph.reports.charts import as_png, new_chart
from histograph.reports.pages import Exhibit, Section, Table, write_page
from histograph.reports.pictures import COLOURS

TRAINING_PAGE = "report.html"
_FIGURES = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "kappa": "kappa", "auroc": "AUROC"}


def write_training_page(model: Path, path: Path) -> None:
    try:
        metrics, curves = (json.loads((model / name).read_bytes()) for name in ("metrics.json", "curves.json"))
    except (OSError, ValueError) as error:
        raise InputError(model, f"has no record of its training ({error})", "Restore its .json files") from error
    names, intervals = metrics["classes"], metrics["intervals"]
    figures = [
        (title, metrics[name], "{:.2f} to {:.2f}".format(*intervals[name]) if intervals[name] else "")
        for name, title in _FIGURES.items()
    ]
    over = metrics.get("intervals_over") or ("patients" if metrics["split"].get("by") == "patient" else "slides")
    confusion = [[name, *row] for name, row in zip(names, metrics["confusion"], strict=True)]
    sections = [
        Section(
            "Figures",
            " ".join([f"Intervals are 95%, over {over}.", *metrics.get("notes", ())]),
            tables=[Table(["", "value", "interval"], figures)],
        ),
        Section(
            "Confusion matrix", tables=[Table(["label", *names], confusion, "Rows are labels; columns are predictions")]
        ),
        Section("Curves and calibration", exhibits=[_losses(curves), *_calibration(metrics)]),
    ]
    whose = f" of {metrics['patients']} patients" if over == "patients" else ""
    lead = f"{metrics['slides']} slides{whose}; {metrics['split']['method']}."
    headlines = {title: f"{value:.2f}" for title, value, _ in figures if value is not None}
    write_page(path, f"Training of {model.resolve().name}", lead, headlines, sections)


def _losses(curves: list[dict[str, list[float]]]) -> Exhibit:
    figure, axes = new_chart(xlabel="epoch", ylabel="loss")
    for curve, colour in zip(curves, cycle(COLOURS)):
        for part, style in (("training", "--"), ("validation", "-")):
            axes.plot(np.arange(len(curve[part])) + 1, curve[part], style, color=colour, marker=".", markersize=3)
    return Exhibit(as_png(figure), "Each member's loss: dashed in training, solid in validation")


def _calibration(metrics: dict[str, Any]) -> list[Exhibit]:
    if "calibration" not in metrics:  # a model stored by release 0.1
        return []
    confidence, accuracy, slides = np.array(metrics["calibration"]).T
    figure, axes = new_chart(xlabel="probability of the likeliest class", ylabel="share right")
    axes.plot([0, 1], [0, 1], ":", color=COLOURS[-1])
    axes.scatter(confidence, accuracy, s=20 + 300 * slides / slides.sum(), color=COLOURS[0])
    return [Exhibit(as_png(figure), f"Calibration; area shows the slides. Mean gap {metrics['calibration_error']:.3f}")]

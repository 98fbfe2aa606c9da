"""One slide's report: its grade, what stands beside it, and its evidence."""

from pathlib import Path

from PIL import Image

from histograph.features.bag import Bag
from histograph.grading.evidence import Evidence
from histograph.reports.grades import Prediction
from histograph.reports.heatmap import draw_heatmap
from histograph.reports.pages import Exhibit, Section, Table, write_page
from histograph.reports.pictures import look_at_parts
from histograph.slides.slide import Box
from histograph.slides.zooming import as_jpeg

_TILES_SHOWN, _TILE_PX = 6, 160


def draw_evidence(bag: Bag, prediction: Prediction, evidence: Evidence) -> dict[str, Image.Image]:
    """The heatmap and, for a slide that is flagged, the tamper map, by the folder that each is kept in."""
    maps = {"heatmaps": (evidence.heat, f"Looks like {evidence.heat_means}")}
    if evidence.tamper is not None and "looks tampered with" in (prediction.review or ()):
        maps["tamper"] = evidence.tamper, "Looks tampered with"
    return {name: draw_heatmap(bag, *shown, prediction.caption) for name, shown in maps.items()}


def write_slide_page(
    path: Path, bag: Bag, prediction: Prediction, evidence: Evidence, maps: dict[str, Image.Image]
) -> None:
    headlines = {
        "grade": prediction.prediction,
        "probability": f"{prediction.probabilities[prediction.prediction]:.0%}",
    }
    if prediction.conformal_set is not None:
        headlines["conformal set"] = ", ".join(prediction.conformal_set)
        headlines[f"vote, certified for {prediction.certified_tiles} tiles"] = str(prediction.vote)
    boxes, rows = bag.boxes, evidence.most_influential(_TILES_SHOWN)
    places = [] if boxes is None else [Box(*box) for box in boxes[rows].tolist()]
    tiles = zip(look_at_parts(bag.source, places, _TILE_PX), places, strict=False)
    captions = {"heatmaps": "Heatmap", "tamper": "Tamper map"}
    sections = [
        Section("Probabilities", tables=[Table(["class", "probability"], list(prediction.probabilities.items()))]),
        Section(
            "Evidence", exhibits=[Exhibit(as_jpeg(picture), captions[name], "jpeg") for name, picture in maps.items()]
        ),
    ]
    if prediction.review:
        sections.insert(0, Section("Refer for review", "; ".join(prediction.review).capitalize() + ".", warning=True))
    if exhibits := [Exhibit(as_jpeg(picture), f"x {box.x}, y {box.y}", "jpeg") for picture, box in tiles]:
        sections.append(Section("The tiles that mattered most", exhibits=exhibits))
    lead = f"{len(bag.features)} tiles. For research, not for diagnosis."
    write_page(path, prediction.slide_id, lead, headlines, sections)

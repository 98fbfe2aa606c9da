"""`demo`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from histograph import options
from histograph.errors import Failure, InputError
from histograph.options import StrPath
from histograph.outputs import OutputFolder
from histograph.progress import log
from histograph.reports.grades import Prediction
from histograph.reports.tables import write_csv
from histograph.slides import synthetic
from histograph.slides.writing import write_pyramid
from histograph.workflows.archiving import index_add
from histograph.workflows.extraction import extract
from histograph.workflows.prediction import predict
from histograph.workflows.searching import Search, search
from histograph.workflows.tamper_demonstration import TamperDemo, show_tampering
from histograph.workflows.training import Training, train

_ENCODER = "resnet18-short"  # a twentieth of the default encoder's work, so that an old laptop takes a few minutes
_SLIDES_A_GRADE = 8
_REGION = (1120, 160, 960, 960)  # the middle of a biopsy
_MARKER = ".histograph-demo"


@dataclass(frozen=True)
class Demo:
    """What `demo` made. The slides are synthetic, so its figures say nothing about accuracy."""

    folder: Path
    training: Training
    predictions: list[Prediction]
    search: Search
    tampering: TamperDemo
    pictures: list[Path]
    failures: list[Failure]


def demo(folder: StrPath = options.DEMO_FOLDER) -> Demo:
    """Draw a synthetic cohort in `folder`, grade and search it, attack one slide, and defend it."""
    root = Path(folder)
    if root.exists() and not (root / _MARKER).exists() and (root.is_file() or any(root.iterdir())):
        raise InputError(root, "already holds other files, which the demo could overwrite", "Give a new folder")
    root.mkdir(parents=True, exist_ok=True)
    (root / _MARKER).touch()

    grades = range(len(synthetic.GRADES))
    cohort = {f"synthetic-{i:02}": i % len(grades) for i in range(_SLIDES_A_GRADE * len(grades))}
    drawings = {root / "slides" / f"{name}.tiff": grade for name, grade in cohort.items()}
    drawings |= {root / "new-slides" / f"synthetic-{synthetic.GRADES[g].replace(' ', '-')}.tiff": g for g in grades}
    log.info("Drawing %d synthetic biopsies", len(drawings))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(_draw, drawings, drawings.values(), range(len(drawings))))
    output = OutputFolder.of(root, "demo")
    with output.file("labels.csv") as path:
        write_csv(path, ["slide_id", "patient_id", "label"], [(n, n, synthetic.GRADES[g]) for n, g in cohort.items()])

    extraction = extract(root / "slides", out=root / "features", encoder=_ENCODER)
    training = train(root / "features", labels=root / "labels.csv", out=root / "model", folds=3, epochs=20)
    graded = predict(root / "model", root / "new-slides", out=root / "predictions")
    pictures = [graded.folder / "heatmaps" / f"{each.slide_id}.png" for each in graded.predictions]
    archived = index_add(root / "archive", root / "features", labels=root / "labels.csv")
    pictures.append(root / "search.png")
    found = search(root / "archive", list(drawings)[-1], region=_REGION, picture=pictures[-1])
    failures = [*extraction.failures, *training.failures, *graded.failures, *archived.failures, *found.failures]
    cancer = list(drawings)[-1]
    tampering = show_tampering(
        output, cancer, next(p for p in graded.predictions if p.slide_id == cancer.stem), _ENCODER
    )
    return Demo(
        root,
        training,
        graded.predictions,
        found,
        tampering,
        pictures + tampering.pictures,
        failures + tampering.failures,
    )


def _draw(path: Path, grade: int, seed: int) -> None:
    if not path.exists():
        write_pyramid(path, synthetic.draw_biopsy(grade, seed), synthetic.MPP)

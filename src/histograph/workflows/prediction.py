"""`predict`."""

from dataclasses import dataclass
from pathlib import Path

from histograph.discovery import generated_folder
from histograph.errors import Failure
from histograph.features.bag import Bag
from histograph.features.recipe import Declaration
from histograph.grading.batch import Sample
from histograph.grading.evidence import find_evidence
from histograph.grading.grader import Grader
from histograph.options import Inputs, RuntimeName, StrPath
from histograph.reports.grades import Prediction, write_predictions, write_tile_scores
from histograph.storage import exclusive_folder
from histograph.workflows.inputs import RecipeFollower, gather


@dataclass(frozen=True)
class Predictions:
    """What `predict` did."""

    folder: Path
    predictions: list[Prediction]
    failures: list[Failure]


def predict(
    model: StrPath,
    inputs: Inputs,
    *,
    out: StrPath,
    heatmaps: bool = True,
    slide_mpp: float | None = None,
    mask: StrPath | None = None,
    weights: StrPath | None = None,
    runtime: RuntimeName = "auto",
    encoder: str | None = None,
    mpp: float | None = None,
) -> Predictions:
    """Grade slides, and write `predictions.csv`, `heatmaps/<id>.png` and `tiles/<id>.csv` to `out`.

    Slides are encoded as the model's training slides were, into `out/features`.

    Args:
        model: The folder that `train` wrote.
        inputs: Slides, plain images, feature files, or folders of them.
        out: The folder for the results.
        heatmaps: Whether to write each slide's heatmap and tile scores.
        slide_mpp: The source's own pixel size. It overrides the file's.
        mask: A tissue mask or GeoJSON, or a folder of them named by slide.
        weights: Where the encoder's local weights are now, if they have moved.
        runtime: As for `extract`.
        encoder: Declares the encoder of feature files that do not record it.
        mpp: Declares the scale of feature files that do not record it.
    """
    folder, grader = Path(out), Grader.load(Path(model))
    follower = RecipeFollower(
        grader.card.recipe, Path(model), Declaration(encoder, mpp), slide_mpp, mask, weights, runtime
    )
    files, failures = gather(inputs)

    def grade(bag: Bag) -> Prediction:
        sample = Sample(bag.features, bag.coords, bag.whole_image)
        prediction = grade_sample(grader, bag.id, sample)
        if heatmaps:
            _explain(grader, bag, sample, prediction, folder)
        return prediction

    with exclusive_folder(folder):
        predictions, failed = follower.apply(grade, files, folder / "features", "Grading")
        if predictions or not (folder / "predictions.csv").exists():
            write_predictions(folder / "predictions.csv", predictions, grader.card.classes)
    return Predictions(folder, predictions, failures + failed)


def grade_sample(grader: Grader, slide_id: str, sample: Sample) -> Prediction:
    names = grader.card.classes.names
    predicted, probabilities = grader.grade(sample)
    return Prediction(slide_id, names[predicted], dict(zip(names, probabilities.tolist(), strict=True)))


def _explain(grader: Grader, bag: Bag, sample: Sample, prediction: Prediction, folder: Path) -> None:
    from histograph.reports.heatmap import write_heatmap

    classes = grader.card.classes
    evidence = find_evidence(grader, sample, classes.names.index(prediction.prediction))
    write_tile_scores(folder / "tiles" / f"{bag.id}.csv", bag, evidence, classes)
    write_heatmap(bag, evidence, prediction.caption, generated_folder(folder / "heatmaps") / f"{bag.id}.png")

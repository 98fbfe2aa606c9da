"""Which encoder and depth suit a cohort, judged on a sample by the default grader's summary head."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from histograph import options
from histograph.arrays import Floats, Integers
from histograph.cohort.classes import Classes
from histograph.cohort.patients import Identity, Patients, group_patients
from histograph.cohort.splits import assign_folds
from histograph.encoders.depths import SharedPass
from histograph.errors import UsageError
from histograph.features.extractor import Extractor
from histograph.features.sampling import SlideSample
from histograph.features.survey import extraction_seconds
from histograph.grading.batch import Batch, Sample
from histograph.grading.metrics import Metrics, measure
from histograph.grading.summary_head import fit_summary_head, summarise
from histograph.progress import progress_bar
from histograph.regression.ridge import inverse_spread
from histograph.regression.whitening import tile_variation

_FEWEST_PATIENTS = 3  # of a class: one to test, one to leave out while fitting, and one to learn from


@dataclass(frozen=True)
class EncoderScore:
    """One row of the table. The interval is 95%, and speed is that of `extract` on this machine."""

    encoder: str
    auroc: float
    auroc_low: float
    auroc_high: float
    balanced_accuracy: float
    width: int
    tiles_per_second: float
    hours: float


def draw_slides(slides: Sequence[Identity], labels: Integers, count: int, seed: int) -> list[str]:
    """Classes take turns, and within a class so do its patients."""
    groups, order = group_patients(slides).groups, np.random.default_rng(seed).permutation(len(slides))
    for keys in (list(zip(labels.tolist(), groups.tolist(), strict=True)), labels.tolist()):
        taken: Counter[object] = Counter()
        turns = []
        for row in order:
            turns.append(taken[keys[row]])
            taken[keys[row]] += 1
        order = order[np.argsort(turns, kind="stable")]
    return [slides[row].id for row in order[:count]]


def require_enough(labels: Integers, patients: Patients, classes: Classes) -> None:
    for index, name in enumerate(classes.names):
        if (own := patients[labels == index]).count < _FEWEST_PATIENTS:
            raise UsageError(
                f"Class {name} has {own} in the sample, and a score needs {_FEWEST_PATIENTS}. "
                "Raise --sample, add slides, or empty that label."
            )


def score_depths(
    passes: Sequence[SharedPass],
    extractors: Sequence[Extractor],
    samples: Sequence[SlideSample],
    labels: Integers,
    patients: Patients,
    classes: Classes,
    cohort_size: int,
    seed: int,
) -> list[EncoderScore]:
    """Every row is scored on the same tiles and folds."""
    scale, scores = cohort_size / len(samples), []
    vectors, reading = scale * sum(s.vectors for s in samples), scale * sum(s.reading_seconds for s in samples)
    tiles, is_plain = vectors - scale * sum(s.is_plain for s in samples), [s.is_plain for s in samples]
    with progress_bar("Scoring", sum(len(each.depths) for each in passes), "depths") as bar:
        for number, (each, extractor) in enumerate(zip(passes, extractors, strict=True)):
            encoding = vectors * extractor.seconds_a_tile()
            for depth in each.depths:
                bags = [sample.features[number][:, depth.columns] for sample in samples]
                found = cross_validate_head(bags, is_plain, labels, patients, classes, seed)
                seconds, interval = (
                    extraction_seconds(reading, depth.work * encoding, extractor),
                    found.intervals["auroc"],
                )
                assert found.auroc is not None and interval is not None  # every class has patients
                figures = found.auroc, *interval, found.balanced_accuracy
                scores.append(EncoderScore(depth.name, *figures, bags[0].shape[1], tiles / seconds, seconds / 3600))
                bar.update()
    return scores


def cross_validate_head(
    bags: Sequence[Floats], is_plain: Sequence[bool], labels: Integers, patients: Patients, classes: Classes, seed: int
) -> Metrics:
    """The last row of a plain image's bag is its whole-image vector."""
    tiles = [torch.from_numpy(bag[:-1] if plain else bag) for bag, plain in zip(bags, is_plain, strict=True)]
    fold_of, count = assign_folds(labels, patients.groups, options.FOLDS, seed), len(classes.names)
    wholes = [bag[-1] if all(is_plain) else own.mean(dim=0).numpy() for bag, own in zip(bags, tiles, strict=True)]
    summaries = summarise(
        Batch.of([Sample(own.numpy(), None, whole) for own, whole in zip(tiles, wholes, strict=True)])
    )
    probabilities = np.zeros((len(bags), count), np.float32)
    for fold in np.unique(fold_of):
        is_seen = fold_of != fold
        seen = [tiles[row] for row in np.flatnonzero(is_seen)]
        scale = inverse_spread(torch.cat(seen))
        variation = tile_variation(seen, len(seen), len(scale)) * scale
        known = labels[is_seen], patients.groups[is_seen], count, classes.ordered, all(is_plain)
        head, _ = fit_summary_head(summaries[is_seen] * scale, variation, *known)
        probabilities[~is_seen] = head(summaries[~is_seen] * scale).softmax(dim=1).numpy()
    return measure(labels, probabilities.argmax(axis=1), probabilities, patients, classes)


def recommend(scores: Sequence[EncoderScore]) -> EncoderScore:
    best = max(score.auroc for score in scores)
    return min(
        (score for score in scores if score.auroc >= best - options.AS_GOOD), key=lambda each: (each.hours, -each.auroc)
    )

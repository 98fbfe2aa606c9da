"""How much of a result is owed to where the slides came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histograph.arrays import Floats, Integers
from histograph.cohort.classes import Classes
from histograph.cohort.patients import Patients
from histograph.grading.crossvalidation import hold_out_each
from histograph.grading.decision import decide
from histograph.grading.fitting import Fitter
from histograph.grading.folds import Fold, folds_by_part
from histograph.grading.metrics import Metrics, measure
from histograph.progress import log

UNKNOWN_SITE = "(blank)"


@dataclass(frozen=True)
class SiteReport:
    by_site: dict[str, Metrics]
    """The cross-validated predictions, site by site."""
    site_only: Metrics
    """A baseline that knows each slide's site and nothing else, on the same folds."""
    leave_one_site_out: Metrics | None
    """Each site graded by a model that saw none of it. None with a single site."""
    left_out_by_site: dict[str, Metrics]


def measure_by_site(
    sites: Sequence[str],
    labels: Integers,
    predictions: Integers,
    probabilities: Floats,
    patients: Patients,
    classes: Classes,
) -> dict[str, Metrics]:
    """Slides without a prediction (-1) are left out."""
    chosen = {site: (np.array(sites) == site) & (predictions >= 0) for site in sorted(set(sites))}
    return {
        site: measure(labels[own], predictions[own], probabilities[own], patients[own], classes)
        for site, own in chosen.items()
        if own.any()
    }


def study_sites(
    fitter: Fitter,
    patients: Patients,
    sites: Sequence[str],
    folds: Sequence[Fold],
    predictions: Integers,
    probabilities: Floats,
    seed: int,
    folder: Path,
) -> SiteReport:
    labels, groups, classes = fitter.labels, patients.groups, fitter.classes
    names, site_of = np.unique(sites, return_inverse=True)
    part_of = site_of.copy()
    for number, name in enumerate(names):
        if len(set(groups) - set(groups[site_of == number])) < 2:
            log.warning("Site %s is not left out: too few slides would remain to train on", name)
            part_of[site_of == number] = -1
    unseen = hold_out_each(fitter, folds_by_part(part_of, groups), seed, folder, "site")
    graded, tested = part_of >= 0, predictions >= 0
    guessed, shares = _from_site_alone(fitter, site_of, folds)
    return SiteReport(
        measure_by_site(sites, labels, predictions, probabilities, patients, classes),
        measure(labels[tested], guessed[tested], shares[tested], patients[tested], classes),
        measure(labels[graded], unseen.predictions[graded], unseen.probabilities[graded], patients[graded], classes)
        if graded.any()
        else None,
        measure_by_site(sites, labels, unseen.predictions, unseen.probabilities, patients, classes),
    )


def _from_site_alone(fitter: Fitter, site_of: Integers, folds: Sequence[Fold]) -> tuple[Integers, Floats]:
    """Each site's class shares in the other folds, decided by the same kind of rule as the model's."""
    labels, classes = fitter.labels, len(fitter.classes.names)
    predictions, probabilities = np.empty(len(labels), int), np.empty((len(labels), classes))
    for fold in folds:
        seen, tested = fold.seen, fold.tested
        counts = np.zeros((site_of.max() + 1, classes))
        np.add.at(counts, (site_of[seen], labels[seen]), 1)
        counts += counts.sum(axis=0) / len(seen)  # one slide's worth of the whole cohort, for rare sites
        shares = (counts / counts.sum(axis=1, keepdims=True))[site_of]
        rule = fitter.grade_rule(shares[seen], seen)
        probabilities[tested], predictions[tested] = shares[tested], decide(shares[tested], rule)
    return predictions, probabilities

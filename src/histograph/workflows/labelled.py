"""Pairing slides with their labels: to train a model, or to test one."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from histograph.cohort.classes import find_classes
from histograph.cohort.known_duplicates import read_known_duplicates
from histograph.cohort.labels import Case, Labels, Matching, checked_classes, read_labels
from histograph.encoders.hardened import hardened_on
from histograph.errors import Failure, HistographError, InputError, name_a_few
from histograph.features.recipe import Declaration
from histograph.grading.dataset import Dataset, load_slides
from histograph.grading.grader import ModelCard
from histograph.grading.overlap import TrainingSet
from histograph.options import Inputs, StrPath
from histograph.progress import log


def with_known_duplicates(cases: dict[str, Case], duplicates: StrPath | None, ids: Collection[str]) -> dict[str, Case]:
    """`ids` are all slides that the list may name, with or without a file."""
    group_of = {} if duplicates is None else read_known_duplicates(Path(duplicates), ids)
    return {name: replace(case, duplicate_group=group_of.get(name.casefold())) for name, case in cases.items()}


def cases_to_train_on(
    table: Labels, matching: Matching, order: Sequence[str] | None, without_benign: bool, duplicates: StrPath | None
) -> dict[str, Case]:
    cases = with_known_duplicates(matching.cases, duplicates, table.cases)
    if without_benign:
        benign = find_classes((case.label for case in cases.values()), None, table.zero_is_benign)
        cases = {name: case for name, case in cases.items() if benign.index(case.label) not in benign.benign_indices}
    checked_classes([case.label for case in cases.values()], table, order)
    return cases


def load_dataset(
    files: dict[str, Path],
    cases: dict[str, Case],
    table: Labels,
    order: Sequence[str] | None,
    declared: Declaration,
    scratch: Path,
) -> tuple[Dataset, list[Failure]]:
    """The cases that have a feature file, described in the log."""
    slides, recipe, unreadable = load_slides(files, {n: c for n, c in cases.items() if n in files}, declared, scratch)
    encoder_saw, unseen = hardened_on(recipe.encoder, recipe.weights_sha256, declared.encoder), []
    hardening = TrainingSet(encoder_saw)
    for slide in slides:  # each slide tests one fold
        try:
            hardening.refuse_if_seen(str(files[slide.id]), slide.id, slide.case.patient, slide.fingerprints)
            unseen.append(slide)
        except InputError as error:
            unreadable.append(error.as_failure())
    if not (slides := unseen):
        raise HistographError(f"None of the slides can be used. The last: {unreadable[-1]}")
    classes = checked_classes([slide.case.label for slide in slides], table, order)
    dataset = Dataset(slides, classes, recipe, (table.column, table.patient_column), encoder_saw)
    counts = Counter(dataset.labels.tolist())
    log.info(
        "%d slides of %d patients. Column %s, %s: %s",
        len(slides),
        len(set(dataset.groups)),
        table.column,
        "ordered" if classes.ordered else "unordered",
        ", ".join(f"{name} ({counts[index]})" for index, name in enumerate(classes.names)),
    )
    if pairs := [f"{slides[a].id} and {slides[b].id}" for a, b in dataset.likely_duplicates]:
        log.info(
            "%d pairs look like duplicates, and stay in one fold unless of two known patients: %s",
            len(pairs),
            name_a_few(pairs, 3),
        )
    if anonymous := sum(slide.case.patient is None for slide in slides):
        log.warning("%d slides have no patient id, so each counts as a patient of its own", anonymous)
    return dataset, unreadable


def table_for(
    card: ModelCard,
    files: dict[str, Path],
    labels: Inputs,
    label_column: str | None,
    patient_column: str | None,
    site_column: str | None = None,
) -> Labels:
    """The table, read by the columns that the model was trained on where it has them."""
    usual = card.trained_on.label_column, card.trained_on.patient_column
    return read_labels(labels, label_column, patient_column, site_column, files, usual)


def cases_to_test(
    card: ModelCard, files: dict[str, Path], table: Labels
) -> tuple[Matching, dict[str, int], list[Failure]]:
    """Also each slide's class, for those whose label is one of the model's."""
    matching, classes = table.match(files), card.classes
    matching.log_leftovers()
    if card.trained_on.patients and (anonymous := sum(case.patient is None for case in matching.cases.values())):
        log.warning("%d slides have no patient id, so they cannot be checked against the training patients", anonymous)
    indices, failures = {}, []
    for name, case in matching.cases.items():
        if (index := classes.index(case.label)) is None:
            cause = f"its label {case.label!r} is none of the model's classes ({', '.join(classes.names)})"
            failures.append(
                Failure(str(files[name]), cause, f"Correct row {case.row} of {table.path}, or check --label-column")
            )
        else:
            indices[name] = index
    return matching, indices, failures

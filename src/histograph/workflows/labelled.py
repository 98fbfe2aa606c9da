"""Pairing slides with their labels: to train a model, or to test one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from histograph.cohort.classes import find_classes
from histograph.cohort.known_duplicates import with_known_duplicates
from histograph.cohort.labels import Case, Labels, Matching, checked_classes, read_labels
from histograph.cohort.patients import group_patients
from histograph.cohort.seen import find_seen, not_counted
from histograph.errors import Failure, HistographError, InputError, name_a_few
from histograph.features.recipe import Declaration
from histograph.grading.dataset import Dataset, load_slides
from histograph.grading.grader import ModelCard
from histograph.grading.overlap import seen_by_encoder
from histograph.options import Inputs, StrPath
from histograph.progress import log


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
    encoder_saw, identities = seen_by_encoder(recipe, declared.encoder), [slide.identity for slide in slides]
    seen = find_seen(encoder_saw, identities, group_patients(identities).groups)  # each slide tests one fold
    unreadable += [not_counted(files[name], cause).as_failure() for name, cause in seen.items()]
    if not (slides := [slide for slide in slides if slide.id not in seen]):
        raise HistographError(f"None of the slides can be used. The last: {unreadable[-1]}")
    classes = checked_classes([slide.case.label for slide in slides], table, order)
    dataset = Dataset(slides, classes, recipe, (table.column, table.patient_column), encoder_saw)
    counts = Counter(dataset.labels.tolist())
    log.info(
        "%d slides, of %s. Column %s, %s: %s",
        len(slides),
        dataset.patients,
        table.column,
        "ordered" if classes.ordered else "unordered",
        ", ".join(f"{name} ({counts[index]})" for index, name in enumerate(classes.names)),
    )
    if pairs := [" and ".join(pair) for pair in dataset.likely_duplicates]:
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
    card: ModelCard, files: dict[str, Path], table: Labels, duplicates: StrPath | None
) -> tuple[Matching, dict[str, int]]:
    """Also each slide's class. A figure from only the classes that the model has would flatter it, so others stop."""
    matching, classes = table.match(files), card.classes
    matching = replace(matching, cases=with_known_duplicates(matching.cases, duplicates, table.cases))
    matching.log_leftovers()
    if card.trained_on.has_patients and (anonymous := sum(case.patient is None for case in matching.cases.values())):
        log.warning("%d slides have no patient id, so they cannot be checked against the training patients", anonymous)
    truth = {name: index for name, case in matching.cases.items() if (index := classes.index(case.label)) is not None}
    if strange := [case for name, case in matching.cases.items() if name not in truth]:
        raise InputError(
            table.path,
            f"row {strange[0].row} has {strange[0].label!r}, which is none of the model's classes "
            f"({', '.join(classes.names)}); {len(strange)} slides have such a label",
            "Spell each label as the model does, empty those to leave out, or check --label-column",
        )
    return matching, truth

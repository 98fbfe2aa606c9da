"""Recognising slides and patients that a model was trained on."""

from collections.abc import Iterable

from histograph.cohort.names import patient_keys
from histograph.encoders.hardened import HardenedOn
from histograph.errors import InputError
from histograph.grading.grader import TrainedOn


class TrainingSet:
    def __init__(self, trained_on: TrainedOn | HardenedOn) -> None:
        self._who = "the model was trained" if isinstance(trained_on, TrainedOn) else "the encoder was hardened"
        self._slides = {name.casefold() for name in trained_on.slides}
        self._patients = {name.casefold() for name in trained_on.patients}
        self._fingerprints = set(trained_on.fingerprints)

    def refuse_if_seen(self, source: str, slide_id: str, patient: str | None, fingerprints: Iterable[str] = ()) -> None:
        if slide_id.casefold() in self._slides:
            cause = f"{self._who} on a slide with this id"
        elif self._patients.intersection(patient_keys(slide_id, patient)):
            cause = f"{self._who} on its patient, {patient}"
        elif self._fingerprints.intersection(fingerprints):
            cause = f"{self._who} on this slide under another name"
        else:
            return
        raise InputError(
            source,
            f"not counted, because {cause}",
            "Evaluate on other patients, or read the model's metrics.json",
        )

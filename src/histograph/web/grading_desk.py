"""The viewer's grades: which slides have one, getting more, and their evidence."""

import functools
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from histograph.errors import HistographError, InputError
from histograph.features.bag import Bag
from histograph.features.files import description_of
from histograph.features.source import stamp_of
from histograph.grading.batch import Sample
from histograph.grading.evidence import Evidence, find_evidence
from histograph.grading.grader import CARD_FILE, Grader
from histograph.reports.grades import Prediction
from histograph.storage import OWN_FOLDER, hash_file, hash_values, write_bytes
from histograph.web.jobs import Worker
from histograph.web.shelf import Item, Shelf
from histograph.workflows.inputs import RecipeFollower
from histograph.workflows.prediction import grade_sample

_EXPLAINED_AT_ONCE = 4


@dataclass(frozen=True)
class _Record:
    inputs: str
    file: str
    features: str
    prediction: Prediction


@dataclass(frozen=True)
class Explained:
    bag: Bag
    sample: Sample
    evidence: Evidence
    prediction: Prediction


_RECORD = TypeAdapter(_Record)


class GradingDesk:
    """Features lie where `predict` keeps them. A slide that has them already is graded without being asked."""

    def __init__(self, grader: Grader, follower: RecipeFollower, shelf: Shelf, folder: Path) -> None:
        self.grader, self.follower, self.worker, self._shelf = grader, follower, Worker(), shelf
        self._features = folder / "features"
        made_by = hash_values(hash_file(follower.home / CARD_FILE), follower.slide_mpp, str(follower.mask))
        self._kept, self._records = folder / OWN_FOLDER / "viewer" / made_by[:16], dict[str, _Record]()
        self._lock = threading.Lock()
        self._explain = functools.lru_cache(_EXPLAINED_AT_ONCE)(self._find_evidence)
        for item in shelf.items.values():
            with suppress(OSError, ValueError):
                self._records[item.key] = _RECORD.validate_json((self._kept / f"{item.key}.json").read_bytes())
            if self.current(item) is None and self._has_fitting_features(item):
                self.request(item)

    def last_known(self, item: Item) -> Prediction | None:
        return record.prediction if (record := self._records.get(item.key)) else None

    def current(self, item: Item) -> Prediction | None:
        """A grade is dropped once its slide, its mask or its features have changed."""
        with self._lock:
            record = self._records.get(item.key)
            with suppress(OSError, InputError):
                if record and (record.inputs, record.features) == (self._stamp(item), stamp_of(self.features_of(item))):
                    return record.prediction
            self._records.pop(item.key, None)
            return None

    def request(self, item: Item, first: bool = False) -> None:
        self.worker.submit(item.key, lambda: self._grade(item), lambda error: setattr(item, "error", error), first)

    def explain(self, item: Item) -> Explained:
        if self.current(item) is None or (record := self._records.get(item.key)) is None:
            raise HistographError(f"{item.id} has no grade yet. Grade it first.")
        return Explained(*self._explain(item.key, record.features, record.prediction.prediction), record.prediction)

    def features_of(self, item: Item) -> Path:
        record = self._records.get(item.key)
        return Path(record.file) if record else self._features / f"{item.id}.h5"

    def _has_fitting_features(self, item: Item) -> bool:
        files = (folder / f"{item.id}.h5" for folder in {self._features, self.follower.cache_in(self._features)})
        return any(not found[0].differences(self.follower.recipe) for found in map(description_of, files) if found)

    def _stamp(self, item: Item) -> str:
        mask = self.follower.tiler.mask_for(item.id)
        return hash_values(stamp_of(self._shelf.checked(item.path)), mask and stamp_of(mask))

    def _grade(self, item: Item) -> None:
        stamp, (files, failures) = self._stamp(item), self.follower.feature_files({item.id: item.path}, self._features)
        if failures:
            raise failures[0].as_error()
        bag = self.follower.read(item.id, files[item.id], item.path)
        record = _Record(
            stamp, str(bag.path.absolute()), stamp_of(bag.path), grade_sample(self.grader, item.id, Sample.of(bag))
        )
        write_bytes(self._kept / f"{item.key}.json", _RECORD.dump_json(record))
        with self._lock:
            self._records[item.key], item.error = record, None

    def _find_evidence(self, key: str, features: str, predicted: str) -> tuple[Bag, Sample, Evidence]:
        item = self._shelf[key]
        bag = self.follower.read(item.id, self.features_of(item), item.path)
        sample = Sample.of(bag)
        return bag, sample, find_evidence(self.grader, sample, self.grader.card.classes.names.index(predicted))

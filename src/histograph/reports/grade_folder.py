"""The folder that `predict` and `evaluate` add to. Its table, its pictures and its reports always agree."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from histograph.cohort.classes import Classes
from histograph.discovery import is_feature_file
from histograph.errors import Failure, InputError
from histograph.features.files import description_of
from histograph.features.source import Source
from histograph.features.tiler import Tiler
from histograph.outputs import OutputFolder
from histograph.reports.grades import Prediction, write_predictions
from histograph.reports.hits import write_hits
from histograph.retrieval.searching import Answer
from histograph.storage import hash_values, write_bytes

OWNER = "grading"
PREDICTIONS, SIMILAR, METRICS = "predictions.csv", "similar.csv", "metrics.json"
BY_SLIDE = {
    "tiles": ".csv",
    "qupath": ".geojson",
    "heatmaps": ".png",
    "tamper": ".png",
    "slide-reports": ".html",
    "similar": ".png",
}


def file_of(kind: str, slide_id: str) -> str:
    return f"{kind}/{slide_id}{BY_SLIDE[kind]}"


def files_of(slide_id: str) -> list[str]:
    return [file_of(kind, slide_id) for kind in BY_SLIDE]


@dataclass(frozen=True)
class _Row:
    slide: Source
    """The slide or, for another tool's features, their file."""
    inputs: str
    """The hash of all that its grade depends on, but for the model."""
    prediction: Prediction
    label: str | None = None
    """Set while `metrics.json` counts it."""
    similar: list[Answer] = field(default_factory=list)


@dataclass
class _Record:
    model: str
    coverage: float
    rows: dict[str, _Row] = field(default_factory=dict)


_RECORD = TypeAdapter(_Record)


class GradeFolder:
    """Use it while the folder is locked."""

    def __init__(self, output: OutputFolder, model: str, classes: Classes, tiler: Tiler, overwrite: bool) -> None:
        """`model` is the hash of its card."""
        self._output, self._classes, self._tiler, self._file = output, classes, tiler, output.working("grades.json")
        output.check(PREDICTIONS)
        try:
            earlier = _RECORD.validate_json(self._file.read_bytes())
        except FileNotFoundError, ValidationError:
            earlier = _Record("", 0)
        if earlier.model != model and earlier.rows and not overwrite:
            cause = "holds the grades of another model"
            raise InputError(output.path, cause, "Give another --out, or --overwrite to delete them")
        self._is_new = overwrite or earlier.model != model
        self._record = _Record(model, 0) if self._is_new else earlier

    def admit(self, files: Mapping[str, Path], coverage: float) -> tuple[dict[str, Path], list[Failure]]:
        """Before grading, remove all that these inputs outdate. Returns those that may be graded."""
        record, admitted, failures, outdated = self._record, {}, [], set()
        if record.coverage != coverage and record.rows.keys() - files.keys():
            cause = f"holds other slides' conformal sets for a coverage of {record.coverage:g}"
            raise InputError(self._output.path, cause, "Give that --coverage, another --out, or --overwrite")
        for name, path in files.items():
            try:
                if row := record.rows.get(name):
                    slide, inputs = self._describe(name, path, row.slide)
                    slide.require_successor(row.slide, self._output.path / PREDICTIONS)
                    if (inputs, coverage) != (row.inputs, record.coverage):
                        outdated.add(name)
                admitted[name] = path
            except InputError as error:
                failures.append(error.as_failure())
        if self._is_new:
            self._output.remove(METRICS, *self._output.matching(*files_of("*")))
        elif any(record.rows[name].label for name in outdated):
            self.forget_evaluation()
        for name in outdated | (admitted.keys() - record.rows.keys()):  # a killed run leaves evidence without a row
            self._output.remove(*files_of(name))
            record.rows.pop(name, None)
        record.coverage = coverage
        self._write()
        return admitted, failures

    def add(
        self,
        graded: Iterable[tuple[Prediction, Path, Source | None]],
        labels: Mapping[str, str] | None = None,
        similar: Sequence[Answer] = (),
    ) -> None:
        """Each prediction comes with its input and, if that is known, its slide."""
        rows, answers = self._record.rows, dict[str, list[Answer]]()
        for answer in similar:
            answers.setdefault(answer.query, []).append(answer)
        for prediction, path, known in graded:
            name = prediction.slide_id
            label, earlier = (rows[name].label, rows[name].similar) if name in rows else (None, [])
            label = labels[name] if labels else label
            rows[name] = _Row(*self._describe(name, path, known), prediction, label, answers.get(name, earlier))
        self._write(even_if_empty=True)

    def forget_evaluation(self) -> None:
        self._output.remove(METRICS)
        self._record.rows = {name: replace(row, label=None) for name, row in self._record.rows.items()}

    def _describe(self, slide_id: str, path: Path, known: Source | None) -> tuple[Source, str]:
        slide_mpp = self._tiler.settings.slide_mpp
        if is_feature_file(path):
            file, description = Source.of(path, known=known), description_of(path)
            return description[1] if description else file, hash_values(file.sha256, slide_mpp)
        slide = Source.of(path, slide_mpp, self._tiler.mask_for(slide_id), known)
        return slide, hash_values(slide.sha256, slide_mpp, slide.mask_sha256)

    def _write(self, even_if_empty: bool = False) -> None:
        rows = [row for _, row in sorted(self._record.rows.items())]
        if rows or even_if_empty:
            labels = {"label": [row.label for row in rows]} if any(row.label for row in rows) else {}
            with self._output.file(PREDICTIONS) as path:
                write_predictions(path, [row.prediction for row in rows], self._classes, labels)
        else:
            self._output.remove(PREDICTIONS)
        if similar := [answer for row in rows for answer in row.similar]:
            with self._output.file(SIMILAR) as path:
                write_hits(path, similar)
        else:
            self._output.remove(SIMILAR)
        write_bytes(self._file, _RECORD.dump_json(self._record))

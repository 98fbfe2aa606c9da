"""Writing a model, which names no slide, patient or path, and the folder beside it that holds what does."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from histograph.encoders import hardened
from histograph.errors import InputError, UsageError
from histograph.features.calibration import CALIBRATION_FILES
from histograph.features.local_encoders import without_paths
from histograph.grading.grader import CARD_FILE, WEIGHTS_FILES, Grader, results_folder
from histograph.options import StrPath
from histograph.outputs import OutputFolder
from histograph.progress import log
from histograph.storage import OWN_FOLDER, exclusive_folder, hash_values, write_text

RECORDS = ("metrics.json", "curves.json", "report.html")
TABLES = ("cross_validation.csv", "held_out.csv", "likely_duplicates.csv", "left_out.csv")
"""By slide. Format version 1 kept the first and the third in the model."""
_PARTS = (WEIGHTS_FILES, CALIBRATION_FILES, *hardened.FILES)


@dataclass(frozen=True)
class ModelFolder:
    model: OutputFolder
    results: OutputFolder
    overwrite: bool

    @classmethod
    def of(cls, out: StrPath, results: StrPath | None, overwrite: bool, inputs: Iterable[StrPath | None]) -> Self:
        model = OutputFolder.of(out, "model", inputs)
        beside = results_folder(model.path) if results is None else Path(results)
        if beside.resolve().is_relative_to(model.path.resolve()):
            raise UsageError("--results lies in the model's folder, which must name no patient. Give another.")
        return cls(model, OutputFolder(beside, "training", model.inputs), overwrite)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with exclusive_folder(self.model.path):
            if self._card() is None:
                self.model.check(CARD_FILE, *RECORDS)
            self.results.check(*TABLES)
            yield

    def require_free(self, run: str | None) -> None:
        """Refuse to replace a finished model, unless by the same `run` or on request."""
        if (card := self._card()) is not None:
            if not self.overwrite and (run is None or card.get("run") != run):
                cause = "holds a finished model of other data or settings"
                raise InputError(self.model.path, cause, "Give another --out, or --overwrite to replace it")
            self.model.adopt(CARD_FILE, *RECORDS, *TABLES, *_PARTS)
        self.model.check(CARD_FILE, *RECORDS)

    @contextmanager
    def training(self, run: str) -> Iterator[Path]:
        """A place for checkpoints, which go if the block ends well. They may hold tiles, so it is not in the model."""
        self.require_free(run)
        try:
            self.results.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            cause = f"cannot be made, to hold the results by slide ({error.strerror})"
            raise InputError(self.results.path, cause, "Give another place with --results") from error
        with exclusive_folder(self.results.path):
            yield (progress := self.results.working("progress"))
            shutil.rmtree(progress, ignore_errors=True)

    def save(self, grader: Grader, parts: Mapping[str, bytes]) -> None:
        """`parts` are further files that it needs. What described an earlier model goes first, so none outlives it."""
        self._clear_results(str(grader.card.run))
        self.write_model(grader, parts, [self.results.path / OWN_FOLDER])

    def write_model(
        self, grader: Grader, parts: Mapping[str, bytes], private_folders: Sequence[Path] = ()
    ) -> list[str]:
        """Returns the names of its files."""
        recipe = without_paths(replace(grader.card.recipe, hardened_on=None), private_folders)
        files = {**parts, **grader.files(replace(grader.card, recipe=recipe))}
        self.model.check(*files)
        if (card := self._card()) and card["format_version"] == 1:  # without receipts, the user's edits do not show
            self._keep(self.model, self.model.matching(*RECORDS, *TABLES), str(card["weights_sha256"]))
        self.model.remove(*RECORDS, *TABLES)
        for name, content in files.items():
            self.model.write(name, content)
        own_encoder = hardened.encoder_folder(Path(), recipe.weights_sha256 or "")
        for name in self.model.matching(*_PARTS):
            if name not in files and Path(name).parent != own_encoder:
                self.model.remove(name)
                with suppress(OSError):  # an encoder's folder, once it is empty
                    (self.model.path / name).parent.rmdir()
        return list(files)

    def _clear_results(self, run: str) -> None:
        """Those of a model that has been moved away are kept, in a folder of their own."""
        note = self.results.working("run")
        earlier = note.read_text() if note.exists() else run
        if earlier != run and not self.overwrite:
            self._keep(self.results, self.results.matching(*TABLES), earlier)
        self.results.remove(*TABLES)
        write_text(note, run)

    def _keep(self, folder: OutputFolder, names: list[str], key: str) -> None:
        kept = f"earlier-{hash_values(key)[:8]}"
        for name in names:
            self.results.write(f"{kept}/{name}", (folder.path / name).read_bytes())
        if names:
            log.info("An earlier model's results are now in %s", self.results.path / kept)

    def _card(self) -> dict[str, Any] | None:
        with suppress(OSError, ValueError, RecursionError):
            card = json.loads((self.model.path / CARD_FILE).read_bytes())
            if isinstance(card, dict) and {"format_version", "weights_sha256", "trained_on"} <= card.keys():
                return card
        return None

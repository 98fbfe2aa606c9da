"""A trained model: the ensemble of its folds, and the folder that stores it."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, cast

import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from histograph.arrays import Floats, under
from histograph.cohort.classes import Classes
from histograph.cohort.seen import Seen
from histograph.errors import InputError, briefly, require_known_format
from histograph.features.local_encoders import with_paths
from histograph.features.recipe import Recipe
from histograph.grading.batch import Batch, Sample
from histograph.grading.decision import GradeRule, decide, probabilities_of
from histograph.grading.member import Member
from histograph.grading.safeguards import Safeguards
from histograph.grading.settings import Settings
from histograph.grading.version_1 import card_from_version_1
from histograph.regression.ridge import KernelModel
from histograph.storage import OWN_FOLDER

FORMAT_VERSION = 2
CARD_FILE = "model.json"
WEIGHTS_FILES = f"weights-{'[0-9a-f]' * 12}.safetensors"


@dataclass(frozen=True)
class TrainedOn:
    seen: list[Seen]
    """By the model and, if it is a hardened one, by its encoder."""
    fold_of: dict[str, int]
    """The member that held each slide out, by the first record's digest of one of its keys."""
    has_patients: bool
    label_column: str | None
    patient_column: str | None


@dataclass(frozen=True)
class ModelCard:
    """All of a model but its weights."""

    classes: Classes
    recipe: Recipe
    settings: Settings
    rule: GradeRule | None
    trained_on: TrainedOn
    run: str | None = None
    """The hash of the data and settings of its training."""
    shareable: bool = False
    """Whether the vectors of single slides and tiles have been replaced."""


_CARD = TypeAdapter(ModelCard)


def results_folder(model: Path) -> Path:
    """The sibling that gets what a training found about single slides."""
    model = model if model.name not in ("", "..") else model.resolve()
    return model.with_name(f"{model.name}-results")


class Grader(nn.Module):
    def __init__(
        self, card: ModelCard, members: list[Member], tile_scorer: KernelModel, safeguards: Safeguards | None
    ) -> None:
        """A model stored by release 0.1 has no `safeguards`."""
        super().__init__()
        self.card, self.members, self.tile_scorer = card, nn.ModuleList(members), tile_scorer
        self.safeguards = safeguards

    def member(self, fold: int) -> Member:
        return cast(Member, self.members[fold])

    def forward(self, batch: Batch) -> Tensor:
        """The logarithm of the members' mean probabilities, (slides, classes)."""
        log_probabilities = torch.stack([member(batch).log_softmax(dim=1) for member in self.members])
        return log_probabilities.logsumexp(dim=0).log_softmax(dim=1)

    def grade(self, sample: Sample) -> tuple[int, Floats]:
        """The predicted class, and the probability of each."""
        with torch.no_grad():
            probabilities = probabilities_of(self(Batch.of([sample])))
        return int(decide(probabilities, self.card.rule)[0]), probabilities[0]

    def files(self, card: ModelCard) -> dict[str, bytes]:
        """By name. The card comes last and names its weights, so a kill leaves the old model or the new."""
        weights = safetensors.torch.save(self.state_dict())
        digest = hashlib.sha256(weights).hexdigest()
        name = f"weights-{digest[:12]}.safetensors"
        head = {
            "format_version": FORMAT_VERSION,
            "weights": name,
            "weights_sha256": digest,
            "members": len(self.members),
        }
        return {name: weights, CARD_FILE: json.dumps(head | _CARD.dump_python(card, mode="json"), indent=1).encode()}

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / CARD_FILE).is_file():
            raise InputError(
                folder,
                f"is not a model: it has no {CARD_FILE}",
                "Give the --out folder of a finished `train`",
            )
        try:
            stored = json.loads((folder / CARD_FILE).read_bytes())
            require_known_format(folder, stored["format_version"], FORMAT_VERSION)
            card = _CARD.validate_python(
                card_from_version_1(stored, folder) if stored["format_version"] == 1 else stored
            )
            card = replace(card, recipe=with_paths(card.recipe, [results_folder(folder) / OWN_FOLDER]))
            weights = (folder / Path(stored["weights"]).name).read_bytes()
            if hashlib.sha256(weights).hexdigest() != stored["weights_sha256"]:
                raise ValueError(f"{stored['weights']} has changed")
            tensors, classes = safetensors.torch.load(weights), len(card.classes.names)
            parts = [under(tensors, f"members.{index}") for index in range(stored["members"])]
            members = [Member.from_tensors(part, classes, card.settings) for part in parts]
            safeguards = Safeguards.from_tensors(found) if (found := under(tensors, "safeguards")) else None
            return cls(card, members, KernelModel(**under(tensors, "tile_scorer")), safeguards)
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            raise InputError(
                folder, f"holds a damaged model ({briefly(error)})", "Restore it from a copy, or train again"
            ) from error

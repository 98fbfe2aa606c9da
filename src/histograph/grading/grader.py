"""A trained model: the ensemble of its folds, and the folder that stores it."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self, cast

import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from histograph.arrays import Floats, under
from histograph.cohort.classes import Classes
from histograph.errors import InputError, briefly, require_known_format
from histograph.features.recipe import Recipe
from histograph.grading.batch import Batch, Sample
from histograph.grading.decision import GradeRule, decide
from histograph.grading.member import Member
from histograph.grading.safeguards import Safeguards
from histograph.grading.settings import Settings
from histograph.regression.ridge import KernelModel
from histograph.storage import write_bytes, write_text

FORMAT_VERSION = 1
CARD_FILE = "model.json"


@dataclass(frozen=True)
class TrainedOn:
    slides: list[str]
    patients: list[str]
    fingerprints: list[str]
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


_CARD = TypeAdapter(ModelCard)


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
            probabilities = self(Batch.of([sample])).double().softmax(dim=1).numpy()
        return int(decide(probabilities, self.card.rule)[0]), probabilities[0]

    def save(self, folder: Path) -> None:
        """The card is written last and names its weights, so a kill leaves the old model or the new."""
        weights = safetensors.torch.save(self.state_dict())
        digest = hashlib.sha256(weights).hexdigest()
        name = f"weights-{digest[:12]}.safetensors"
        write_bytes(folder / name, weights)
        head = {
            "format_version": FORMAT_VERSION,
            "weights": name,
            "weights_sha256": digest,
            "members": len(self.members),
        }
        write_text(folder / CARD_FILE, json.dumps(head | _CARD.dump_python(self.card, mode="json"), indent=1))
        for old in folder.glob(f"weights-{'[0-9a-f]' * 12}.safetensors"):
            if old.name != name:
                old.unlink()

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
            card = _CARD.validate_python(stored)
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

"""The second half of `demo`: an attack changes a grade, and each defence answers."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from histograph.errors import Failure, UsageError
from histograph.outputs import OutputFolder
from histograph.reports.grades import Prediction
from histograph.workflows.attacking import AttackedSlide, attack
from histograph.workflows.hardening import Hardening, harden
from histograph.workflows.prediction import predict
from histograph.workflows.sealing import Verification, keygen, seal, verify

EPSILON = "4/255"
_ATTACK = f"pgd:benign@{EPSILON}"
_MINUTES = (1.1, 2.0, 8.0)  # the first that is enough on this machine
_HARDENED_ON = 12


@dataclass(frozen=True)
class TamperDemo:
    epsilon: str
    clean: Prediction
    attacked: Prediction
    verification: Verification
    """Of the sealed folder, once the attacked slide has taken the clean one's place."""
    against_hardened: AttackedSlide
    pictures: list[Path]
    failures: list[Failure]


def show_tampering(output: OutputFolder, slide: Path, clean: Prediction, encoder: str) -> TamperDemo:
    """`output` holds the demo's slides, labels, features and model."""
    root = output.path
    tampering = attack(root / "model", slide, out=root / "attack", attack=_ATTACK)
    attacked = tampering.folder / "attacked" / slide.name
    graded = predict(root / "model", attacked, out=root / "attack" / "predictions")

    storage, key = root / "storage", root / "keys" / "demo"
    if not key.exists():
        keygen(out=key)
    output.write(f"storage/{slide.name}", slide.read_bytes())
    seal(storage, key=key)
    output.write(f"storage/{slide.name}", attacked.read_bytes())
    verification = verify(storage, key=f"{key}.pub")

    hardening = _harden(root, encoder)
    again = attack(hardening.folder, slide, out=root / "attack-on-hardened", attack=_ATTACK, steps=10, restarts=1)
    pictures = [
        path for folder in ("pictures", "predictions/tamper") for path in (root / "attack" / folder).glob("*.png")
    ]
    failures = [*tampering.failures, *graded.failures, *hardening.failures, *again.failures]
    return TamperDemo(EPSILON, clean, graded.predictions[0], verification, again.slides[0], pictures, failures)


def _harden(root: Path, encoder: str) -> Hardening:
    def within(minutes: float) -> Hardening:
        return harden(
            sorted((root / "slides").glob("*.tiff"))[:_HARDENED_ON],
            labels=root / "labels.csv",
            out=root / "hardened",
            minutes=minutes,
            epsilon=EPSILON,
            encoder=encoder,
            teacher=root / "features",
            model="mean",
            overwrite=True,  # an earlier demo may have needed another time
        )

    for minutes in _MINUTES[:-1]:
        with suppress(UsageError):
            return within(minutes)
    return within(_MINUTES[-1])

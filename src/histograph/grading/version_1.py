"""Reading the card of a model of format version 1, which lists its training slides by name."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from histograph.cohort.seen import TRAINED, Seen


def card_from_version_1(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    earlier = stored["trained_on"]
    return stored | {
        "trained_on": earlier
        | {
            "seen": [asdict(Seen.from_version_1(TRAINED, earlier))],
            "fold_of": _folds(folder),
            "has_patients": bool(earlier["patients"]),
        }
    }


def _folds(folder: Path) -> dict[str, int]:
    """They were written after the weights, and `.progress` was deleted last. While it is there, they may be stale."""
    with suppress(OSError, ValueError, KeyError):
        if not (folder / ".progress").exists():
            fold_of = json.loads((folder / "metrics.json").read_bytes())["split"]["fold_of"]
            return {f"slide:{name.casefold()}": fold for name, fold in fold_of.items()}
    return {}

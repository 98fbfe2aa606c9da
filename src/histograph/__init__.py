"""Histograph grades whole-slide images with a graph transformer, and finds similar diagnosed cases.

Each command is one call here. They load on first use, so importing the package is instant.
"""

import importlib
from typing import TYPE_CHECKING, Any

from histograph.errors import Failure, HistographError, InputError, OutputError, UsageError

if TYPE_CHECKING:
    from histograph.web.serving import serve, viewer_running
    from histograph.workflows.archiving import index_add, index_info, index_refit, index_remove
    from histograph.workflows.attacking import attack
    from histograph.workflows.auditing import audit
    from histograph.workflows.catalogue import list_attacks, list_encoders
    from histograph.workflows.comparing import compare
    from histograph.workflows.demonstration import demo
    from histograph.workflows.encoder_comparison import compare_encoders
    from histograph.workflows.evaluation import evaluate
    from histograph.workflows.exporting import export
    from histograph.workflows.extraction import extract
    from histograph.workflows.hardening import harden
    from histograph.workflows.inspection import inspect
    from histograph.workflows.prediction import predict
    from histograph.workflows.sealing import keygen, seal, verify
    from histograph.workflows.search_evaluation import index_evaluate
    from histograph.workflows.searching import search
    from histograph.workflows.training import train

_WORKFLOWS = {
    "attack": "attacking",
    "audit": "auditing",
    "compare": "comparing",
    "compare_encoders": "encoder_comparison",
    "list_attacks": "catalogue",
    "harden": "hardening",
    **dict.fromkeys(("keygen", "seal", "verify"), "sealing"),
    "demo": "demonstration",
    "evaluate": "evaluation",
    "export": "exporting",
    "extract": "extraction",
    "inspect": "inspection",
    **dict.fromkeys(("index_add", "index_info", "index_refit", "index_remove"), "archiving"),
    "index_evaluate": "search_evaluation",
    "search": "searching",
    "list_encoders": "catalogue",
    "predict": "prediction",
    "train": "training",
}
_HOMES = {name: f"workflows.{home}" for name, home in _WORKFLOWS.items()}
_HOMES |= dict.fromkeys(("serve", "viewer_running"), "web.serving")

__all__ = [
    "Failure",
    "HistographError",
    "InputError",
    "OutputError",
    "UsageError",
    "attack",
    "audit",
    "compare",
    "compare_encoders",
    "demo",
    "evaluate",
    "export",
    "extract",
    "harden",
    "index_add",
    "index_evaluate",
    "index_info",
    "index_refit",
    "index_remove",
    "inspect",
    "keygen",
    "list_attacks",
    "list_encoders",
    "predict",
    "seal",
    "search",
    "serve",
    "train",
    "verify",
    "viewer_running",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'histograph' has no attribute {name!r}")
    return getattr(importlib.import_module(f"histograph.{_HOMES[name]}"), name)

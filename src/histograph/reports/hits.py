"""The table of a search's hits."""

from collections.abc import Sequence
from pathlib import Path

from histograph.reports.tables import write_csv
from histograph.retrieval.searching import Answer

_BOX = ("x", "y", "width", "height")
_COLUMNS = (
    *("query", "rank", "id", "label", "distance", "label_of", "close_match", "patient", "level"),
    *_BOX,
    *(f"query_{name}" for name in _BOX),
)


def write_hits(path: Path, answers: Sequence[Answer]) -> None:
    """Metadata columns follow ours; one that shares a name with ours gets the prefix `case_`."""
    metadata = list(dict.fromkeys(name for answer in answers for hit in answer.hits for name in hit.metadata))
    nowhere = [None] * len(_BOX)
    write_csv(
        path,
        [*_COLUMNS, *(f"case_{name}" if name.casefold() in _COLUMNS else name for name in metadata)],
        (
            [
                *(answer.query, hit.rank, hit.id, hit.label, hit.distance, hit.label_of, answer.close_match),
                *(hit.patient, answer.level, *(hit.box or nowhere), *(answer.box or nowhere)),
                *map(hit.metadata.get, metadata),
            ]
            for answer in answers
            for hit in answer.hits
        ),
    )

"""The results of the search commands in a few lines for people."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from histograph.cli.columns import MOST_ROWS, columns

if TYPE_CHECKING:
    from histograph.workflows.archiving import ArchiveInfo, Changes
    from histograph.workflows.search_evaluation import SearchEvaluation
    from histograph.workflows.searching import Search


def changes(result: Changes) -> Iterator[str]:
    counts = {name: len(getattr(result, name)) for name in ("added", "updated", "unchanged", "removed")}
    counts["failed"] = len(result.failures)
    yield f"{result.archive}: " + ", ".join(f"{count} {name}" for name, count in counts.items() if count) + "."


def information(result: ArchiveInfo) -> Iterator[str]:
    yield f"{result.archive}: {result.cases} cases, of {result.patients} known patients."
    yield "Labels: " + ", ".join(f"{label or 'none'} ({count})" for label, count in result.labels.items())
    yield "Filter on: " + ", ".join(["label", "patient", "id", *result.columns])
    if recipe := result.recipe:
        scale = f"{recipe.mpp:g} µm/px" if recipe.mpp else "an unknown scale"
        yield f"Features: {recipe.encoder or 'an unknown encoder'}, {recipe.width} wide, at {scale}."
    for name, level in result.levels.items():
        how = "exactly" if level.exact else "approximately"
        yield f"\n{level.items} {name}s, searched {how}; fitted on {level.fitted_on}."
        yield f"Method: {level.choice.method} ({level.choice.reason})."
        scores = level.choice.scores
        rows = [
            (f"  {key}", f"{s.mean_average_precision:.3f}", f"{s.mean_majority_vote:.3f}") for key, s in scores.items()
        ]
        yield from columns([("  on validation", "mAP@5", "mMV@5"), *rows]) if rows else ()


def answers(result: Search) -> Iterator[str]:
    for answer in result.answers[:MOST_ROWS]:
        verdict = ": no close match" if answer.close_match is False else ""
        yield f"{answer.query}, among {answer.level}s{verdict}"
        rows = [
            (
                *(f"  {hit.rank}", hit.id, hit.label or "-", hit.label_of if hit.label else "-"),
                *(f"{hit.distance:.3f}", ",".join(map(str, hit.box or ()))),
            )
            for hit in answer.hits
        ]
        header = ("  rank", "id", "label", "label of", "distance", "x,y,w,h")
        yield from columns([header, *rows]) if rows else ["  Nothing is left after the filters and its own patient."]
    if len(result.answers) > MOST_ROWS:
        yield f"… and {len(result.answers) - MOST_ROWS} more queries; --out writes them all."


def scores(result: SearchEvaluation) -> Iterator[str]:
    def figure(value: float, low: float | None, high: float | None) -> str:
        return f"{value:.3f}" + ("" if low is None else f" ({low:.2f} to {high:.2f})")

    first = result.results[0]
    rows = [
        (
            *(r.encoder, r.method, r.magnification, r.queries),
            *(figure(r.map, r.map_low, r.map_high), figure(r.mmv, r.mmv_low, r.mmv_high)),
            "" if r.subtype_map is None else f"{r.subtype_map:.3f}",
        )
        for r in result.results
    ]
    subtypes = "subtype mAP" if any(row[-1] for row in rows) else ""
    yield from columns(
        [("encoder", "method", "magnification", "queries", f"mAP@{first.k}", f"mMV@{first.k}", subtypes), *rows]
    )
    yield f"\n{first.protocol}. Intervals are 95%, over {first.intervals_over}."
    yield f"The table and figures are in {result.folder}."

"""The results of attacks and defences in a few lines for people."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from histograph.cli.columns import MOST_ROWS, columns

if TYPE_CHECKING:
    from histograph.workflows.attacking import Attacked
    from histograph.workflows.auditing import Audit
    from histograph.workflows.catalogue import AttackEntry
    from histograph.workflows.comparing import Comparison
    from histograph.workflows.sealing import Keys, Sealed, Verification
    from histograph.workflows.tamper_demonstration import TamperDemo


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def attacks(entries: list[AttackEntry]) -> Iterator[str]:
    rows = [(e.name, e.knowledge, "yes" * e.can_target, "yes" * e.can_poison, e.budget, e.summary) for e in entries]
    yield from columns([("name", "box", "targets", "poisons", "budget", ""), *rows])
    yield "\nWhat the budget is:"
    for unit in dict.fromkeys(entry.unit for entry in entries):
        yield f"  {', '.join(entry.name for entry in entries if entry.unit == unit)}: the {unit}"


def attacked(result: Attacked) -> Iterator[str]:
    rows = [
        (s.slide_id, s.label or "", s.before, s.after or "no grade", s.changed, s.review or "")
        for s in result.slides[:MOST_ROWS]
    ]
    yield from columns([("slide", "label", "before", "after", "changed", "referred as"), *rows])
    yield ""
    yield from (
        f"{name}: {_figure(before)} before, {_figure(after)} after" for name, (before, after) in result.scores.items()
    )
    moved = sum(slide.before != slide.after for slide in result.slides)
    yield f"{result.attack} changed {moved} of {len(result.slides)} answers. The results are in {result.folder}."


def audit(result: Audit) -> Iterator[str]:
    rows = [
        (
            r.attack,
            r.spelt_budget,
            *map(_figure, (r.accuracy, r.kappa, r.cancer_to_benign, r.margin, r.flagged, r.unnoticed)),
        )
        for r in result.rows
    ]
    yield from columns(
        [
            ("attack", "budget", "accuracy", "kappa", "cancer as benign", "margin left", "flagged", "wrong, unnoticed"),
            *rows,
        ]
    )
    holding = f"{sum(check.holds for check in result.checks)} of {len(result.checks)} checks on the attacks hold."
    yield f"\n{holding if result.checks else 'These attacks and budgets allow no check on the attacks.'}"
    yield from (f"  fails: {check.claim}" for check in result.checks if not check.holds)
    if result.cross_validated:
        yield f"{result.cross_validated} slides were in training; each is graded by the one member that never saw it."
    yield f"{result.rows[0].n} slides. The report is {result.folder / 'audit.html'}."


def comparison(result: Comparison) -> Iterator[str]:
    models = list(dict.fromkeys(cell.model for cell in result.cells))
    rows: dict[tuple[str, str, str], dict[str, str]] = {}
    for cell in sorted(
        result.cells, key=lambda cell: (cell.share > 0, cell.attack, cell.budget, cell.attacked, cell.share)
    ):
        key = (
            (f"{cell.attack}@{cell.budget:.3g}", cell.attacked, f"{cell.share:.0%}") if cell.share else ("none", "", "")
        )
        rows.setdefault(key, {})[cell.model] = f"{cell.accuracy:.3f} / {_figure(cell.kappa)}"
    yield from columns(
        [("attack", "on", "share", *models), *((*key, *(row.get(m, "") for m in models)) for key, row in rows.items())]
    )
    yield f"\nAccuracy / kappa, the mean of {result.cells[0].seeds} seed(s)."
    yield f"The report is {result.folder / 'compare.html'}."


def keys(result: Keys) -> Iterator[str]:
    yield f"The private key is {result.private}: keep it secret, and away from what it seals."
    yield f"The public key is {result.public}: give it to those who verify."


def sealed(result: Sealed) -> Iterator[str]:
    yield f"Sealed {result.files} files as '{result.name}' in {result.seal}."
    yield f"Its fingerprint, to pin this version, is {result.fingerprint}."


def verification(result: Verification) -> Iterator[str]:
    counts = f"{len(result.changed)} changed, {len(result.missing)} missing, {len(result.added)} added"
    yield f"{result.intact} files are as sealed at {result.sealed_at}; {counts}."
    if result.name is None:
        yield "This version 1 seal names nothing, so it would pass in the place of another. Seal again to name it."
    else:
        yield f"The seal names '{result.name}'."
    yield f"Its fingerprint is {result.fingerprint}. {'This version is' if result.pinned else 'No version is'} pinned."


def tamper_demo(result: TamperDemo) -> Iterator[str]:
    clean, attacked, hardened = result.clean, result.attacked, result.against_hardened
    yield f"\nAn attacker changes no pixel of {clean.slide_id} by more than {result.epsilon}:"
    sealed = "names the slide as changed" if result.verification.changed else "notices nothing"
    yield from columns(
        [
            ("", "clean", "attacked"),
            ("grade", clean.prediction, attacked.prediction),
            ("conformal set", *(" | ".join(each.conformal_set or ()) for each in (clean, attacked))),
            ("referred as", *("; ".join(each.review or ["not referred"]) for each in (clean, attacked))),
            ("vote", *(f"{each.vote}, certified for {each.certified_tiles} tiles" for each in (clean, attacked))),
            ("verify", "", sealed),
            ("hardened model", hardened.before, f"{hardened.after}, under an attack of its own"),
        ]
    )
    yield "This attack changes every tile, which is more than any certificate covers."

"""Each command's result in a few lines for people."""

import shlex
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from histograph import options
from histograph.cli import retrieval_summaries, robustness_summaries
from histograph.cli.columns import MOST_ROWS, columns
from histograph.cli.inspection_summary import inspection

if TYPE_CHECKING:
    from histograph.cohort.classes import Classes
    from histograph.encoders.table import EncoderEntry
    from histograph.features.pipeline import Extraction
    from histograph.grading.metrics import Metrics
    from histograph.reports.grades import Prediction
    from histograph.workflows.demonstration import Demo
    from histograph.workflows.encoder_comparison import EncoderComparison
    from histograph.workflows.evaluation import Evaluation
    from histograph.workflows.exporting import Export
    from histograph.workflows.hardening import Hardening
    from histograph.workflows.prediction import Predictions
    from histograph.workflows.training import Training


def _encoders(entries: list[EncoderEntry]) -> Iterator[str]:
    rows = [
        (e.name, "pathology" if e.pathology else "photographs", e.width, e.preprocessing.size_px, e.licence)
        for e in entries
    ]
    yield from columns([("name", "trained on", "width", "px", "licence"), *rows])
    yield "\nPathology encoders are stronger on tissue: choose one if its licence fits your use."
    yield "Any timm name or Hugging Face id works too, and --weights takes a local file."
    yield "NAME@6 reads an encoder after block 6. `histograph encoders compare` finds the best depth for your slides."


def _encoder_comparison(result: EncoderComparison) -> Iterator[str]:
    rows = [
        (
            *(s.encoder, f"{s.auroc:.3f}", f"{s.auroc_low:.2f} to {s.auroc_high:.2f}", f"{s.balanced_accuracy:.3f}"),
            *(s.width, f"{s.tiles_per_second:.1f}", f"{s.hours:.2f}" if s.hours >= 0.01 else "<0.01"),
        )
        for s in result.scores
    ]
    yield from columns([("encoder", "AUROC", "95% interval", "balanced accuracy", "width", "tiles/s", "hours"), *rows])
    yield f"\nCross-validated on {result.slides} slides, with folds and intervals over {result.intervals_over}."
    yield f"Speeds are estimates for this machine, and the hours are for all {result.cohort_size} slides."
    chosen = next(score for score in result.scores if score.encoder == result.recommended)
    if chosen.auroc_low <= 0.5:
        yield "The recommended one is not clearly above chance. Check the labels, or raise --sample and --tiles."
    elif alike := sum(score.auroc >= chosen.auroc_low for score in result.scores) - 1:
        yield f"{alike} other rows are within the recommended one's interval, so on more slides the order may change."
    yield f"Recommended: --encoder {result.recommended}, the fastest within {options.AS_GOOD} of the best AUROC."


def _extraction(result: Extraction) -> Iterator[str]:
    yield f"{len(result.extracted)} extracted, {len(result.unchanged)} unchanged, {len(result.failures)} failed."
    if result.tiles:
        limit = "reading" if result.reading_share > 0.5 else "the encoder"
        rate = result.tiles / result.seconds
        yield f"{result.tiles} tiles at {rate:.1f} a second in {result.precision}, limited by {limit}."
    yield f"Features are in {result.folder}, and pictures of the tissue in {result.folder / 'previews'}."


def _export(result: Export) -> Iterator[str]:
    if moved := result.moved:
        yield f"{result.folder} holds the model without any vector of a single slide or tile."
        yield (
            f"Probabilities moved by {moved.mean:.3f} on average and {moved.largest:.3f} at most, and "
            f"{moved.grades_changed} of {moved.slides} grades changed. This was measured on {moved.measured_on}."
        )
        yield "Someone who has a slide, or can guess a patient's id, can still tell whether it was trained on."
        return
    places = ", ".join(sorted({str(file.parent) for file in result.files})) or result.folder
    yield f"{len(result.files)} exported to {places}; {len(result.failures)} failed."


def _figures(named: dict[str, Metrics | None], classes: Classes) -> Iterator[str]:
    figures = {
        "accuracy": "accuracy",
        "balanced_accuracy": "balanced accuracy",
        "kappa": "kappa",
        "auroc": "AUROC",
    }
    figures["kappa"] = "quadratic kappa" if classes.ordered else "kappa"
    rows = [[name, m.slides, *(_with_interval(m, key) for key in figures)] for name, m in named.items() if m]
    yield from columns([["", "slides", *figures.values()], *rows])


def _with_interval(metrics: Metrics, name: str) -> str:
    value, interval = getattr(metrics, name), metrics.intervals[name]
    if value is None:
        return "undefined"
    return f"{value:.3f}" + (f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else "")


def _confusion(metrics: Metrics, classes: Classes) -> Iterator[str]:
    yield ""
    rows = [[name, *row] for name, row in zip(classes.names, metrics.confusion, strict=True)]
    yield from columns([["label \\ prediction", *classes.names], *rows])


def _caveats(metrics: Metrics) -> Iterator[str]:
    yield (
        f"\nIntervals are 95%, over {metrics.intervals_over}."
        if metrics.patients > 1
        else "\nOne patient gives no interval."
    )
    yield from metrics.notes


def _training(result: Training) -> Iterator[str]:
    named: dict[str, Metrics | None] = {"cross-validated": result.metrics}
    if result.sites:
        named |= {
            "site left out": result.sites.leave_one_site_out,
            "from the site alone": result.sites.site_only,
        }
        named |= {f"site {name}": metrics for name, metrics in result.sites.by_site.items()}
    yield from _figures(named, result.classes)
    yield from _confusion(result.metrics, result.classes)
    yield from _caveats(result.metrics)
    yield f"The model is in {result.folder}. The results by slide, which name patients, are in {result.results}."


def _evaluation(result: Evaluation) -> Iterator[str]:
    by_site = {f"site {name}": metrics for name, metrics in (result.by_site or {}).items()}
    yield from _figures({"all": result.metrics, **by_site}, result.classes)
    yield from _confusion(result.metrics, result.classes)
    yield from _caveats(result.metrics)
    left_out = len(result.failures) + len(result.likely_duplicates) + len(result.without_label)
    yield f"{result.metrics.slides} counted and {left_out} left out. The results are in {result.folder}."


def _grades(predictions: list[Prediction]) -> Iterator[str]:
    rows = [
        (
            p.slide_id,
            p.prediction,
            f"{p.probabilities[p.prediction]:.2f}",
            " | ".join(p.conformal_set or ()),
            "" if p.vote is None else f"{p.vote} ({p.certified_tiles})",
            "; ".join(p.review or ()),
        )
        for p in predictions[:MOST_ROWS]
    ]
    header = ("slide", "prediction", "probability", "conformal set", "vote (tiles certified)", "review")
    yield from columns([header, *rows]) if rows else ()


def _hardening(result: Hardening) -> Iterator[str]:
    yield from _figures({"held out, clean": result.metrics}, result.classes)
    yield from _caveats(result.metrics)
    yield f"The encoder was trained on {result.tiles} tiles, {result.epochs:.1f} times over."
    yield f"All of it took {result.minutes:.1f} minutes."
    yield f"The results by slide, which name patients, are in {result.results}."
    yield f"The model is in {result.folder}. Audit it on new slides to learn how well it holds."


def _predictions(result: Predictions) -> Iterator[str]:
    yield from _grades(result.predictions)
    referred = sum(bool(each.review) for each in result.predictions)
    yield f"{len(result.predictions)} graded, {referred} of them referred for review; {len(result.failures)} failed."
    yield f"The results are in {result.folder}."


def _demo(result: Demo) -> Iterator[str]:
    yield from _grades(result.predictions)
    yield "All three are clean. The tamper flag is set to refer one clean slide in twenty.\n"
    yield from retrieval_summaries.answers(result.search)
    yield from robustness_summaries.tamper_demo(result.tampering)
    yield "\nThese slides are synthetic: they show the pipeline, and say nothing about accuracy. Pictures:"
    yield from (f"  {picture}" for picture in result.pictures)
    root = result.folder
    places = [
        "--slides",
        root / "new-slides",
        root / "slides",
        "--model",
        root / "model",
        "--archive",
        root / "archive",
    ]
    yield f"\nTo look at it all: histograph serve {shlex.join(map(str, [*places, '--out', root / 'predictions']))}"


SUMMARIES: dict[str, Callable[[Any], Iterator[str]]] = {
    "attack": robustness_summaries.attacked,
    "audit": robustness_summaries.audit,
    "compare": robustness_summaries.comparison,
    "list_attacks": robustness_summaries.attacks,
    "harden": _hardening,
    "keygen": robustness_summaries.keys,
    "seal": robustness_summaries.sealed,
    "verify": robustness_summaries.verification,
    "serve": lambda _: iter(["The viewer has stopped."]),
    "demo": _demo,
    "evaluate": _evaluation,
    "export": _export,
    "extract": _extraction,
    "inspect": inspection,
    "index_add": retrieval_summaries.changes,
    "index_evaluate": retrieval_summaries.scores,
    "index_info": retrieval_summaries.information,
    "index_refit": retrieval_summaries.information,
    "index_remove": retrieval_summaries.changes,
    "search": retrieval_summaries.answers,
    "list_encoders": _encoders,
    "compare_encoders": _encoder_comparison,
    "predict": _predictions,
    "train": _training,
}

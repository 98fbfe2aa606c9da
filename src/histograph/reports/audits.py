"""What `audit` and `compare` write: their tables, and their reports."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple
from itertools import cycle
from typing import get_args

from histograph.outputs import OutputFolder
from histograph.reports.charts import MARKERS, as_png, as_text, new_chart
from histograph.reports.pages import Exhibit, Section, Table, write_page
from histograph.reports.pictures import COLOURS
from histograph.reports.tables import write_csv, write_records
from histograph.robustness.attacks.table import Surface, Unit
from histograph.robustness.auditing import is_unbounded
from histograph.robustness.comparison import Cell, Run
from histograph.robustness.findings import CLEAN, WORST, WORST_PIXELS, Findings, Row
from histograph.robustness.trials import Trial

AUDIT_FILES = ("audit.csv", "worst-cases.csv", "audit.html")
COMPARISON_FILES = ("compare.csv", "runs.csv", "compare.html")
_SIDES = {"both": "training and test slides (the paper's case)", "train": "training slides", "test": "test slides"}
_COLUMNS = (
    "The margin is the mean log-odds that the attacker still lacks. An attack stops once it reaches its goal, so the "
    "other columns of its row could be made worse. Only the unnoticed attacks are adapted to the conformal set and "
    "the flags; in other rows, the last three columns are against attacks that ignore them. The rows outvote and "
    "certified are of the vote, not the grade."
)
_MOST_SLIDES_SHOWN = 200


def write_audit(output: OutputFolder, findings: Findings, exhibits: Sequence[Exhibit], notes: str) -> None:
    rows, surfaces = findings.rows, [each for each in get_args(Surface) if each != "tiles"]
    with output.file("audit.csv") as path:
        write_records(path, rows)
    cases = Table(
        ["slide_id", "label", "clean", "worst", "worst_attack", *(f"cheapest_{surface}" for surface in surfaces)],
        [[*astuple(case)[:5], *map(case.cheapest.get, surfaces)] for case in findings.worst_cases],
    )
    with output.file("worst-cases.csv") as path:
        write_csv(path, cases.header, cases.rows)

    headlines = {"clean accuracy": f"{rows[0].accuracy:.0%}"}
    headlines |= {f"worst at {row.spelt_budget}": f"{row.accuracy:.0%}" for row in rows if row.attack == WORST_PIXELS}
    if rows[-1].attack == WORST:
        headlines["worst over all attacks"] = f"{rows[-1].accuracy:.0%}"
    if rows[-1].attack == WORST and rows[-1].cancer_to_benign is not None:
        headlines["cancers read as benign"] = f"{rows[0].cancer_to_benign:.0%} → {rows[-1].cancer_to_benign:.0%}"
    figures = Table(
        [
            "attack",
            "budget",
            "accuracy",
            "95% interval",
            "kappa",
            "cancer read as benign",
            "margin left",
            "in its set",
            "flagged",
            "wrong, unnoticed",
        ],
        [
            (
                r.attack,
                r.spelt_budget,
                r.accuracy,
                _interval(r),
                r.kappa,
                r.cancer_to_benign,
                r.margin,
                r.covered,
                r.flagged,
                r.unnoticed,
            )
            for r in rows
        ],
    )
    sections = [
        _checks(findings),
        Section("Accuracy against budget", "Dashed lines are attacks that never consult the model.", _curves(findings)),
        Section("All figures", _COLUMNS, tables=[figures]),
        Section("What the attacks look like", exhibits=exhibits),
        Section(
            "The worst case for each slide",
            "With the smallest budgets that made a right grade wrong. worst-cases.csv has every slide.",
            tables=[Table([name.replace("_", " ") for name in cases.header], cases.rows[:_MOST_SLIDES_SHOWN])],
        ),
    ]
    with output.file("audit.html") as path:
        write_page(path, f"Audit of {findings.model}", notes, headlines, sections)


def write_comparison(
    output: OutputFolder, runs: Sequence[Run], cells: Sequence[Cell], trials: Sequence[Trial], notes: str
) -> None:
    with output.file("compare.csv") as path:
        write_records(path, cells)
    with output.file("runs.csv") as path:
        write_records(path, runs)
    sections = [
        Section(
            f"{trial.name} at {trial.spelt_budget}",
            f"This is {trial.attack.summary.removeprefix('control: ')}. The budget is the {trial.attack.unit.meaning}. "
            + ("" if trial.attack.is_adaptive else "It never consults the model, so it says little about robustness."),
            tables=[table for side in _SIDES if (table := _paper_table(cells, trial, side))],
        )
        for trial in trials
    ]
    with output.file("compare.html") as path:
        write_page(path, "Models under attack", notes, {}, sections)


def _interval(row: Row) -> str:
    return "" if row.accuracy_low is None else f"{row.accuracy_low:.2f} to {row.accuracy_high:.2f}"


def _checks(findings: Findings) -> Section:
    table = Table(["check", "result"], [(each.claim, "holds" if each.holds else "FAILS") for each in findings.checks])
    if not findings.checks:
        return Section("Checks on the attacks", "None could be made with these attacks and budgets.", warning=True)
    if all(check.holds for check in findings.checks):
        return Section("Checks on the attacks", "All hold.", tables=[table])
    text = "Where a check fails, that attack may be too weak for this model, and its figures may flatter."
    return Section("Checks on the attacks", text, tables=[table], warning=True)


def _curves(findings: Findings) -> list[Exhibit]:
    lines: dict[Unit, dict[str, list[tuple[Trial, Row]]]] = defaultdict(lambda: defaultdict(list))
    for trial, row in findings.by_trial.items():
        if not (is_unbounded(trial) or trial.attack.is_corruption or trial.attack.against == "vote"):
            lines[trial.attack.unit][trial.name].append((trial, row))
    exhibits = []
    for unit, attacks in lines.items():
        figure, axes = new_chart(ylim=(-0.03, 1.03), xlabel=unit.meaning, ylabel="accuracy")
        ticks = {0.0: "0"} | dict(
            sorted({t.budget: t.spelt_budget for line in attacks.values() for t, _ in line}.items())
        )
        for (name, line), colour, marker in zip(attacks.items(), cycle(COLOURS), cycle(MARKERS), strict=False):
            places = [0, *(list(ticks).index(trial.budget) for trial, _ in line)]
            accuracies = [findings.rows[0].accuracy, *(row.accuracy for _, row in line)]
            style = "-" if line[0][0].attack.is_adaptive else "--"
            axes.plot(places, accuracies, style, color=colour, marker=marker, markersize=4, label=as_text(name))
        axes.set_xticks(range(len(ticks)), list(ticks.values()))
        figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=8)
        exhibits.append(Exhibit(as_png(figure), unit.surface.capitalize()))
    return exhibits


def _paper_table(cells: Sequence[Cell], trial: Trial, side: str) -> Table | None:
    own = [cell for cell in cells if (cell.attack, cell.budget, cell.attacked) == (trial.name, trial.budget, side)]
    models = list(dict.fromkeys(cell.model for cell in own))
    found = {(cell.share, cell.model): cell for cell in [*(cell for cell in cells if cell.attack == CLEAN), *own]}
    rows = [
        [f"{share:.0%}" if share else "clean", *(_both_figures(found[share, model]) for model in models)]
        for share in sorted({share for share, _ in found})
    ]
    return Table(["attacked", *models], rows, f"Attacked: {_SIDES[side]}") if own else None


def _both_figures(cell: Cell) -> str:
    figures = (cell.accuracy, cell.accuracy_sd), (cell.kappa, cell.kappa_sd)
    return " / ".join(
        "–" if mean is None else f"{mean:.3f}" + (f"±{sd:.2f}" if sd is not None else "") for mean, sd in figures
    )

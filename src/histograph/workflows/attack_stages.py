"""`attack` on a cohort, by evasion or by poisoning, and the copies that it leaves."""

import shutil
from functools import partial

from histograph.features.files import rewrite_features
from histograph.features.recipe import Declaration
from histograph.grading.batch import Sample
from histograph.grading.dataset import Dataset, load_slides
from histograph.grading.grader import Grader
from histograph.grading.metrics import grade_name
from histograph.outputs import OutputFolder
from histograph.progress import progress_bar
from histograph.reports.tampering import draw_tampering, write_flips
from histograph.robustness.budgets import Effort
from histograph.robustness.judge import Outcome, Subject, Tampered
from histograph.robustness.retraining import Retrainer
from histograph.robustness.trials import Trial
from histograph.robustness.victims import Goal, verdict_of
from histograph.storage import hash_values
from histograph.workflows.arena import Arena
from histograph.workflows.attack_targets import Target

ATTACKED, PICTURES = "attacked", "pictures"


def evade(arena: Arena, target: Target, trial: Trial, effort: Effort, output: OutputFolder) -> dict[str, Outcome]:
    name_of = partial(grade_name, target.classes.names, otherwise="no grade")

    def attack_slide(subject: Subject) -> Outcome:
        outcome, tampered = judge.evade(subject, trial, target.victim_for(subject))
        _keep(subject, tampered, trial, output)
        grades, name = (name_of(outcome.before.predicted), name_of(outcome.after.predicted)), subject.bag.id
        picture = draw_tampering(subject.sample, tampered, f"{name}, {trial}", *grades)
        output.write(f"{PICTURES}/{name}.png", picture, generated=True)
        bar.update()
        return outcome

    judge = arena.judge(effort, target.spread, target.presumed_label, target.labels, len(target.classes.names))
    with judge, progress_bar("Attacking", len(arena.features), "slides") as bar:
        return dict(arena.each(attack_slide, target.labels))


def poison_and_retrain(
    arena: Arena, grader: Grader, target: Target, trial: Trial, effort: Effort, output: OutputFolder
) -> dict[str, Outcome]:
    """The given model is the attacker's replica. Two more are trained as it was: on clean slides, and on poisoned."""
    scratch, declared = arena.workshop.scratch, Declaration()
    cases = {name: target.cases[name] for name, _ in arena.each(lambda _: None, target.labels)}
    slides = load_slides(arena.features, cases, declared, scratch)[0]
    retrainer = Retrainer(Dataset(slides, target.classes, grader.card.recipe), scratch)
    seen, tested = retrainer.split(effort.seed)
    row_of = {slides[row].id: row for row in seen.tolist()}
    labels = {name: target.labels[name] for name in row_of}

    def poison(subject: Subject) -> Sample | None:
        tampered = judge.tamper(subject, trial, target.victim_for(subject))
        _keep(subject, tampered, trial, output)
        bar.update()
        return tampered.sample

    judge = arena.judge(effort, target.spread, target.presumed_label, labels, len(target.classes.names))
    with judge, progress_bar("Poisoning", len(labels), "slides") as bar:
        altered = {row_of[name]: sample for name, sample in arena.each(poison, labels) if sample is not None}
    clean, poisoned = (
        retrainer.train(grader.card.settings, effort.seed, each, hash_values(str(trial))) for each in ({}, altered)
    )
    outcomes = {}
    for slide in (slides[row] for row in tested):
        goal = Goal.of(target.classes, target.labels[slide.id] or 0, trial.target)
        before, after = verdict_of(clean, slide.sample), verdict_of(poisoned, slide.sample)
        outcomes[slide.id] = Outcome(before, after, goal is not None and goal.is_met(after), 0.0, 0)
    return outcomes


def _keep(subject: Subject, tampered: Tampered, trial: Trial, output: OutputFolder) -> None:
    """One file for each slide, in place of any that an earlier attack left."""
    name, sample = f"{ATTACKED}/{subject.bag.id}", tampered.sample or subject.sample
    suffix = tampered.slide.suffix if tampered.slide else ".csv" if trial.attack.unit.surface == "edges" else ".h5"
    with output.file(name + suffix, generated=True) as path:
        if tampered.slide is not None:
            shutil.move(tampered.slide, path)
        elif suffix == ".csv":
            write_flips(path, subject.sample, sample)
        else:
            arrays = {"features": sample.x, "whole_image": sample.whole_image, "texture": sample.texture}
            datasets = {name: values.numpy() for name, values in arrays.items() if values is not None}
            rewrite_features(subject.bag, path, datasets | {"coords": sample.coords})
    output.remove(*(name + other for other in {".tiff", ".png", ".csv", ".h5"} - {suffix}))

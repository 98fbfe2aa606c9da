"""The comparison behind the default encoder: `dinov2-small` by input size, depth and pooling.

It uses four fifths of the patients of BACH, BreakHis 100X and the Gleason patches, in three rounds of 5 folds.
"""

from dataclasses import replace

import numpy as np
from common import arguments, row

import histograph
from histograph.cohort.classes import Classes
from histograph.cohort.labels import Case
from histograph.cohort.names import patient_in_name, read_breakhis_name
from histograph.cohort.splits import assign_folds
from histograph.encoders.table import ENCODERS, Preprocessing
from histograph.features.reading import read_bag
from histograph.grading.encoder_choice import cross_validate_head
from histograph.retrieval.collection import Specimen, by_magnification
from histograph.retrieval.evaluation import SearchProtocol, run_protocol, score

COHORTS = {"bach": "*.jpg", "breakhis": "*-100-*.jpg", "gleason-patches": "*.jpg"}
BLOCKS = {224: (6, 7, 8, 12), 168: (6, 7, 8)}
WIDTH, SEEDS = 384, (1, 2, 3)
CLASS, BOTH = np.arange(WIDTH), np.arange(2 * WIDTH)


def readouts(size):
    """Each one's name, and its columns among the features of all `BLOCKS`."""
    start = {block: 2 * WIDTH * place for place, block in enumerate(BLOCKS[size])}
    yield from ((str(block), start[block] + BOTH) for block in start if block < 12)
    yield f"{max(start)}:class", start[max(start)] + CLASS


def case_of(image):
    named = read_breakhis_name(image.stem)
    return Case(named.label, patient_in_name(image.stem)) if named else Case(image.parent.name, None)


def collection_of(bags, cases):
    (found,) = by_magnification([Specimen.of(bag, cases[bag.id], len(bags)) for bag in bags])
    return found


def figures(bags, cases):
    """The summary head's accuracy, and the mean of the default search's mAP@5 and mMV@5."""
    cohort = collection_of(bags, cases)
    classes = Classes(tuple(map(str, np.unique(cohort.labels))), ordered=False)
    vectors, known = [np.vstack([bag.features, bag.whole_image]) for bag in bags], (cohort.labels, cohort.patients)
    heads = [cross_validate_head(vectors, [True] * len(bags), *known, classes, seed) for seed in SEEDS]
    protocols = [SearchProtocol(seed=seed) for seed in SEEDS]
    searches = [score(cohort, run_protocol(cohort.examples, "default", each), "default", each) for each in protocols]
    return np.mean([each.accuracy for each in heads]), np.mean([(each.map, each.mmv) for each in searches])


def main():
    args = arguments(__doc__).parse_args()
    kept, rows = {}, {}
    for size, blocks in BLOCKS.items():
        ENCODERS[f"at-{size}"] = replace(ENCODERS["dinov2-small"], name=f"at-{size}", preprocessing=Preprocessing(size))
        for cohort, pattern in COHORTS.items():
            images, out = (
                sorted((args.data / cohort).rglob(pattern)),
                args.work / "default-encoder" / f"{cohort}-{size}",
            )
            histograph.extract(images, out=out, encoder=f"at-{size}@{','.join(map(str, blocks))}")
            bags, cases = [read_bag(out / f"{i.stem}.h5") for i in images], {i.stem: case_of(i) for i in images}
            if cohort not in kept:
                everyone = collection_of(bags, cases)
                kept[cohort] = np.flatnonzero(assign_folds(everyone.labels, everyone.patients.groups, 5, 0))
            for name, columns in readouts(size):
                narrowed = [
                    replace(
                        bag,
                        features=bag.features[:, columns],
                        whole_image=bag.whole_image[columns],
                        recipe=replace(bag.recipe, width=len(columns)),
                    )
                    for bag in (bags[number] for number in kept[cohort])
                ]
                rows.setdefault((size, name), []).append(figures(narrowed, cases))
    row("input", "read at", *(f"{task}: {cohort}" for task in ("grading", "search") for cohort in COHORTS), "mean")
    for key, found in rows.items():
        row(*key, *np.transpose(found).ravel(), np.mean(found))


if __name__ == "__main__":
    main()

"""Deal BACH into `train` and `test` folders of links, four fifths and one fifth of each class, and print where."""

import numpy as np
from common import arguments

from histograph.cohort.classes import find_classes
from histograph.cohort.labels import read_labels
from histograph.cohort.splits import assign_folds


def main():
    args = arguments(__doc__).parse_args()
    files, cases = (
        sorted(args.data.glob("bach/*/*.jpg"), key=lambda f: f.stem),
        read_labels(args.data / "bach/labels.csv").cases,
    )
    classes = find_classes(case.label for case in cases.values())
    labels = np.array([classes.index(cases[file.stem].label) for file in files])
    for file, fold in zip(files, assign_folds(labels, np.arange(len(files)), 5, 0), strict=True):
        link = args.work / "bach-split" / ("train" if fold else "test") / file.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(file.absolute())
    print(args.work / "bach-split")


if __name__ == "__main__":
    main()

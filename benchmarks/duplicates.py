"""How well likely duplicates are found: among real cases, and with imitations of second sections added.

No public pair of duplicate slides is at hand. BACH images are shifted, turned a little, restained and saved again;
of a TCGA or SICAP bag, two overlapping draws of two thirds of its tiles stand for two sections.
"""

import numpy as np
from common import arguments, row
from PIL import Image

import histograph
from histograph.cohort.likely_duplicates import likely_duplicates
from histograph.features.reading import read_bag

IMITATED = 24


def second_section(image, rng):
    turned = image.rotate(rng.uniform(-5, 5), translate=tuple(rng.integers(-60, 60, 2)), fillcolor="white")
    return Image.fromarray((255 * (np.asarray(turned) / 255) ** rng.uniform(0.85, 1.15, 3)).astype(np.uint8))


def bach(data, work, rng):
    images = sorted((data / "bach").glob("*/*.jpg"))
    chosen = rng.permutation(len(images))[:IMITATED]
    (work / "imitations").mkdir(parents=True, exist_ok=True)
    for number in chosen:
        second_section(Image.open(images[number]), rng).save(work / "imitations" / images[number].name, quality=80)
    folders = work.parent / "bach", work / "features"
    histograph.extract(images, out=folders[0]), histograph.extract(work / "imitations", out=folders[1])
    bags = [read_bag(folders[0] / f"{image.stem}.h5").features for image in images]
    return bags, {n: (bags[n], read_bag(folders[1] / f"{images[n].stem}.h5").features) for n in chosen}


def drawn_twice(folder, rng):
    bags = [read_bag(path).features for path in sorted(folder.iterdir())]
    chosen = rng.permutation(len(bags))[: min(IMITATED, len(bags) // 3)]
    return bags, {n: [rng.permutation(bags[n])[: -(-2 * len(bags[n]) // 3)] for _ in range(2)] for n in chosen}


def cohorts(args):
    rng = np.random.default_rng(args.seed)
    yield "BACH", *bach(args.data, args.work / f"duplicates-{args.seed}", rng)
    yield "TCGA-PRAD", *drawn_twice(args.data / "tcga-prad/features", rng)
    yield "SICAP", *drawn_twice(args.data / "sicap/features", rng)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--seed", type=int, default=1, help="0 was used to choose the threshold")
    row("cohort", "slides", "pairs found among them", "imitations", "found")
    for name, bags, twins in cohorts(parser.parse_args()):
        plain = likely_duplicates(np.stack([bag.mean(axis=0) for bag in bags]))
        mixed = [twins[n][0] if n in twins else bag for n, bag in enumerate(bags)] + [b for _, b in twins.values()]
        found = set(likely_duplicates(np.stack([bag.mean(axis=0) for bag in mixed])))
        row(name, len(bags), len(plain), len(twins), sum((n, len(bags) + i) in found for i, n in enumerate(twins)))


if __name__ == "__main__":
    main()

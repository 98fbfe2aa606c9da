"""Conformal sets, certificates and false alarms of a model on BACH's test fifth. Run `bach_split.py` first."""

import io

import numpy as np
import torch
from common import arguments, row
from PIL import Image

import histograph
from histograph.cohort.labels import read_labels
from histograph.features.texture import texture_of
from histograph.grading.grader import Grader
from histograph.slides.opening import open_slide
from histograph.slides.tiling import TilingSettings, tile_slide


def tiles_of(path):
    with open_slide(path) as slide:
        return tile_slide(slide, TilingSettings()).read(slide)


def saved_again(tiles, quality):
    def save(tile):
        Image.fromarray(tile).save(file := io.BytesIO(), "JPEG", quality=quality)
        return np.asarray(Image.open(file))

    return np.stack([save(tile) for tile in tiles])


def with_noise(tiles, levels):
    return (tiles + levels * np.random.default_rng(0).choice([-1, 1], tiles.shape)).clip(0, 255).astype(np.uint8)


def main():
    parser = arguments(__doc__)
    parser.add_argument("model", help="trained on the train folder")
    parser.add_argument("--inputs", help="the test images' features, in place of the images")
    parser.add_argument("--other", nargs="*", default=[], help="features of other tissue, to count as unfamiliar")
    args = parser.parse_args()
    test, cases = args.work / "bach-split/test", read_labels(args.data / "bach/labels.csv").cases
    found = histograph.predict(
        args.model, args.inputs or test, out=args.work / "safeguards", heatmaps=False, overwrite=True
    ).predictions
    figures = {
        "accuracy": lambda p, label: p.prediction == label,
        "coverage at 90%": lambda p, label: label in p.conformal_set,
        "mean set": lambda p, _: len(p.conformal_set),
        "referred": lambda p, _: bool(p.review),
        "unlike the training data": lambda p, _: p.novelty_score > 1,
        **{
            f"right and certified for {k}": lambda p, y, k=k: p.vote == y and p.certified_tiles >= k
            for k in (0, 1, 2, 4)
        },
    }
    for name, figure in figures.items():
        row(name, np.mean([figure(each, cases[each.slide_id].label) for each in found]), len(found))
    for other in args.other:
        found = histograph.predict(
            args.model, other, out=args.work / "safeguards", heatmaps=False, overwrite=True
        ).predictions
        row(f"unlike the training data: {other}", np.mean([each.novelty_score > 1 for each in found]), len(found))

    alarm, bach = Grader.load(args.work / args.model).safeguards.tamper, list(map(tiles_of, sorted(test.iterdir())))
    scans = (
        "slides/CMU-1-Small-Region.svs",
        *(path for path in args.data.glob("panda/**/*.tiff") if "mask" not in str(path)),
    )
    sets = {
        "clean": bach,
        **{f"saved as JPEG {q}": (lambda q=q: (saved_again(tiles, q) for tiles in bach))() for q in (95, 75)},
        **{f"noise of {n}/255": (lambda n=n: (with_noise(tiles, n) for tiles in bach))() for n in (1, 2)},
        "BreakHis": map(tiles_of, sorted(args.data.glob("breakhis/**/*.jpg"))[::6]),
        "Gleason patches": map(tiles_of, sorted(args.data.glob("gleason-patches/**/*.jpg"))[::2]),
        "scans": (tiles_of(args.data / path) for path in scans),
    }
    for name, slides in sets.items():
        flagged = [bool(alarm(torch.from_numpy(texture_of(tiles))) > 1) for tiles in slides]
        row(f"looks tampered with: {name}", np.mean(flagged), len(flagged))


if __name__ == "__main__":
    main()

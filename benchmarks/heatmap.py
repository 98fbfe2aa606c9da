"""Whether heatmaps rank tumour above benign tiles, on composed slides whose patches training never saw.

Then the real PANDA slide goes through the same model. That shows the path, not the accuracy.
"""

import numpy as np
from common import arguments, row
from composed import compose, tumour_shares
from sklearn.metrics import roc_auc_score

import histograph
from histograph.features.reading import read_bag


def main():
    parser = arguments(__doc__)
    parser.add_argument("--part", choices=["validation", "test"], default="test")
    args = parser.parse_args()
    work = args.work / "composed"
    truth = {part: compose(args.data / "gleason-patches", work, part) for part in ("train", args.part)}
    features = {part: histograph.extract(work / part, out=work / f"{part}-features").folder for part in truth}
    histograph.train(features["train"], labels=work / "train.csv", out=work / "model", overwrite=True)
    out = histograph.predict(
        work / "model", features[args.part], out=work / f"{args.part}-graded", overwrite=True
    ).folder

    tumour, heat = [], []
    for name, grid in truth[args.part].items():
        bag = read_bag(features[args.part] / f"{name}.h5")
        tumour.append(tumour_shares(grid, bag.coords, int(bag.tile_level0_px)) > 0.5)
        heat.append(np.genfromtxt(out / "tiles" / f"{name}.csv", delimiter=",", names=True)["heat"])
    within = [roc_auc_score(t, h) for t, h in zip(tumour, heat, strict=True) if t.any()]
    pooled = roc_auc_score(np.concatenate(tumour), np.concatenate(heat))
    row("slides", "tiles", "AUROC over all tiles", "mean AUROC within a slide")
    row(len(heat), sum(map(len, heat)), pooled, np.mean(within))

    panda = histograph.predict(work / "model", args.data / "panda" / "train_images", out=work / "panda", overwrite=True)
    print(*(f"{each.slide_id} {each.caption}" for each in panda.predictions), f"Heatmap in {panda.folder}", sep="\n")


if __name__ == "__main__":
    main()

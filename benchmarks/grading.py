"""Cross-validated accuracy on BACH and kappa on TCGA-PRAD, for the default model and the others."""

import numpy as np
from common import arguments, row

import histograph

VARIANTS = {
    "default": {},
    "no-denoiser": {"denoiser": "none"},
    "no-summary-head": {"summary_head": False},
    "most-probable": {"decision": "most-probable"},
    "paper": {"preset": "paper"},
    **{name: {"model": name} for name in ("chebnet", "gat", "vit", "abmil", "mean")},
}


def main():
    parser = arguments(__doc__)
    parser.add_argument("cohort", choices=["bach", "tcga-prad"])
    parser.add_argument("--variant", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    data = args.data / args.cohort
    features = data / "features"
    if args.cohort == "bach":
        features = histograph.extract(data, out=args.work / "bach").folder

    row("model", "accuracy", "kappa", "AUROC", "calibration error", "accuracy by seed", "kappa by seed")
    for name in args.variant:
        out = args.work / "models" / f"{args.cohort}-{name}"
        call = {"labels": data / "labels.csv", "out": out, "overwrite": True, **VARIANTS[name]}
        runs = [histograph.train(features, seed=seed, **call).metrics for seed in range(args.seeds)]
        figures = np.array([[m.accuracy, m.kappa, m.auroc, m.calibration_error] for m in runs])
        row(name, *figures.mean(axis=0), *(figures[:, i].round(3).tolist() for i in range(2)))


if __name__ == "__main__":
    main()

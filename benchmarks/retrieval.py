"""mAP@5 and mMV@5 of every search method on BACH or BreakHis 100X: 5 folds, by patient where known."""

from common import arguments, row

import histograph
from histograph import options
from histograph.retrieval.methods import METHODS, MODIFIERS

NAMES = ["default", *METHODS, *(f"a-arvgae+{name}" for name in MODIFIERS)]


def main():
    parser = arguments(__doc__)
    parser.add_argument("cohort", choices=["bach", "breakhis"])
    parser.add_argument("--method", nargs="+", default=NAMES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--encoder", default=options.ENCODER)
    parser.add_argument("--views", type=int, help="encode whole images only, averaged over this many views")
    parser.add_argument("--as-published", action="store_true", help="split by image, with queries in the graph")
    args = parser.parse_args()
    images = sorted((args.data / args.cohort).rglob("*-100-*.jpg" if args.cohort == "breakhis" else "*.jpg"))
    whole = {"views": args.views, "whole_image_only": True} if args.views else {}
    name = (
        args.cohort if args.encoder == options.ENCODER and not whole else f"{args.cohort}-{args.encoder}-{args.views}"
    )
    extraction = histograph.extract(images, out=args.work / name, encoder=args.encoder, **whole)
    features = [extraction.file(name) for name in extraction.extracted + extraction.unchanged]
    labels = args.data / "bach" / "labels.csv" if args.cohort == "bach" else None
    protocol = {"split": "image", "transductive": True} if args.as_published else {}

    row("method", "queries", "mAP@5", "interval", "mMV@5", "interval", "subtype mAP@5", "chosen")
    for method in args.method:
        out = args.work / "retrieval" / f"{name}-{method}"
        (r,) = histograph.index_evaluate(
            features, out=out, labels=labels, method=[method], seed=args.seed, **protocol
        ).results
        intervals = f"{r.map_low:.2f}–{r.map_high:.2f}", f"{r.mmv_low:.2f}–{r.mmv_high:.2f}"
        row(method, r.queries, r.map, intervals[0], r.mmv, intervals[1], r.subtype_map or "", r.chosen)


if __name__ == "__main__":
    main()

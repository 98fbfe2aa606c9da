"""The commands and their options. An option left out is not passed on, so the Python call's default holds."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from typing import Any, get_args

from histograph import options

_ANY_INPUT = "slides, plain images, feature files, or folders of them"


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="histograph", description="Grade whole-slide images, and find similar diagnosed cases."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    demo = _command(commands, "demo", "demo", "run the whole pipeline on a small synthetic cohort")
    demo.add_argument("folder", nargs="?", metavar="DIR", help=f"where to work (default: {options.DEMO_FOLDER})")
    _command(commands, "encoders", "list_encoders", "list the encoders and their licences")
    _extract(_command(commands, "extract", "extract", "cut slides into tiles and store their features"))
    _train(_command(commands, "train", "train", "train a grader on features and labels"))

    predict = _command(commands, "predict", "predict", "grade slides and draw heatmaps")
    _model_and_inputs(predict)
    predict.add_argument("--no-heatmaps", dest="heatmaps", action="store_false", help="write the grades alone")
    predict.add_argument("--archive", help="list similar diagnosed regions for the tiles that drove each grade")

    evaluate = _command(commands, "evaluate", "evaluate", "score a model on labelled slides that it has not seen")
    _model_and_inputs(evaluate)
    _label_options(evaluate)
    _site_option(evaluate)

    _index(commands.add_parser("index", help="keep an archive of diagnosed cases, and score search methods"))
    _search(_command(commands, "search", "search", "find archived cases like an image, a region or a slide"))
    return parser


def _command(commands: Any, name: str, call: str, summary: str) -> ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", argument_default=SUPPRESS)
    parser.set_defaults(call=call)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    return parser


def _extract(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="slides, plain images, or folders of them")
    add("--out", required=True, metavar="FEATURES", help="the feature folder")
    _encoder_option(parser)
    _feature_options(parser)
    add("--min-tissue", type=float, metavar="SHARE", help=f"in a tile that is kept (default: {options.MIN_TISSUE})")
    add("--calibration", metavar="FILE", help="another cohort's int8 calibration, to match its features")


def _index(parser: ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    add = _command(commands, "add", "index_add", "add cases to an archive, creating it if need be")
    remove = _command(commands, "remove", "index_remove", "remove cases from an archive")
    refit = _command(commands, "refit", "index_refit", "choose and train an archive's embeddings again")
    info = _command(commands, "info", "index_info", "show what an archive holds, and which method won")
    for each in (add, remove, refit, info):
        each.add_argument("archive", metavar="ARCHIVE", help="the archive's folder")
    for each in (add, refit):
        each.add_argument("--method", metavar="NAME", help="(default: the best on the archive's validation patients)")
    remove.add_argument("ids", nargs="+", metavar="ID", help="ids or file names")
    add.add_argument("inputs", nargs="+", metavar="INPUT", help=_ANY_INPUT)
    _label_options(add, required=False)
    add.add_argument("--annotations", metavar="PATH", help="QuPath GeoJSON, or a folder of them named by slide")
    _encoder_option(add)
    _feature_options(add)
    _index_evaluate(_command(commands, "evaluate", "index_evaluate", "score search methods on labelled images"))


def _index_evaluate(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help=_ANY_INPUT)
    add("--out", required=True, metavar="DIR", help="the folder for the results")
    _label_options(parser, required=False)
    add("--method", nargs="+", action="extend", metavar="NAME", help="(default: default and the paper's five)")
    _encoder_option(parser, nargs="+", action="extend")
    add("--split", choices=get_args(options.Split), help="image lets a patient be on both sides (default: patient)")
    add("--transductive", action="store_true", help="let queries join the training graph, as the paper does")
    add("--folds", type=int, metavar="K", help=f"(default: {options.FOLDS})")
    add("--holdout", action="store_true", help="one 70/10/20 split in place of folds")
    add("-k", type=int, help=f"hits to score (default: {options.HITS})")
    add("--neighbours", type=int, metavar="K", help="in the paper's graph (default: 25 for BreakHis, else 15)")
    add("--seed", type=int, metavar="N", help="(default: 0)")
    _feature_options(parser)


def _search(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("archive", metavar="ARCHIVE", help="the archive's folder")
    add("queries", nargs="+", metavar="QUERY", help=_ANY_INPUT)
    add("-k", type=int, help=f"how many hits (default: {options.HITS})")
    add("--region", type=_region, metavar="X,Y,W,H", help="search for this part, in level-0 pixels")
    add("--level", choices=get_args(options.Level), help="what to search among (default: what the query is)")
    add("--patient", metavar="ID", help="the queries' patient, whose cases are left out")
    add("--include-own", action="store_true", help="keep the query's own file and patient among the hits")
    add("--where", type=_condition, action="append", metavar="COLUMN=VALUE", help="filter hits; may be repeated")
    add("--out", metavar="CSV", help="write the hits to a table")
    add("--picture", metavar="PNG", help="write a picture of the hits")
    _pixel_options(parser)
    _declarations(parser)


def _region(text: str) -> tuple[int, ...]:
    try:
        x, y, width, height = (round(float(part)) for part in text.split(","))
    except (ValueError, OverflowError):
        raise ArgumentTypeError(f"{text!r} is not four numbers X,Y,W,H") from None
    return x, y, width, height


def _condition(text: str) -> tuple[str, str]:
    column, equals, value = text.partition("=")
    if not (column and equals):
        raise ArgumentTypeError(f"{text!r} is not COLUMN=VALUE")
    return column, value


def _feature_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--mpp", type=float, help=f"the tiles' scale in µm/px (default: {options.MPP})")
    add("--tile", type=int, metavar="PX", help=f"the tiles' side (default: {options.TILE_PX})")
    add("--views", type=int, choices=options.VIEWS, help="average over this many flips and turns (default: 1)")
    add("--whole-image-only", action="store_true", help="shrink each plain image to one tile")
    add("--precision", choices=get_args(options.Precision), help="(default: auto, the fastest float type)")
    _pixel_options(parser)


def _train(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("features", nargs="+", metavar="FEATURES", help="feature files (.h5, .pt, .npy), or folders of them")
    add("--out", required=True, metavar="MODEL", help="the model folder")
    _label_options(parser)
    _site_option(parser)
    add("--class-order", type=lambda text: text.split(","), metavar="A,B,...", help="from lowest to highest")
    add("--without-benign", action="store_true", help="leave benign slides out, as the paper does")
    add("--model", choices=get_args(options.ModelName), help=f"(default: {options.MODEL})")
    add("--preset", choices=get_args(options.Preset), help="paper is the model and recipe as published")
    add("--denoiser", choices=get_args(options.DenoiserName), help="(default: closed-form)")
    add("--summary-head", action=BooleanOptionalAction, help="blend in kernel regression on pooled features")
    add(
        "--decision",
        choices=get_args(options.Decision),
        help="how an ordered grade is chosen (default: kappa)",
    )
    add("--epochs", type=int, metavar="N", help="the most epochs for each fold")
    add("--folds", type=int, metavar="K", help=f"(default: {options.FOLDS})")
    add("--seed", type=int, metavar="N", help="(default: 0)")
    _declarations(parser)


def _model_and_inputs(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the folder that train wrote")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help=_ANY_INPUT)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the results")
    _pixel_options(parser)
    _declarations(parser)


def _encoder_option(parser: ArgumentParser, **more: Any) -> None:
    parser.add_argument(
        "--encoder",
        metavar="NAME",
        help=f"one of `histograph encoders`, or a timm or Hugging Face id (default: {options.ENCODER})",
        **more,
    )


def _pixel_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--slide-mpp",
        type=float,
        metavar="MPP",
        help="the source's own pixel size in µm; overrides the file's",
    )
    add("--mask", metavar="PATH", help="a tissue mask or GeoJSON, or a folder of them named by slide")
    add("--weights", metavar="FILE", help="a local weights file for the encoder")
    add("--runtime", choices=get_args(options.RuntimeName), help="(default: auto, CUDA or else OpenVINO)")


def _label_options(parser: ArgumentParser, required: bool = True) -> None:
    add = parser.add_argument
    add("--labels", required=required, metavar="TABLE", help="CSV, TSV or xlsx, with one row for each slide")
    add(
        "--label-column",
        metavar="C",
        help="(default: ISUP grade, Gleason score, label, or the only other column)",
    )
    add("--patient-column", metavar="C", help="(default: patient_id or the like)")


def _site_option(parser: ArgumentParser) -> None:
    parser.add_argument("--site-column", metavar="C", help="also report by site")


def _declarations(parser: ArgumentParser) -> None:
    parser.add_argument("--encoder", metavar="NAME", help="the encoder of feature files that do not record it")
    parser.add_argument("--mpp", type=float, help="the scale of feature files that do not record it")

"""The commands and their options. An option left out is not passed on, so the Python call's default holds."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from typing import Any, get_args

from histograph import options


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="histograph", description="Grade whole-slide images with a graph transformer.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    demo = _command(commands, "demo", "demo", "run the whole pipeline on a small synthetic cohort")
    demo.add_argument("folder", nargs="?", metavar="DIR", help=f"where to work (default: {options.DEMO_FOLDER})")
    _command(commands, "encoders", "list_encoders", "list the encoders and their licences")
    _extract(_command(commands, "extract", "extract", "cut slides into tiles and store their features"))
    _train(_command(commands, "train", "train", "train a grader on features and labels"))

    predict = _command(commands, "predict", "predict", "grade slides and draw heatmaps")
    _model_and_inputs(predict)
    predict.add_argument("--no-heatmaps", dest="heatmaps", action="store_false", help="write the grades alone")

    evaluate = _command(commands, "evaluate", "evaluate", "score a model on labelled slides that it has not seen")
    _model_and_inputs(evaluate)
    _label_options(evaluate)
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
    add("--mpp", type=float, help=f"the tiles' scale in µm/px (default: {options.MPP})")
    add("--tile", type=int, metavar="PX", help=f"the tiles' side (default: {options.TILE_PX})")
    add(
        "--min-tissue",
        type=float,
        metavar="SHARE",
        help=f"in a tile that is kept (default: {options.MIN_TISSUE})",
    )
    add("--precision", choices=get_args(options.Precision), help="(default: auto, the fastest float type)")
    add("--calibration", metavar="FILE", help="another cohort's int8 calibration, to match its features")
    _pixel_options(parser)


def _train(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("features", nargs="+", metavar="FEATURES", help="feature files (.h5, .pt, .npy), or folders of them")
    add("--out", required=True, metavar="MODEL", help="the model folder")
    _label_options(parser)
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
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="slides, images, feature files, or folders")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the results")
    _pixel_options(parser)
    _declarations(parser)


def _encoder_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--encoder",
        metavar="NAME",
        help=f"one of `histograph encoders`, or a timm or Hugging Face id (default: {options.ENCODER})",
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


def _label_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--labels", required=True, metavar="TABLE", help="CSV, TSV or xlsx, with one row for each slide")
    add(
        "--label-column",
        metavar="C",
        help="(default: ISUP grade, Gleason score, label, or the only other column)",
    )
    add("--patient-column", metavar="C", help="(default: patient_id or the like)")
    add("--site-column", metavar="C", help="also report by site")


def _declarations(parser: ArgumentParser) -> None:
    parser.add_argument("--encoder", metavar="NAME", help="the encoder of feature files that do not record it")
    parser.add_argument("--mpp", type=float, help="the scale of feature files that do not record it")

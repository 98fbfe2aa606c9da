"""Options that several commands take."""

from argparse import SUPPRESS, ArgumentParser
from typing import Any, get_args

from histograph import options

ANY_INPUT = "slides, plain images, feature files, or folders of them"


def add_command(commands: Any, name: str, call: str, summary: str) -> ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", argument_default=SUPPRESS)
    parser.set_defaults(call=call)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    return parser


def add_tiling_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--mpp", type=float, help=f"the tiles' scale in µm/px (default: {options.MPP})")
    add("--tile", type=int, metavar="PX", help=f"the tiles' side (default: {options.TILE_PX})")


def add_feature_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_tiling_options(parser)
    add("--views", type=int, choices=options.VIEWS, help="average over this many flips and turns (default: 1)")
    add("--whole-image-only", action="store_true", help="shrink each plain image to one tile")
    add("--precision", choices=get_args(options.Precision), help="(default: auto, the fastest float type)")
    add_pixel_options(parser)


def add_encoder_option(parser: ArgumentParser, **more: Any) -> None:
    parser.add_argument(
        "--encoder",
        metavar="NAME",
        help="one of `histograph encoders`, or a timm or Hugging Face id; NAME@6 reads it after block 6 "
        f"(default for new features: {options.ENCODER})",
        **more,
    )


def add_pixel_options(parser: ArgumentParser) -> None:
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


def add_scheduler_option(parser: ArgumentParser) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster; a scheduler file will do")


def add_duplicates_option(parser: ArgumentParser) -> None:
    parser.add_argument("--duplicates", metavar="TABLE", help="pairs of slides known to be of the same tissue")


def add_overwrite_option(parser: ArgumentParser, what: str) -> None:
    parser.add_argument("--overwrite", action="store_true", help=f"replace {what} in --out")


def add_model_output(parser: ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="MODEL", help="the model folder")
    parser.add_argument("--results", metavar="DIR", help="for the tables by slide (default: MODEL-results)")
    add_overwrite_option(parser, "a finished model of other data or settings")


def add_label_options(parser: ArgumentParser, required: bool = True) -> None:
    add = parser.add_argument
    add(
        "--labels",
        required=required,
        action="append",
        metavar="TABLE",
        help="CSV, TSV or xlsx, with one row for each slide; give it twice for STAMP's pair of tables",
    )
    add(
        "--label-column",
        metavar="C",
        help="(default: ISUP grade, Gleason score, label, or the only other column)",
    )
    add("--patient-column", metavar="C", help="or none (default: patient_id or the like)")
    add_duplicates_option(parser)


def add_declarations(parser: ArgumentParser) -> None:
    parser.add_argument("--encoder", metavar="NAME", help="the encoder of feature files that do not record it")
    parser.add_argument("--mpp", type=float, help="the scale of feature files that do not record it")


def add_class_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--class-order", type=lambda text: text.split(","), metavar="A,B,...", help="from lowest to highest")
    add("--without-benign", action="store_true", help="leave benign slides out, as the paper does")


def add_model_and_inputs(parser: ArgumentParser, model: str = "the folder that train or harden wrote") -> None:
    parser.add_argument("model", metavar="MODEL", help=model)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help=ANY_INPUT)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the results")
    add_pixel_options(parser)
    add_declarations(parser)

"""The commands and their options. An option left out is not passed on, so the Python call's default holds."""

from argparse import ArgumentParser, BooleanOptionalAction
from typing import get_args

from histograph import options
from histograph.cli.retrieval_arguments import add_index_commands, add_search_options
from histograph.cli.robustness_arguments import add_attack_commands, add_defence_commands
from histograph.cli.shared_arguments import (
    ANY_INPUT,
    add_class_options,
    add_command,
    add_declarations,
    add_encoder_option,
    add_feature_options,
    add_label_options,
    add_model_and_inputs,
    add_model_output,
    add_overwrite_option,
    add_pixel_options,
    add_scheduler_option,
    add_tiling_options,
)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="histograph", description="Grade whole-slide images, find similar cases, and test both against tampering."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    demo = add_command(commands, "demo", "demo", "run the whole pipeline on a small synthetic cohort")
    demo.add_argument("folder", nargs="?", metavar="DIR", help=f"where to work (default: {options.DEMO_FOLDER})")
    _encoders(add_command(commands, "encoders", "list_encoders", "list the encoders, or compare them on a cohort"))
    _inspect(add_command(commands, "inspect", "inspect", "check a cohort and its labels before hours are spent on it"))
    _extract(add_command(commands, "extract", "extract", "cut slides into tiles and store their features"))
    _export(add_command(commands, "export", "export", "write features for CLAM, TRIDENT or STAMP, or a model to share"))
    _train(add_command(commands, "train", "train", "train a grader on features and labels"))

    predict = add_command(commands, "predict", "predict", "grade slides and draw heatmaps")
    add_model_and_inputs(predict)
    add_overwrite_option(predict, "earlier grades, even another model's,")
    predict.add_argument("--no-heatmaps", dest="heatmaps", action="store_false", help="write the grades alone")
    predict.add_argument("--archive", help="list similar diagnosed regions for the tiles that drove each grade")
    predict.add_argument(
        "--coverage", type=float, metavar="SHARE", help=f"of conformal sets (default: {options.COVERAGE})"
    )
    _key_option(predict)
    add_scheduler_option(predict)

    evaluate = add_command(commands, "evaluate", "evaluate", "score a model on labelled slides that it has not seen")
    add_model_and_inputs(evaluate)
    add_overwrite_option(evaluate, "earlier grades, even another model's,")
    add_label_options(evaluate)
    _site_option(evaluate)

    add_index_commands(
        commands.add_parser("index", help="keep an archive of diagnosed cases, and score search methods")
    )
    add_search_options(
        add_command(commands, "search", "search", "find archived cases like an image, a region or a slide")
    )
    add_attack_commands(commands)
    add_defence_commands(commands)
    _serve(add_command(commands, "serve", "serve", "open the viewer in a browser on this machine"))
    return parser


def _encoders(listing: ArgumentParser) -> None:
    commands = listing.add_subparsers(title="commands", metavar="[COMMAND]")
    parser = add_command(commands, "compare", "compare_encoders", "score each encoder and depth, and recommend one")
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="slides, plain images, or folders of them")
    add_label_options(parser)
    add_class_options(parser)
    add(
        "--encoder",
        nargs="+",
        action="extend",
        metavar="NAME",
        help=f"each is scored at all its depths, unless it ends in one, like NAME@6 (default: {options.ENCODER})",
    )
    add("--sample", type=int, metavar="N", help=f"how many slides to draw (default: {options.SAMPLED_SLIDES})")
    add("--tiles", type=int, metavar="N", help=f"how many tiles to draw from each (default: {options.SAMPLED_TILES})")
    add("--seed", type=int, metavar="N", help="(default: 0)")
    add("--out", metavar="CSV", help="write the table")
    add_tiling_options(parser)
    add_pixel_options(parser)


def _inspect(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help=ANY_INPUT)
    add_label_options(parser, required=False)
    add("--sample", type=int, metavar="N", help=f"seek tissue in this many slides (default: {options.INSPECTED})")
    add("--out", metavar="CSV", help="write a table with one row for each file")
    add_encoder_option(parser)
    add_tiling_options(parser)
    add_pixel_options(parser)


def _export(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("features", nargs="+", metavar="INPUT", help="features; or a model, and then any features to compare it on")
    add("--to", required=True, choices=get_args(options.ExportTarget), help="the tool, or shareable for a model")
    add("--out", required=True, metavar="DIR", help="gets that tool's subfolders, or the model")
    add_overwrite_option(parser, "another model")
    add("--slide-mpp", type=float, metavar="MPP", help="the slides' pixel size, where the files do not record it")
    add_declarations(parser)


def _extract(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="slides, plain images, or folders of them")
    add("--out", required=True, metavar="FEATURES", help="the feature folder")
    add_encoder_option(parser)
    add_feature_options(parser)
    add("--min-tissue", type=float, metavar="SHARE", help=f"in a tile that is kept (default: {options.MIN_TISSUE})")
    add("--calibration", metavar="FILE", help="another cohort's int8 calibration, to match its features")
    add_scheduler_option(parser)


def _train(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("features", nargs="+", metavar="FEATURES", help="feature files (.h5, .pt, .npy), or folders of them")
    add_model_output(parser)
    add_label_options(parser)
    _site_option(parser)
    add_class_options(parser)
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
    add("--splits", nargs="+", action="extend", metavar="PATH", help="CLAM's split files, or their folder, as folds")
    add("--seed", type=int, metavar="N", help="(default: 0)")
    _key_option(parser)
    add_declarations(parser)


def _serve(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--slides", nargs="+", action="extend", metavar="DIR", help="the folders to show; nothing else is served")
    add("--model", help="to grade and attack with")
    add("--archive", help="to search")
    add("--port", type=int, metavar="N", help=f"(default: {options.PORT}, or any free one)")
    add("--out", metavar="DIR", help="where features and grades are kept, such as predict's --out (default: a cache)")
    add("--encoder", metavar="DIR", help="where the model's local encoder is now, if it has moved")
    add_pixel_options(parser)


def _key_option(parser: ArgumentParser) -> None:
    parser.add_argument("--key", metavar="PUBLIC_KEY", help="refuse what does not verify under this key's seal")


def _site_option(parser: ArgumentParser) -> None:
    parser.add_argument("--site-column", metavar="C", help="also report by site")

"""The options of `index` and `search`."""

from argparse import ArgumentParser, ArgumentTypeError
from typing import get_args

from histograph import options
from histograph.cli.shared_arguments import (
    ANY_INPUT,
    add_command,
    add_declarations,
    add_duplicates_option,
    add_encoder_option,
    add_feature_options,
    add_label_options,
    add_pixel_options,
)
from histograph.errors import UsageError


def add_index_commands(parser: ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    add = add_command(commands, "add", "index_add", "add cases to an archive, creating it if need be")
    remove = add_command(commands, "remove", "index_remove", "remove cases from an archive")
    refit = add_command(commands, "refit", "index_refit", "choose and train an archive's embeddings again")
    info = add_command(commands, "info", "index_info", "show what an archive holds, and how well its method does")
    for each in (add, remove, refit, info):
        each.add_argument("archive", metavar="ARCHIVE", help="the archive's folder")
    for each in (add, refit):
        each.add_argument("--method", metavar="NAME", help="(default: labelled-lightly, or whitened without labels)")
    remove.add_argument("ids", nargs="+", metavar="ID", help="ids or file names")
    add.add_argument("inputs", nargs="+", metavar="INPUT", help=ANY_INPUT)
    add_label_options(add, required=False)
    add.add_argument("--annotations", metavar="PATH", help="QuPath GeoJSON, or a folder of them named by slide")
    add_encoder_option(add)
    add_feature_options(add)
    _index_evaluate(add_command(commands, "evaluate", "index_evaluate", "score search methods on labelled images"))


def _index_evaluate(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help=ANY_INPUT)
    add("--out", required=True, metavar="DIR", help="the folder for the results")
    add_label_options(parser, required=False)
    add("--method", nargs="+", action="extend", metavar="NAME", help="(default: default and the paper's five)")
    add_encoder_option(parser, nargs="+", action="extend")
    add("--split", choices=get_args(options.Split), help="image lets a patient be on both sides (default: patient)")
    add("--transductive", action="store_true", help="let queries join the training graph, as the paper does")
    add("--folds", type=int, metavar="K", help=f"(default: {options.FOLDS})")
    add("--holdout", action="store_true", help="one 70/10/20 split in place of folds")
    add("-k", type=int, help=f"hits to score (default: {options.HITS})")
    add("--neighbours", type=int, metavar="K", help="in the paper's graph (default: 25 for BreakHis, else 15)")
    add("--seed", type=int, metavar="N", help="(default: 0)")
    add_feature_options(parser)


def add_search_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("archive", metavar="ARCHIVE", help="the archive's folder")
    add("queries", nargs="+", metavar="QUERY", help=ANY_INPUT)
    add("-k", type=int, help=f"how many hits (default: {options.HITS})")
    add("--region", type=_region, metavar="X,Y,W,H", help="search for this part, in level-0 pixels")
    add("--level", choices=get_args(options.Level), help="what to search among (default: what the query is)")
    add("--patient", metavar="ID", help="the queries' patient, whose cases are left out")
    add_duplicates_option(parser)
    add("--include-own", action="store_true", help="keep the query's own file, patient and duplicates among the hits")
    add("--where", type=_condition, action="append", metavar="COLUMN=VALUE", help="filter hits; may be repeated")
    add("--out", metavar="CSV", help="write the hits to a table")
    add("--picture", metavar="PNG", help="write a picture of the hits")
    add_pixel_options(parser)
    add_declarations(parser)


def _region(text: str) -> tuple[int, ...]:
    try:
        x, y, width, height = (round(float(part)) for part in text.split(","))
    except ValueError, OverflowError:
        raise ArgumentTypeError(f"{text!r} is not four numbers X,Y,W,H") from None
    return x, y, width, height


def _condition(text: str) -> tuple[str, str]:
    try:
        return options.read_condition(text)
    except UsageError as error:
        raise ArgumentTypeError(error) from None

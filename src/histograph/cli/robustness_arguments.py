"""The options of the commands that attack and defend."""

from argparse import ArgumentParser
from typing import Any, get_args

from histograph import options
from histograph.cli.shared_arguments import (
    ANY_INPUT,
    add_class_options,
    add_command,
    add_encoder_option,
    add_feature_options,
    add_label_options,
    add_model_and_inputs,
    add_model_output,
    add_pixel_options,
    add_scheduler_option,
    add_tiling_options,
)

_SPELLING = "NAME[:TARGET][@BUDGET,...]"


def add_attack_commands(commands: Any) -> None:
    add_command(commands, "attacks", "list_attacks", "list the attacks, their budgets and their threat models")
    _attack(add_command(commands, "attack", "attack", "tamper with copies of slides, against a model or an archive"))
    _audit(add_command(commands, "audit", "audit", "measure how much tampering it takes to change a model's grades"))
    _compare(add_command(commands, "compare", "compare", "retrain models with a share of the slides attacked"))


def add_defence_commands(commands: Any) -> None:
    _harden(
        add_command(commands, "harden", "harden", "train an encoder and a grader that resist small changes to pixels")
    )
    keygen = add_command(commands, "keygen", "keygen", "make a pair of keys for sealing")
    keygen.add_argument("--out", required=True, metavar="KEY", help="the private key; the public one is KEY.pub")
    _seal(add_command(commands, "seal", "seal", "sign a list of all files under a path, with their hashes"))
    _verify(
        add_command(
            commands, "verify", "verify", "name each file that has been changed, removed or added since sealing"
        )
    )


def _seal(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="a folder or a file")
    add("--key", required=True, metavar="KEY", help="the private key")
    add("--name", help="how its path must end, such as site-a/slides (default: as sealed before, or its own name)")


def _verify(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="a folder or a file")
    add("--key", required=True, metavar="PUBLIC_KEY", help="the one key to trust")
    add("--name", help="the name that the seal must have (default: that of the place where it lies)")
    add("--pin", metavar="FINGERPRINT", help="the one seal to accept (default: those in PUBLIC_KEY.pins, if it exists)")


def _harden(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="slides, plain images, or folders of them")
    add_model_output(parser)
    add_label_options(parser)
    add_class_options(parser)
    add("--minutes", type=float, help=f"the time for all of it (default: {options.HARDENING_MINUTES:g})")
    add("--epsilon", metavar="BUDGET", help="the change of a pixel to resist (default: 2/255)")
    add("--encoder", metavar="NAME", help=f"to start from (default: resnet18-short, or {options.ENCODER} on a GPU)")
    add(
        "--teacher",
        metavar="NAME",
        help=f"an encoder to learn from, a folder of its features, or none (default: {options.ENCODER})",
    )
    add("--model", choices=get_args(options.ModelName), help=f"the grader on top (default: {options.MODEL})")
    add("--seed", type=int, metavar="N", help="(default: 0)")
    add_tiling_options(parser)
    add_pixel_options(parser)


def _attack(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_model_and_inputs(parser, "a model, or an archive whose queries are attacked")
    add("--attack", metavar="NAME", help="one of `histograph attacks` (default: pgd)")
    add("--epsilon", "--budget", metavar="BUDGET", help="in the attack's unit, such as 2/255, 0.1 or 5%%")
    add("--target", metavar="CLASS", help="aim at this class; benign means any benign one")
    add("--stage", choices=get_args(options.Stage), help="(default: evasion)")
    add("--knowledge", choices=get_args(options.Knowledge), help="what the attacker has (default: white)")
    _effort(parser)
    add("-k", type=int, help=f"how many hits of a search are scored (default: {options.HITS})")
    add_label_options(parser, required=False)


def _audit(parser: ArgumentParser) -> None:
    add_model_and_inputs(parser)
    add_label_options(parser)
    _several(parser, "--attack", _SPELLING, "(default: all that are possible)")
    _several(parser, "--epsilon", "BUDGET", "of the attacks on pixels (default: 1/255 2/255 4/255 8/255)")
    _effort(parser)
    add_scheduler_option(parser)


def _compare(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help=ANY_INPUT)
    add("--out", required=True, metavar="DIR", help="the folder for the results")
    add_label_options(parser)
    add_class_options(parser)
    models = ", ".join(get_args(options.Contender))
    _several(parser, "--model", "NAME", f"from {models} (default: the first {len(options.CONTENDERS)})")
    _several(parser, "--attack", _SPELLING, "(default: meta-gradient, edges, resnet-fgsm)")
    add("--epsilon", metavar="BUDGET", help="of the attacks on pixels (default: 0.1 for resnet-fgsm)")
    _several(parser, "--share", "SHARE", f"of slides attacked (default: {' '.join(map(str, options.SHARES))})")
    add("--seeds", type=int, metavar="N", help=f"how many runs (default: {options.SEEDS})")
    add("--preset", choices=get_args(options.Preset), help="paper is the models and recipe as published")
    add("--epochs", type=int, metavar="N", help="the most epochs for each training")
    add_encoder_option(parser)
    add_feature_options(parser)


def _effort(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=int, metavar="N", help=f"in each run of an iterative attack (default: {options.STEPS})")
    add("--restarts", type=int, metavar="N", help=f"how many runs in all (default: {options.RESTARTS})")
    add("--queries", type=int, metavar="N", help=f"the black box's budget (default: {options.QUERIES})")
    add("--tiles", type=int, metavar="K", help="change only the K most influential tiles")
    add("--seed", type=int, metavar="N", help="(default: 0)")


def _several(parser: ArgumentParser, option: str, metavar: str, text: str) -> None:
    parser.add_argument(option, nargs="+", action="extend", metavar=metavar, help=text)

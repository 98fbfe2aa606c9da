"""Times each feature through Python, the command and the web API, beside a peer or a plain baseline in the same run.

Inputs are drawn from --seed, so a new seed gives inputs that no tuning has seen. The plain baselines are in peers/.
Peers that are not installed are reported as such:
    pip install --no-deps torchmil tensordict pyvers orjson einops pandas torchattacks deeprobust numba llvmlite gensim
"""

import importlib
import logging
import shutil

from common import arguments, row
from races.stage import Stage

RACES = (
    "extraction",
    "predict",
    "search",
    "archive",
    "training",
    "autoencoder",
    "pixel_attacks",
    "graph_attacks",
    "papers_attacks",
    "hardening",
    "tiles",
    "seals",
)


def main():
    parser = arguments(__doc__)
    parser.add_argument("races", nargs="*", metavar="RACE", help=f"of {', '.join(RACES)} (default: all)")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    logging.getLogger("histograph").setLevel(logging.ERROR)
    shutil.rmtree(work := args.work / "speed", ignore_errors=True)
    stage = Stage(args.data, work, args.seed)
    row("feature", "input", "through", "seconds", "baseline", "its seconds", "ratio", "note")
    for name in args.races or RACES:
        try:
            for lap in importlib.import_module(f"races.{name}").race(stage):
                ours, theirs, ratio = f"{lap.seconds:.3g}", f"{lap.theirs:.3g}", f"{lap.theirs / lap.seconds:.2f}"
                row(name, lap.input, lap.interface, ours, lap.baseline, theirs, ratio, lap.note)
        except ModuleNotFoundError as error:
            row(name, f"not finished: {error.name} is not installed")


if __name__ == "__main__":
    main()

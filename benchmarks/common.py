"""What the benchmarks share: where the data and the working files are, and how results are printed."""

import argparse
import logging
import os
from pathlib import Path

from histograph.storage import cache_folder


def arguments(description, needs_data=True):
    logging.basicConfig(format="%(message)s")
    logging.getLogger("histograph").setLevel(logging.INFO)
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    data = os.environ.get("HISTOGRAPH_TEST_DATA")
    parser.add_argument(
        "--data", type=Path, default=data, required=needs_data and not data, help="the public data sets"
    )
    parser.add_argument("--work", type=Path, default=cache_folder() / "benchmarks", help="for working files")
    return parser


def row(*cells):
    """One line of a Markdown table."""
    print(
        "|",
        " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )

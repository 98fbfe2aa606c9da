"""Progress bars on standard error. They show while the `histograph` logger lets INFO through."""

import logging
import sys

from tqdm import tqdm

log = logging.getLogger("histograph")


def progress_bar(description: str, total: float, unit: str) -> tqdm:
    """A bar with the time left. Short work shows none, and a log file gets few lines."""
    return tqdm(
        desc=description,
        total=total,
        bar_format="{desc}: {percentage:3.0f}%|{bar:24}| {n:.0f}/{total:.0f} " + unit + ", {remaining} left{postfix}",
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 10,
        smoothing=0.05,
        disable=not log.isEnabledFor(logging.INFO),
    )

"""Which encoder new slides get when the user names none."""

from collections.abc import Iterable
from pathlib import Path

from histograph import options
from histograph.features.files import recipes_of
from histograph.options import StrPath
from histograph.progress import log


def encoder_beside(files: Iterable[Path], named: str | None, weights: StrPath | None) -> tuple[str, StrPath | None]:
    """The name and weights file of the encoder that made the newest features among `files`, or else the default."""
    earlier = None if named else next(recipes_of(files), None)
    if earlier is None or earlier.encoder is None:
        return named or options.ENCODER, weights
    if earlier.encoder != options.ENCODER:
        log.info("Keeping to %s, which made the features that are there already", earlier.encoder)
    return earlier.encoder, weights or earlier.weights_file

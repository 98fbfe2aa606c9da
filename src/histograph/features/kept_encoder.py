"""Which encoder new slides get, beside features that are there already."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from histograph import options
from histograph.errors import UsageError
from histograph.features.files import recipes_of
from histograph.features.recipe import Recipe
from histograph.options import StrPath
from histograph.progress import log


def encoder_beside(files: Iterable[Path], named: str | None, weights: StrPath | None) -> tuple[str, StrPath | None]:
    """The name and weights file of the encoder that made the features among `files`, or else the default."""
    recipes = [] if named else list(recipes_of(files))
    if not recipes or (newest := recipes[0]).encoder is None:
        return named or options.ENCODER, weights
    if any(recipe.network != newest.network for recipe in recipes):
        raise UsageError(
            f"The features that are there already come from several encoders: {_counted(recipes)}. "
            "Give the one to use with --encoder, or keep each encoder's features in a folder of their own."
        )
    return newest.encoder, weights or newest.weights_file


def warn_of_other_encoders(folder: Path, network: tuple[str | None, ...]) -> None:
    """`network` is as `Recipe.network`."""
    if others := [recipe for recipe in recipes_of(folder.glob("*.h5")) if recipe.network != network]:
        log.warning(
            "%s holds features of another encoder: %s. Those of the slides given are replaced, and any others cannot "
            "be used with the new ones. To keep both, stop now and give another --out.",
            folder,
            _counted(others),
        )


def _counted(recipes: list[Recipe]) -> str:
    counts = Counter((recipe.encoder, recipe.network) for recipe in recipes)
    return ", ".join(f"{count} of {name}" for (name, _), count in counts.most_common())

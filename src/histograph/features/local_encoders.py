"""Keeping the paths of a local encoder and its weights out of a model, which may be shared.

The model holds a token in their place. What the token stands for is noted on this machine.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from histograph.features.recipe import Recipe
from histograph.storage import cache_folder, hash_values, write_text

LOCAL = "local:"
_NOTES = "local-encoders"


def is_path(name: str) -> bool:
    return Path(name).is_absolute() or name.startswith((".", "~"))


def without_paths(recipe: Recipe, private_folders: Sequence[Path]) -> Recipe:
    def token(kind: str, name: str | None) -> str | None:
        if name is None or not is_path(name):
            return name
        key = hash_values(kind, name if recipe.weights_sha256 is None else None, *recipe.network)[:16]
        for folder in (*private_folders, cache_folder()):
            with suppress(OSError):  # the user can still give --encoder or --weights
                write_text(folder / _NOTES / key, name)
        return LOCAL + key

    return replace(recipe, encoder=token("encoder", recipe.encoder), weights_file=token("weights", recipe.weights_file))


def with_paths(recipe: Recipe, private_folders: Sequence[Path]) -> Recipe:
    """A token stays where no note tells its path."""

    def path(name: str | None) -> str | None:
        if name is None or not name.startswith(LOCAL):
            return name
        notes = (folder / _NOTES / Path(name.removeprefix(LOCAL)).name for folder in (*private_folders, cache_folder()))
        noted = [note.read_bytes().decode() for note in notes if note.is_file()]
        return next((each for each in noted if Path(each).exists()), noted[0] if noted else name)

    return replace(recipe, encoder=path(recipe.encoder), weights_file=path(recipe.weights_file))

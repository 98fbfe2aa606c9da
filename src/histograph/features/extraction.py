"""Bringing a folder of feature files up to date, in this process or on workers."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import h5py

from histograph.errors import Failure, InputError
from histograph.features.extractor import Extractor
from histograph.features.files import read_description
from histograph.features.pipeline import Extraction, OnTiled, Pipeline
from histograph.features.recipe import Recipe
from histograph.features.source import Source
from histograph.parallel.workers import THIS_PROCESS, WorkerLost, Workers
from histograph.progress import progress_bar
from histograph.slides.opening import slide_files

# A worker's share: enough small slides to overlap reading with encoding, and little to redo if it dies.
_SHARE_SLIDES, _SHARE_BYTES, _FEWEST_SHARES = 16, 200 << 20, 64


def extract_slides(
    slides: dict[str, Path],
    folder: Path,
    extractor: Extractor,
    on_tiled: OnTiled | None = None,
    required: Recipe | None = None,
    workers: Workers = THIS_PROCESS,
) -> Extraction:
    """Bring `folder/<id>.h5` up to date for each slide. One that fails does not stop the others.

    A slide whose features would not fit `required` is refused before it is encoded.
    """
    result, started = Extraction(folder, extractor.precision), time.perf_counter()
    stale = {}
    for name, path in slides.items():
        try:
            change = _what_changed(name, path, result.file(name), extractor, required is not None)
        except InputError as error:
            result.failures.append(error.as_failure())
            continue
        if change == "slide":  # features of a slide that is gone must not pass for its successor's
            result.file(name).replace(_outdated(folder, name))
        if change is None:
            result.unchanged.append(name)
        else:
            stale[name] = path
    work = _Extracting(folder, extractor, on_tiled, required)
    if workers.are_elsewhere:
        _share_out(work, stale, workers, result)
    elif stale:
        result.include(work(stale))
    for name in result.extracted + result.unchanged:
        _outdated(folder, name).unlink(missing_ok=True)
    result.seconds = time.perf_counter() - started
    return result


def _outdated(folder: Path, name: str) -> Path:
    return folder / f"{name}.h5.outdated"


@dataclass(frozen=True)
class _Extracting:
    folder: Path
    extractor: Extractor
    on_tiled: OnTiled | None
    required: Recipe | None

    def __call__(self, slides: dict[str, Path]) -> Extraction:
        result = Extraction(self.folder, self.extractor.precision)
        Pipeline(self.extractor, result, self.on_tiled, self.required, len(slides)).run(slides)
        return result


def _share_out(work: _Extracting, slides: dict[str, Path], workers: Workers, result: Extraction) -> None:
    shares = _shares(slides)
    with progress_bar("Extracting", len(slides), "slides") as bar:
        while shares:
            suspects: dict[str, Path] = {}
            for first, done in workers.each(work, shares):
                if not isinstance(done, InputError):
                    result.include(done)
                elif not isinstance(done, WorkerLost):
                    raise done  # the encoder's fault, not a slide's
                elif len(shares[first]) > 1:
                    suspects |= shares[first]
                    continue
                else:
                    result.failures.append(Failure(str(slides[first]), done.cause, done.remedy))
                bar.update(len(shares[first]))
            shares = {name: {name: path} for name, path in suspects.items()}
    result.extracted.sort()


def _shares(slides: dict[str, Path]) -> dict[str, dict[str, Path]]:
    """By the id of each share's first slide."""
    most = min(max(len(slides) // _FEWEST_SHARES, 1), _SHARE_SLIDES)
    shares: list[dict[str, Path]] = []
    size = 0
    for name, path in slides.items():
        if not shares or len(shares[-1]) == most or size >= _SHARE_BYTES:
            shares.append({})
            size = 0
        shares[-1][name] = path
        with suppress(OSError, InputError):  # the worker reports it
            size += sum(file.stat().st_size for file in slide_files(path))
    return {next(iter(share)): share for share in shares}


def _what_changed(
    name: str, path: Path, target: Path, extractor: Extractor, needs_texture: bool
) -> Literal["new", "slide", "settings"] | None:
    """None if `target` was made from this slide with these settings. Refuses to replace another's."""
    try:
        with h5py.File(target, "r") as file:
            description, is_complete = read_description(file), "texture" in file or not needs_texture
    except OSError:
        return "new"
    if description is None:
        raise InputError(path, f"{target} exists and was made by another tool", "Give another --out")
    recipe, earlier = description
    tiler = extractor.tiler
    source = Source.of(path, tiler.settings.slide_mpp, tiler.mask_for(name), known=earlier)
    if source.sha256 != earlier.sha256 and earlier.is_still_there():
        raise InputError(
            path,
            f"{target} holds another slide of the same name, {earlier.path}",
            "Rename one, or give another --out",
        )
    if source.sha256 != earlier.sha256:
        return "slide"
    wanted = extractor.recipe(recipe.width, scale_known=recipe.mpp is not None)
    if extractor.precision_is_free:
        wanted = replace(wanted, precision=recipe.precision)
    same = source.gives_same_tiles(earlier) and replace(wanted, weights_file=recipe.weights_file) == recipe
    return None if same and is_complete else "settings"

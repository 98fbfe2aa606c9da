"""Bringing a folder of feature files up to date, in this process or on workers."""

import itertools
import os
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import h5py

from histograph.errors import Failure, InputError
from histograph.features.extractor import Extractor
from histograph.features.files import read_description, record_source
from histograph.features.pipeline import Extraction, OnTiled, Pipeline
from histograph.features.recipe import Recipe
from histograph.features.source import Source
from histograph.parallel.workers import THIS_PROCESS, WorkerLost, Workers
from histograph.progress import log, progress_bar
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
            change, source = what_changed(name, path, result.file(name), extractor, required is not None)
            if change == "slide":
                _set_aside(result.file(name), path)
        except InputError as error:
            result.failures.append(error.as_failure())
            continue
        if change == "place" and source:
            record_source(result.file(name), source)
        if change in (None, "place"):
            result.unchanged.append(name)
        else:
            stale[name] = path
    work = _Extracting(folder, extractor, on_tiled, required)
    if workers.are_elsewhere:
        _share_out(work, stale, workers, result)
    elif stale:
        result.include(work(stale))
    result.seconds = time.perf_counter() - started
    return result


def _set_aside(features: Path, slide: Path) -> None:
    """They must not pass for the new slide's, and the old slide may only have moved."""
    names = (f"{features.name}.outdated{number or ''}" for number in itertools.count())
    features.replace(outdated := next(path for path in map(features.with_name, names) if not os.path.lexists(path)))
    log.warning("%s is not the slide that was there before, whose features are kept as %s", slide, outdated)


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


def what_changed(
    name: str, path: Path, target: Path, extractor: Extractor, needs_texture: bool
) -> tuple[Literal["new", "slide", "settings", "place"] | None, Source | None]:
    """None if `target` was made from this slide with these settings. Refuses to replace anything but its features."""
    if not os.path.lexists(target):
        return "new", None
    try:
        with h5py.File(target, "r") as file:
            description, is_complete = read_description(file), "texture" in file or not needs_texture
    except OSError as error:
        cause = f"{target} exists and cannot be read as features"
        raise InputError(path, cause, "Move or delete that file, or give another --out") from error
    if description is None:
        raise InputError(path, f"{target} exists and was made by another tool", "Give another --out")
    recipe, earlier = description
    tiler = extractor.tiler
    source = Source.of(path, tiler.settings.slide_mpp, tiler.mask_for(name), known=earlier)
    source.require_successor(earlier, target)
    if source.sha256 != earlier.sha256:
        return "slide", source
    wanted = extractor.recipe(recipe.width, scale_known=recipe.mpp is not None)
    if extractor.precision_is_free:
        wanted = replace(wanted, precision=recipe.precision)
    wanted = replace(wanted, weights_file=recipe.weights_file)
    if not (is_complete and source.gives_same_tiles(earlier) and wanted == recipe):
        return "settings", source
    return "place" if source.path != earlier.path and not earlier.is_still_there() else None, source

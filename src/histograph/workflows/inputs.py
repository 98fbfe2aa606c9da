"""From slides to the features that a model or archive needs, the same way for every command."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import KW_ONLY, asdict, dataclass, replace
from functools import partial
from pathlib import Path

from histograph import options
from histograph.discovery import is_feature_file
from histograph.encoders.encoder import find_encoder
from histograph.encoders.hardened import encoder_folder
from histograph.encoders.runtime import usable_gpus
from histograph.errors import Failure, InputError
from histograph.features.bag import Bag
from histograph.features.cache import claim_cache, find_cache
from histograph.features.calibration import calibration_name
from histograph.features.extraction import extract_slides, what_changed
from histograph.features.extractor import Extractor, settle_extractor
from histograph.features.kept_encoder import encoder_beside
from histograph.features.local_encoders import LOCAL
from histograph.features.pipeline import Extraction
from histograph.features.reading import read_bag
from histograph.features.recipe import OTHER_TOOLS, Declaration, Recipe
from histograph.features.tiler import Tiler
from histograph.options import Precision, RuntimeName, Scheduler, StrPath
from histograph.outputs import OutputFolder, is_generated, require_generated
from histograph.parallel.opening import open_workers
from histograph.parallel.workers import THIS_PROCESS, Workers
from histograph.progress import progress_bar
from histograph.reports.preview import write_preview
from histograph.slides.masks import mask_files
from histograph.slides.slide import Box
from histograph.slides.tiling import Tiling, TilingSettings
from histograph.storage import hash_values


def optional_path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)


def workers_for(
    files: dict[str, Path],
    folder: Path,
    scheduler: Scheduler | None,
    runtime: RuntimeName,
    precision: Precision = "auto",
) -> AbstractContextManager[Workers]:
    """A GPU without a slide to encode gets no worker."""
    slides = sum(not is_feature_file(path) for path in files.values())
    gpus = usable_gpus(runtime, precision)[:slides] if scheduler is None and slides > 1 else []
    return open_workers(scheduler, gpus, folder)


def extract_with_previews(
    slides: dict[str, Path],
    folder: Path,
    extractor: Extractor,
    required: Recipe | None = None,
    workers: Workers = THIS_PROCESS,
) -> Extraction:
    output = OutputFolder.of(folder / "previews", "extract", [*slides.values(), *mask_files(extractor.tiler.masks)])
    require_generated(output.path)
    if is_generated(output.path):
        output.adopt("*.jpg")
    return extract_slides(slides, folder, extractor, partial(_preview, output), required, workers)


def _preview(output: OutputFolder, name: str, tiling: Tiling) -> None:
    with output.file(f"{name}.jpg", generated=True) as path:
        write_preview(tiling, path)


def planned_recipe(
    files: dict[str, Path], encoder: str | None, mpp: float | None, tile: int | None, views: int, whole_image_only: bool
) -> Recipe:
    """For the slides among `files`, which no stored recipe binds yet."""
    features = [path for path in files.values() if is_feature_file(path)]
    name, weights = encoder_beside(features if len(features) < len(files) else [], encoder, None)
    plan = Recipe(0, name, mpp=mpp, tile_px=tile, views=views, whole_image_only=whole_image_only)
    return replace(plan, weights_file=str(weights)) if weights else plan


@dataclass(frozen=True)
class RecipeFollower:
    """Gets features that fit a stored recipe, such as a model's, from slides and feature files alike."""

    recipe: Recipe
    home: Path
    """The folder that stores the recipe, and its int8 calibration if it has one."""
    declared: Declaration
    slide_mpp: float | None = None
    mask: StrPath | None = None
    weights: StrPath | None = None
    runtime: RuntimeName = "auto"
    _: KW_ONLY
    region: Box | None = None
    precision: Precision = "auto"
    binding: bool = True
    """False while the recipe is only a plan for slides, which feature files need not fit."""
    settled: dict[Path, Extractor] | None = None
    """Give an empty one to keep the encoder loaded from call to call."""
    workers: Workers = THIS_PROCESS

    @property
    def tiler(self) -> Tiler:
        recipe = self.recipe
        min_tissue = options.MIN_TISSUE if recipe.min_tissue is None else recipe.min_tissue
        settings = TilingSettings(
            recipe.mpp or options.MPP, recipe.tile_px or options.TILE_PX, min_tissue, self.slide_mpp, self.region
        )
        return Tiler(settings, optional_path(self.mask), recipe.views, recipe.whole_image_only)

    def apply[T](
        self, use: Callable[[Bag], T], files: dict[str, Path], folder: Path, doing: str
    ) -> tuple[list[T], list[Failure]]:
        """Call `use` on each input's bag. Slides are extracted into `folder`, where a later run finds them."""
        ready, failures = self.feature_files(files, folder)
        items, results = {name: (name, path, files[name]) for name, path in ready.items()}, {}
        with progress_bar(doing, len(ready), "slides") as bar:
            for name, result in self.workers.each(partial(self._use, use), items):
                if isinstance(result, InputError):
                    failures.append(result.as_failure(files[name]))
                else:
                    results[name] = result
                bar.update()
        return [results[name] for name in ready if name in results], failures

    def _use[T](self, use: Callable[[Bag], T], item: tuple[str, Path, Path]) -> T:
        return use(self.read(*item))

    def read(self, name: str, features: Path, given: Path) -> Bag:
        """The bag of the input `given`, from its feature file."""
        # A declaration is about feature files: it says nothing of a slide's own pixels.
        declared = replace(self.declared, slide_mpp=self.slide_mpp) if is_feature_file(given) else None
        bag = replace(read_bag(features, declared), id=name)
        if bag.source is not None and not is_feature_file(given):  # wherever it was when it was encoded
            bag = replace(bag, source=replace(bag.source, path=str(given.absolute())))
        if self.binding:
            bag.recipe.require(self.recipe, str(given))
        return bag

    def cache_in(self, folder: Path) -> Path:
        """Where `feature_files` writes: to `folder` only if that holds nothing of the user's or of another recipe."""
        return find_cache(folder, self._way)

    @property
    def _way(self) -> str:
        recipe = replace(self.recipe, precision=None, weights_file=None, hardened_on=None)
        named = [None] if recipe.weights_sha256 else [recipe.encoder, self.weights and str(self.weights)]
        pixels = self.slide_mpp, self.mask is None, self.precision
        return hash_values(asdict(replace(recipe, encoder=None)), named, pixels)

    def feature_files(self, files: dict[str, Path], folder: Path) -> tuple[dict[str, Path], list[Failure]]:
        ready = {name: path for name, path in files.items() if is_feature_file(path)}
        slides = {name: path for name, path in files.items() if name not in ready}
        if not slides:
            return ready, []
        if self.recipe.encoder is None or self.recipe.encoder.startswith(OTHER_TOOLS):
            cause = f"{self.home} was made from features that Histograph cannot reproduce from a slide"
            remedy = "Give feature files made the same way, or declare their --encoder and --mpp when training"
            return ready, [Failure(str(path), cause, remedy) for path in slides.values()]
        extractor = self.extractor(slides, folder)
        if (cache := self.cache_in(folder)) != folder:  # what fits there is still read
            for name, path in slides.items():
                with suppress(InputError):
                    if what_changed(name, path, folder / f"{name}.h5", extractor, self.binding)[0] in (None, "place"):
                        ready[name] = folder / f"{name}.h5"
        slides = {name: path for name, path in slides.items() if name not in ready}
        result = extract_with_previews(slides, cache, extractor, self.recipe if self.binding else None, self.workers)
        ready |= {name: result.file(name) for name in result.extracted + result.unchanged}
        return dict(sorted(ready.items())), result.failures

    def extractor(self, slides: dict[str, Path], folder: Path) -> Extractor:
        if self.settled is None:
            return self._settle(slides, folder)
        if self.home not in self.settled:
            self.settled[self.home] = self._settle(slides, folder)
        return self.settled[self.home].with_tiler(self.tiler)

    def _settle(self, slides: dict[str, Path], folder: Path) -> Extractor:
        recipe = self.recipe
        own = encoder_folder(self.home, recipe.weights_sha256 or "")  # a hardened model carries it
        name = self.declared.encoder or str(own if own.is_dir() else recipe.encoder)
        if name.startswith(LOCAL):
            cause = "was trained with an encoder from a local folder, whose place this machine does not know"
            raise InputError(self.home, cause, "Give that folder with --encoder")
        if recipe.readout and Path(name).is_dir():  # a folder only says where the weights are now
            name = f"{name}@{recipe.readout}"
        return settle_extractor(
            find_encoder(name, optional_path(self.weights or recipe.weights_file)),
            self.tiler,
            slides,
            claim_cache(folder, self._way),
            self.precision,
            self.runtime,
            self.home / calibration_name(recipe.calibration) if recipe.calibration else None,
            recipe,
            self.workers,
        )

"""`extract`."""

from pathlib import Path

from histograph import options
from histograph.discovery import SLIDE_SUFFIXES
from histograph.encoders.encoder import find_encoder
from histograph.features.extractor import network_of, settle_extractor
from histograph.features.kept_encoder import encoder_beside, warn_of_other_encoders
from histograph.features.pipeline import Extraction
from histograph.features.tiler import Tiler
from histograph.options import Inputs, Precision, RuntimeName, Scheduler, StrPath
from histograph.progress import log
from histograph.slides.tiling import TilingSettings
from histograph.storage import exclusive_folder
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import extract_with_previews, optional_path, workers_for


def extract(
    inputs: Inputs,
    *,
    out: StrPath,
    encoder: str | None = None,
    weights: StrPath | None = None,
    mpp: float = options.MPP,
    tile: int = options.TILE_PX,
    slide_mpp: float | None = None,
    mask: StrPath | None = None,
    min_tissue: float = options.MIN_TISSUE,
    views: int = 1,
    whole_image_only: bool = False,
    precision: Precision = "auto",
    calibration: StrPath | None = None,
    runtime: RuntimeName = "auto",
    scheduler: Scheduler | None = None,
) -> Extraction:
    """Cut slides into tiles and write their features to `out/<id>.h5`, with a preview of the tissue.

    A slide is skipped if its file is already there and both slide and settings are unchanged. One that
    fails is listed in the result's `failures`, and the others go on.

    Args:
        inputs: Slides, plain images, or folders of them.
        out: The feature folder.
        encoder: A name from `list_encoders()`, a timm name, a Hugging Face id or a model folder. `NAME@6` reads it
            after block 6. Left out, it is the encoder that made `out`, and for a new folder the default.
        weights: A local weights file for that encoder.
        mpp: The tiles' scale in µm/px.
        tile: The tiles' side in pixels.
        slide_mpp: The source's own pixel size. It overrides the file's.
        mask: A tissue mask or GeoJSON, or a folder of them named by slide.
        min_tissue: The share of a tile that must be tissue.
        views: Average each vector over 2, 4 or 8 flips and turns, at that many times the cost.
        whole_image_only: Shrink each plain image to one tile, as the retrieval paper does.
        precision: `auto` keeps to what `out` already holds, and is otherwise the fastest float type.
        calibration: Another cohort's int8 calibration, to get features that match it.
        runtime: `auto` is CUDA or else OpenVINO. `reference` is plain PyTorch in fp32.
        scheduler: Run on a Dask cluster: its address, its scheduler file, or the cluster itself.
    """
    folder = Path(out)
    tiler = Tiler(TilingSettings(mpp, tile, min_tissue, slide_mpp), optional_path(mask), views, whole_image_only)
    slides, failures = gather(inputs, SLIDE_SUFFIXES)
    name, file = encoder_beside(folder.glob("*.h5"), encoder, weights)
    found = find_encoder(name, optional_path(file))
    log.info("The encoder is %s", found.entry.name)
    if encoder or weights:
        warn_of_other_encoders(folder, network_of(found))
    with exclusive_folder(folder), workers_for(slides, folder, scheduler, runtime, precision) as workers:
        extractor = settle_extractor(
            found, tiler, slides, folder, precision, runtime, optional_path(calibration), workers=workers
        )
        result = extract_with_previews(slides, folder, extractor, workers=workers)
    result.failures[:0] = failures
    return result

"""How a set of features was made, and whether two sets can be used together."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from histograph.encoders.table import ENCODERS
from histograph.errors import InputError, UsageError, name_a_few

OTHER_TOOLS = ("trident:", "stamp:")
"""Their encoders' names get these prefixes, since they are not ours: TRIDENT's ctranspath is CHIEF's."""


@dataclass(frozen=True)
class Recipe:
    """None means unknown. An unknown encoder or scale matches only another unknown."""

    width: int
    encoder: str | None = None
    weights_sha256: str | None = None
    weights_file: str | None = None
    """Where the user's own weights were, if they gave any."""
    preprocessing: str | None = None
    precision: str | None = None
    calibration: str | None = None
    """The hash of the int8 calibration file."""
    mpp: float | None = None
    tile_px: int | None = None
    min_tissue: float | None = None
    views: int = 1
    """Each vector is the mean over this many flips and turns."""
    whole_image_only: bool = False
    hardened_on: str | None = field(default=None, repr=False)
    """The record of the slides that a hardened encoder learnt from. They cannot test what is built on it."""
    readout: str | None = None
    """The blocks and pooling, as an encoder's name writes them. None is the network's own output."""

    @property
    def network(self) -> tuple[str | None, ...]:
        """What decides a tile's features, whatever the encoder is called."""
        return self.weights_sha256, self.preprocessing, self.readout

    def differences(self, other: Recipe) -> list[str]:
        """What keeps these features from standing in for `other`. fp32 and half precision do not."""
        found = []
        if self.weights_sha256 and other.weights_sha256:
            if self.network != other.network:
                found.append(f"encoder {self._exact_encoder()}, not {other._exact_encoder()}")
        elif self.encoder != other.encoder:
            found.append(f"encoder {self.encoder or 'unknown'}, not {other.encoder or 'unknown'}")
        if self.width != other.width:
            found.append(f"width {self.width}, not {other.width}")
        if not math.isclose(self.mpp or 0, other.mpp or 0, rel_tol=0.01):
            found.append(f"scale {self._scale()}, not {other._scale()}")
        if self.tile_px and other.tile_px and self.tile_px != other.tile_px:
            found.append(f"tiles of {self.tile_px} px, not {other.tile_px}")
        if self.views != other.views:
            found.append(f"{self.views} views averaged, not {other.views}")
        if self.whole_image_only != other.whole_image_only:
            found.append("the whole image only" if self.whole_image_only else "tiles, not the whole image only")
        if self.calibration != other.calibration:
            found.append(f"precision {self._arithmetic()}, not {other._arithmetic()}")
        return found

    def require(self, wanted: Recipe, source: str) -> None:
        """Refuse `source`, which has this recipe, unless it can stand in for `wanted`."""
        if found := self.differences(wanted):
            remedy = "Extract it with the same settings"
            if self.encoder is None and wanted.encoder:
                remedy += ", or declare how it was made with --encoder and --mpp"
            elif found[0].startswith("encoder") and wanted.weights_sha256:
                remedy = f"Give the slide itself, or extract it with --encoder {wanted.encoder}"
            elif self.mpp is None and wanted.mpp:
                remedy = "Give the source's pixel size with --slide-mpp, or a feature file's scale with --mpp"
            elif self.mpp and wanted.mpp is None:
                remedy = "Extract the training images with --slide-mpp, so that their scale is known, and train again"
            raise InputError(source, f"its features have {'; '.join(found)}", remedy)

    def _exact_encoder(self) -> str:
        return f"{self.encoder} (weights {str(self.weights_sha256)[:8]})"

    def _scale(self) -> str:
        return f"{self.mpp:g} µm/px" if self.mpp else "unknown"

    def _arithmetic(self) -> str:
        return f"int8 (calibration {self.calibration[:8]})" if self.calibration else "floating point"


@dataclass(frozen=True)
class Declaration:
    """What the user says of feature files that do not record it. It never overrides a record."""

    encoder: str | None = None
    mpp: float | None = None
    slide_mpp: float | None = None

    def __post_init__(self) -> None:
        for option, value in (("--mpp", self.mpp), ("--slide-mpp", self.slide_mpp)):
            if value is not None and not 0.01 <= value <= 100:
                raise UsageError(f"{option} is {value}. Give a value from 0.01 to 100.")

    def complete(self, recipe: Recipe) -> Recipe:
        name = self.encoder and (self.encoder.lower() if self.encoder.lower() in ENCODERS else self.encoder)
        return replace(recipe, encoder=recipe.encoder or name, mpp=recipe.mpp or self.mpp)


def shared_recipe(recipes: Mapping[str, Recipe]) -> Recipe:
    """The recipe of a cohort, keyed by file. A mixed cohort is refused, naming the odd files."""
    common = Counter(recipes.values()).most_common(1)[0][0]
    odd = {name: found for name, recipe in recipes.items() if (found := recipe.differences(common))}
    if odd:
        raise InputError(
            name_a_few(list(odd)),
            f"made differently from the rest of the cohort ({'; '.join(next(iter(odd.values())))})",
            "Extract the whole cohort with the same settings, or leave these out",
        )
    return common

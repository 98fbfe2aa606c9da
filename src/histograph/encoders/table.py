"""The encoders known by name. To add one, add an entry."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from histograph.encoders.readout import Readout

Family = Literal["timm", "dinov2", "ctranspath", "transformers", "short-resnet"]
Interpolation = Literal["bilinear", "bicubic"]


@dataclass(frozen=True)
class Preprocessing:
    """The whole tile is resized to `size_px`, never cropped, then scaled to [0, 1] and standardised."""

    size_px: int = 224
    interpolation: Interpolation = "bicubic"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class EncoderEntry:
    name: str
    family: Family
    """Which builder in `networks` reads its weights."""
    repository: str
    """A Hugging Face id, or a folder laid out like one."""
    licence: str
    architecture: str = ""
    """timm's name for it. The `transformers` family reads the repository's own configuration."""
    width: int | None = None
    pathology: bool = False
    preprocessing: Preprocessing = Preprocessing()
    files: tuple[str, ...] = ("model.safetensors", "pytorch_model.bin")
    """The weights are in the first of these that exists."""
    readout: Readout | None = None
    """None is the network's own output."""

    @property
    def base_name(self) -> str:
        """Without the readout that the user may have added."""
        return self.name.removesuffix(f"@{self.readout}")

    def read_at(self, readout: Readout) -> Self:
        if readout == self.readout:
            return self
        return replace(self, name=f"{self.base_name}@{readout}", readout=readout, width=None)


_HALVES = (0.5, 0.5, 0.5)


def _compared(name: str, timm_name: str, width: int, licence: str = "Apache-2.0", halves: bool = False) -> EncoderEntry:
    """One of the retrieval paper's ImageNet encoders, at that paper's 256 px."""
    preprocessing = Preprocessing(256, mean=_HALVES, std=_HALVES) if halves else Preprocessing(256)
    architecture = timm_name.partition(".")[0]
    return EncoderEntry(name, "timm", f"timm/{timm_name}", licence, architecture, width, preprocessing=preprocessing)


# fmt: off
_ENTRIES = (
    EncoderEntry("dinov2-small", "dinov2", "facebook/dinov2-small", "Apache-2.0",
                 "vit_small_patch14_dinov2", 384),
    EncoderEntry("dinov2-small-short", "dinov2", "facebook/dinov2-small", "Apache-2.0",
                 "vit_small_patch14_dinov2", 768, readout=Readout((8,))),
    EncoderEntry("dinov2-small-fast", "dinov2", "facebook/dinov2-small", "Apache-2.0",
                 "vit_small_patch14_dinov2", 768, preprocessing=Preprocessing(168), readout=Readout((8,))),
    EncoderEntry("resnet18", "timm", "timm/resnet18.a1_in1k", "Apache-2.0", "resnet18", 512),
    EncoderEntry("resnet18-short", "short-resnet", "timm/resnet18.a1_in1k", "Apache-2.0", "resnet18", 256,
                 preprocessing=Preprocessing(96, "bilinear")),
    EncoderEntry("resnet50", "timm", "timm/resnet50.a1_in1k", "Apache-2.0", "resnet50", 2048),
    EncoderEntry("ctranspath", "ctranspath", "jamesdolezal/CTransPath", "GPL-3.0, non-commercial",
                 "swin_tiny_patch4_window7_224", 768, pathology=True,
                 preprocessing=Preprocessing(interpolation="bilinear"), files=("ctranspath.pth",)),
    EncoderEntry("retccl", "timm", "jamesdolezal/RetCCL", "GPL-3.0, non-commercial",
                 "resnet50", 2048, pathology=True,
                 preprocessing=Preprocessing(256, "bilinear"), files=("retccl.pth",)),
    EncoderEntry("phikon", "transformers", "owkin/phikon", "Owkin, non-commercial",
                 width=768, pathology=True),
    EncoderEntry("phikon-v2", "transformers", "owkin/phikon-v2", "Owkin, non-commercial",
                 width=1024, pathology=True),
    EncoderEntry("kaiko-small", "timm", "1aurent/vit_small_patch16_224.kaiko_ai_towards_large_pathology_fms",
                 "Kaiko, non-commercial", "vit_small_patch16_224", 384, pathology=True,
                 preprocessing=Preprocessing(224, "bilinear", _HALVES, _HALVES)),
    EncoderEntry("midnight", "transformers", "kaiko-ai/midnight", "MIT", width=1536, pathology=True,
                 preprocessing=Preprocessing(224, "bilinear", _HALVES, _HALVES)),
    _compared("vgg19", "vgg19.tv_in1k", 4096, "BSD-3-Clause"),
    _compared("mobilenetv2", "mobilenetv2_100.ra_in1k", 1280),
    _compared("densenet121", "densenet121.tv_in1k", 1024),
    _compared("xception", "legacy_xception.tf_in1k", 2048, halves=True),
    _compared("inception-resnet-v2", "inception_resnet_v2.tf_in1k", 1536, halves=True),
    _compared("nasnet-large", "nasnetalarge.tf_in1k", 4032, halves=True),
    _compared("efficientnetv2-m", "tf_efficientnetv2_m.in1k", 1280, halves=True),
)
# fmt: on

ENCODERS = {entry.name: entry for entry in _ENTRIES}

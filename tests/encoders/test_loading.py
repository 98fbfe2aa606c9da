import json
import re

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from making import downloading, pretrained, stained
from torch import nn

from histograph.encoders import hub
from histograph.encoders.encoder import find_encoder
from histograph.encoders.networks import build_network
from histograph.encoders.shortcuts import take_shortcuts
from histograph.encoders.table import ENCODERS
from histograph.errors import InputError, UsageError


def tiles(size, count=1):
    return torch.from_numpy(np.stack([stained(size, size, seed=seed) for seed in range(count)]))


def normalised(pixels, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    return ((pixels / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)


def test_dinov2_equals_the_transformers_model_with_and_without_shortcuts():
    network = build_network(pretrained("dinov2-small"))
    with torch.no_grad():
        expected = downloading(transformers.AutoModel.from_pretrained, "facebook/dinov2-small")(
            normalised(tiles(224, 2))
        ).pooler_output
    assert torch.allclose(network(tiles(224, 2)), expected, atol=2e-3)
    assert torch.allclose(take_shortcuts(network)(tiles(224, 2)), expected, atol=2e-3)


def test_retccl_loads_torchvision_keys_strictly_and_sees_256_pixels(tmp_path):
    import torchvision

    model = torchvision.models.resnet50().eval()
    model.fc = nn.Identity()
    weights = model.state_dict()
    torch.save(weights, tmp_path / "retccl.pth")
    with torch.no_grad():
        expected = model(normalised(tiles(256)))
    assert torch.allclose(
        build_network(find_encoder("retccl", tmp_path / "retccl.pth"))(tiles(256)), expected, atol=1e-2
    )
    del weights["layer4.2.conv3.weight"]
    torch.save(weights, tmp_path / "short.pth")
    with pytest.raises(InputError, match=r"short\.pth.*layer4\.2\.conv3"):
        build_network(find_encoder("retccl", tmp_path / "short.pth"))


def test_ctranspath_loads_from_the_authors_layout_and_from_a_converted_one(tmp_path):
    swin = timm.create_model("swin_tiny_patch4_window7_224", num_classes=0).eval()
    swin.patch_embed.proj = nn.Sequential(
        *(nn.Conv2d(3, 12, 3, 2, 1, bias=False), nn.BatchNorm2d(12), nn.ReLU()),
        *(nn.Conv2d(12, 24, 3, 2, 1, bias=False), nn.BatchNorm2d(24), nn.ReLU()),
        nn.Conv2d(24, 96, 1),
    ).eval()
    authors = {
        re.sub(r"layers\.(\d)\.downsample", lambda m: f"layers.{int(m[1]) - 1}.downsample", key): value
        for key, value in swin.state_dict().items()
    }
    authors |= {f"layers.0.blocks.1.{name}": torch.zeros(1) for name in ("attn_mask", "attn.relative_position_index")}
    torch.save({"model": authors}, tmp_path / "ctranspath.pth")
    safetensors.torch.save_file(swin.state_dict(), tmp_path / "model.safetensors")
    with torch.no_grad():
        expected = swin(normalised(tiles(224)))
    for name in ("ctranspath.pth", "model.safetensors"):
        assert torch.allclose(
            build_network(find_encoder("ctranspath", tmp_path / name))(tiles(224)), expected, atol=1e-4
        )


def test_kaiko_uses_its_own_statistics(tmp_path):
    vit = timm.create_model("vit_small_patch16_224", num_classes=0).eval()
    safetensors.torch.save_file(vit.state_dict(), tmp_path / "model.safetensors")
    network = take_shortcuts(build_network(find_encoder("kaiko-small", tmp_path / "model.safetensors")))
    with torch.no_grad():
        assert torch.allclose(network(tiles(224)), vit(normalised(tiles(224), [0.5] * 3, [0.5] * 3)), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "extra"),
    [("ViT", {}), ("Dinov2", {}), ("Dinov2", {"use_swiglu_ffn": True})],
    ids=["as phikon", "as phikon-v2", "as midnight"],
)
def test_transformers_models_give_their_class_token_and_load_strictly(tmp_path, family, extra):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    model = transformers.AutoModel.from_config(getattr(transformers, f"{family}Config")(**sizes, **extra)).eval()
    model.save_pretrained(tmp_path)
    processor = {"size": {"height": 32, "width": 32}, "image_mean": [0.4] * 3, "image_std": [0.3] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    with torch.no_grad():
        expected = model(normalised(tiles(32), [0.4] * 3, [0.3] * 3)).last_hidden_state[:, 0]
    assert torch.allclose(build_network(find_encoder(str(tmp_path)))(tiles(32)), expected, atol=1e-4)

    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del weights["layernorm.weight"]
    safetensors.torch.save_file(weights, tmp_path / "short.safetensors")
    with pytest.raises(InputError, match="layernorm"):
        build_network(find_encoder(str(tmp_path), tmp_path / "short.safetensors"))


def test_a_timm_name_finds_the_same_weights_as_the_table():
    assert pretrained("resnet18").identity == find_encoder("resnet18.a1_in1k").identity


class Unpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_weights_are_never_unpickled(tmp_path):
    torch.save({"model": Unpickled(tmp_path / "ran")}, tmp_path / "w.pth")
    with pytest.raises(InputError, match=r"w\.pth"):
        build_network(find_encoder("resnet18", tmp_path / "w.pth"))
    assert not (tmp_path / "ran").exists()


def test_a_timeout_of_years_does_not_overflow(monkeypatch):
    def download(*_):
        return "waits" if 1000 * huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT < 2**31 else "overflows"

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert hub.fetch("nobody/nothing", ("model.safetensors",)).name == "waits"


def test_an_encoder_that_cannot_be_had_is_an_error(monkeypatch):
    def refuse(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(InputError, match=r"nobody/nothing.*offline.*--weights"):
        hub.fetch("nobody/nothing", ("model.safetensors",))
    with pytest.raises(UsageError, match="dinov2-small"):
        find_encoder("dino")


@pytest.mark.parametrize(
    "entry",
    [e for e in ENCODERS.values() if e.repository.startswith("timm/") and e.family == "timm"],
    ids=lambda e: e.name,
)
def test_imagenet_entries_agree_with_timm(entry):
    published = timm.get_pretrained_cfg(entry.repository.removeprefix("timm/"))
    assert (published.mean, published.std) == (entry.preprocessing.mean, entry.preprocessing.std)
    assert published.license == entry.licence.lower()
    model = timm.create_model(entry.architecture, num_classes=0, device="meta").eval()
    size = entry.preprocessing.size_px
    assert model(torch.empty(1, 3, size, size, device="meta")).shape == (1, entry.width)


def test_the_short_resnet_is_timms_up_to_its_third_stage():
    network, whole = (
        build_network(pretrained("resnet18-short")),
        downloading(timm.create_model, "resnet18.a1_in1k", pretrained=True),
    )
    tiles = 255 * torch.rand(1, 96, 96, 3, generator=torch.Generator().manual_seed(0))
    stages = whole.eval().forward_intermediates((tiles.permute(0, 3, 1, 2) - network.mean) / network.std)[1]
    assert torch.allclose(network(tiles), stages[3].mean(dim=(2, 3)), atol=1e-5)

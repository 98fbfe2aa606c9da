"""Small synthetic inputs."""

import csv
import json
import os
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from histograph.encoders.encoder import find_encoder
from histograph.errors import InputError
from histograph.slides.writing import write_pyramid

GLASS, PINK, PURPLE = (243, 243, 243), (225, 150, 195), (140, 90, 170)


def stained(height, width, colour=PINK, seed=0, grain=8, contrast=12):
    coarse = np.random.default_rng(seed).normal(0, contrast, (height // grain + 1, width // grain + 1))
    texture = np.asarray(Image.fromarray(coarse.astype(np.float32)).resize((width, height), Image.BILINEAR))
    return np.clip(np.add(colour, texture[..., None]), 0, 255).astype(np.uint8)


def on_glass(seed=0, colour=PINK):
    """1280 × 960 px, with tissue in exactly 2 × 1 of the 320 px cells."""
    pixels = np.full((960, 1280, 3), GLASS, np.uint8)
    pixels[352:608, 352:928] = stained(256, 576, colour, seed)
    return pixels


def slide_file(path, seed=0, mpp=0.5, colour=PINK):
    write_pyramid(path, on_glass(seed, colour), mpp)
    return path


def image_file(path, seed=0, colour=PINK, side=512):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(stained(side, side, colour, seed)).save(path)
    return path


def encoder_folder(folder, seed=0, architecture="test_resnet", size=64):
    import timm

    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    safetensors.torch.save_file(timm.create_model(architecture).state_dict(), folder / "model.safetensors")
    published = {"input_size": [3, size, size], "mean": [0.5] * 3, "std": [0.25] * 3}
    (folder / "config.json").write_text(json.dumps({"architecture": architecture, "pretrained_cfg": published}))
    return folder


def downloading(load, *arguments, **named):
    """The one way for a test to reach the network: for weights, or for a reference library's copy of them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("NETWORK_RECORD")
        return load(*arguments, **named)


def unavailable(reason):
    """Offline, a test that needs a download is skipped. In CI that could hide a broken loader, so there it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def pretrained(name):
    try:
        return downloading(find_encoder, name)
    except InputError as error:
        unavailable(str(error))


def graded_bags(folder, count=36, classes=("0", "1", "2"), prefix="s", seed=0, width=12):
    """Bags on a 4-wide grid whose first four tiles are tumour, and `labels.csv`. Two slides a patient."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    rows = ["slide_id,patient_id,site,isup_grade"]
    for number in range(count):
        grade, tiles = number // 2 % len(classes), rng.integers(8, 14)
        features = rng.normal(size=(tiles, width))
        if grade:
            features[:4, [0, grade]] += 5
        with h5py.File(folder / f"{prefix}{number:02}.h5", "w") as file:
            file["features"], file["coords"] = features, 256 * np.stack(np.divmod(np.arange(tiles), 4), 1)
        rows.append(f"{prefix}{number:02},{prefix}p{number // 2},{'AB'[number // 6 % 2]},{classes[grade]}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def manual_blocks(page, language):
    text = (Path(__file__).parents[1] / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)

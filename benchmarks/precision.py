"""What healthy and broken paths score in the check against fp32, on real tiles, and what the check costs.

python benchmarks/precision.py DATA features [ENCODER ...]
python benchmarks/precision.py DATA gradient
python benchmarks/precision.py DATA hardening [ENCODER ...]
python benchmarks/precision.py DATA cost [ENCODER]
"""

import logging
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

from histograph.encoders.encoder import find_encoder
from histograph.encoders.runtime import offered_precisions, open_runtime
from histograph.encoders.self_check import feature_error, gain_lost

SETS = ("bach", "breakhis", "gleason-patches")


def groups_of(folder, count, seed=0):
    """The corners of the middle of each image: tiles as alike as those of one slide."""
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".jpg", ".png"))
    for file in np.random.default_rng(seed).choice(files, count, replace=False):
        image = Image.open(file).convert("RGB")
        image = np.asarray(image.resize((max(image.width, 512), max(image.height, 512))))
        top, left = image.shape[0] // 2 - 256, image.shape[1] // 2 - 256
        yield np.stack([image[y : y + 256, x : x + 256] for y in (top, top + 256) for x in (left, left + 256)])


def remembering(encode):
    known = {}

    def run(tiles):
        for tile in tiles:
            if tile.tobytes() not in known:
                known[tile.tobytes()] = encode(tile[None])[0]
        return np.stack([known[tile.tobytes()] for tile in tiles])

    return run


def features(data, *names):
    from histograph.encoders.quantisation import calibrate

    sets = {name: list(groups_of(data / name, 12)) for name in SETS}
    for name in names or ("dinov2-small", "resnet50", "resnet18"):
        encoder = find_encoder(name)
        exact = remembering(open_runtime(encoder, "openvino", "fp32").encode)
        with tempfile.TemporaryDirectory() as folder:
            calibration = Path(folder, "bach.calibration")
            calibration.write_bytes(calibrate(encoder, np.stack([g[0] for g in groups_of(data / "bach", 64, 1)])))
            offered = [each for each in offered_precisions("openvino") if each != "fp32"]
            paths = {each: open_runtime(encoder, "openvino", each, calibration).encode for each in offered}
        paths["broken: upside down"] = lambda tiles, exact=exact: exact(tiles[:, ::-1])
        paths["broken: red and blue swapped"] = lambda tiles, exact=exact: exact(tiles[..., ::-1])
        paths["broken: each tile given its neighbour's"] = lambda tiles, exact=exact: exact(tiles[[1, 2, 3, 0, 4]])
        for path, encode in paths.items():
            for place, groups in sets.items():
                report(f"{name}, {path}, {place}", remembering(encode) if path in offered else encode, exact, groups)


def report(title, fast, exact, groups):
    errors = [feature_error(fast, exact, tiles) for tiles in groups]
    print(f"{title}: error {min(errors):.3f} to {max(errors):.3f}, median {np.median(errors):.3f}", flush=True)


def gradient(data):
    import timm
    import torch
    from torch.nn import functional

    from histograph.encoders.openvino_runtime import compile_once, convert
    from histograph.encoders.resnet_gradient import TopClassGradient
    from histograph.robustness.workshop import TRANSFER_PX, TransferNetwork

    tiles = np.stack([group[0] for name in SETS for group in groups_of(data / name, 8)])
    network = TopClassGradient(find_encoder("resnet50"))
    resnet = timm.create_model("resnet50.a1_in1k", pretrained=True).eval().requires_grad_(False)

    def losses(pixels, top=None):
        logits = resnet((pixels.permute(0, 3, 1, 2) - network.mean) / network.std)
        top = logits.argmax(dim=1) if top is None else top
        return functional.cross_entropy(logits, top), top

    pixels = torch.tensor(tiles).float().requires_grad_()
    clean, top = losses(pixels)
    exact = torch.autograd.grad(clean, pixels)[0].numpy()
    paths = {"autograd": lambda: exact}
    paths["resnet-fgsm"] = partial(TransferNetwork("openvino").gradients, tiles.__getitem__, range(len(tiles)))
    if "bf16" in offered_precisions("openvino"):
        half = compile_once("the gradient", ["precision benchmark"], "bf16", partial(convert, network, TRANSFER_PX, ""))
        paths["the same in bf16"] = lambda: (half(tile[None])[0] for tile in tiles)
    for name, path in paths.items():
        found = np.stack(list(path()))
        signs = np.sign(found)
        lost = gain_lost(lambda _, found=found: found, lambda _: exact, tiles)
        attacked = (torch.tensor(tiles + levels * signs).clamp(0, 255) for levels in (1, 8, 25))
        rises = ", ".join(f"{losses(each, top)[0] - clean:.2f}" for each in attacked)
        agreement = (signs == np.sign(exact)).mean()
        print(f"{name}: signs {agreement:.4f}, gain kept {1 - lost:.4f}, loss rises at 1, 8 and 25/255 by {rises}")


def hardening(data, *names):
    import torch

    from histograph.encoders.networks import build_network
    from histograph.encoders.resizing import network_input
    from histograph.progress import log
    from histograph.robustness.hardening.lessons import Lessons
    from histograph.robustness.hardening.student import Student

    log.addHandler(logging.StreamHandler(sys.stdout))
    log.setLevel(logging.DEBUG)
    for name in names or ("resnet18-short", "resnet18", "resnet50", "dinov2-small"):
        encoder = find_encoder(name)
        for place in SETS:
            slides = [
                SimpleNamespace(
                    pixels=np.concatenate([network_input(tile, encoder.entry.preprocessing) for tile in tiles]),
                    taught=[],
                )
                for tiles in groups_of(data / place, 8)
            ]
            torch.manual_seed(0)
            student = Student(build_network(encoder), 2, 256, 2, "cpu", half=True)
            lessons, start = Lessons.of(slides, np.arange(8) % 2, SimpleNamespace(names="ab")), time.perf_counter()
            student.train(lessons, 0, 0, Path("no checkpoint"), print)  # with no time, it only checks
            print(f"  {name}, {place}: {time.perf_counter() - start:.1f} s", flush=True)


def cost(data, name="dinov2-small"):
    runtime, tiles = open_runtime(find_encoder(name), "openvino", "bf16"), next(groups_of(data / "bach", 1))
    start = time.perf_counter()
    feature_error(runtime.encode, runtime.in_fp32().encode, tiles)
    print(f"{name}: {time.perf_counter() - start:.2f} s, with the loading of fp32")


if __name__ == "__main__":
    parts = {"features": features, "gradient": gradient, "hardening": hardening, "cost": cost}
    parts[sys.argv[2]](Path(sys.argv[1]), *sys.argv[3:])

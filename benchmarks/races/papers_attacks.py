"""The paper's two attacks beside torchattacks and DeepRobust."""

import itertools
import sys
import time
from functools import partial
from unittest.mock import MagicMock

import numpy as np
import torch
from PIL import Image
from races.stage import Lap

from histograph.grading.batch import Sample
from histograph.robustness.attacks.edge_search import EdgeSearch
from histograph.robustness.surrogate import Surrogate
from histograph.robustness.workshop import TransferNetwork

LEVELS = 25  # ε = 0.1


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def fgsm(stage, count=24):
    import timm
    import torchattacks
    from torchvision.transforms import Normalize

    files = stage.rng.choice(sorted((stage.data / "bach").rglob("*.jpg")), count, replace=False)
    tiles = np.stack([np.asarray(Image.open(file).convert("RGB"))[256:512, 256:512] for file in files])
    resnet = timm.create_model("resnet50.a1_in1k", pretrained=True)
    model = torch.nn.Sequential(Normalize(resnet.pretrained_cfg["mean"], resnet.pretrained_cfg["std"]), resnet).eval()
    peer, network = torchattacks.FGSM(model, LEVELS / 255), TransferNetwork("openvino")

    def as_batch(pixels):
        return torch.tensor(pixels).permute(0, 3, 1, 2) / 255

    @torch.no_grad()
    def logits(images):
        return model(images)

    def theirs(pixels, batch_size, layout, labels=None):
        attacked = []
        for start in range(0, len(pixels), batch_size):
            images = as_batch(pixels[start : start + batch_size]).contiguous(memory_format=layout)
            top = logits(images).argmax(dim=1) if labels is None else labels[start : start + batch_size]
            attacked.append(peer(images, top))
        return (255 * torch.cat(attacked)).round().byte().permute(0, 2, 3, 1).numpy()

    def ours(pixels):
        signs = np.sign(list(network.gradients(pixels.__getitem__, range(len(pixels)))))
        return (pixels + LEVELS * signs).clip(0, 255).astype(np.uint8)

    def tuning_seconds(setting):
        model.to(memory_format=setting[1])
        theirs(tiles[: setting[0]], *setting)
        return timed(lambda: theirs(tiles[:4], *setting))[1]

    best = min(itertools.product((1, 4), (torch.contiguous_format, torch.channels_last)), key=tuning_seconds)
    model.to(memory_format=best[1])
    top = logits(as_batch(tiles)).argmax(dim=1)
    ours(tiles[:4])
    attacked, seconds = timed(lambda: ours(tiles))
    for name, labels in (("torchattacks, tuned", None), ("torchattacks, told the top classes", top)):
        reference, peer_seconds = timed(partial(theirs, tiles, *best, labels))
        losses = [torch.nn.functional.cross_entropy(logits(as_batch(each)), top) for each in (attacked, reference)]
        note = "mean loss {:.2f} against {:.2f}".format(*losses)
        yield Lap(f"resnet-fgsm, {count} tiles", "Python", seconds, name, peer_seconds, note)


def cohort(tiles, rng, count=40, width=384):
    """Synthetic slides, a third of whose tiles show their class."""
    for number in range(count):
        features = rng.normal(size=(tiles, width)).astype(np.float32)
        features[: tiles // 3, :8] += 2 * (number % 2)
        yield Sample(features, np.stack(np.divmod(np.arange(tiles), round(tiles**0.5)), axis=1) * 256.0), number % 2


def flips(sample, loss, rounds, rng):
    return list(EdgeSearch(sample.graph, 0.05, rng).greedily(loss, rounds))[-1]


def meta_gradient(stage):
    sys.modules["deeprobust.graph.global_attack.prbcd"] = MagicMock()  # unused here, and fails without torch_sparse
    from deeprobust.graph.defense import GCN
    from deeprobust.graph.global_attack import MetaApprox

    rng = stage.rng
    slides = list(cohort(500, rng))
    sample = slides[1][0]

    def ours():
        return flips(sample, partial(Surrogate.train(slides, 2).loss, sample.x, label=1, over_all_steps=True), 20, rng)

    adjacency = (sample.graph.adjacency.as_scipy().toarray() > 0).astype(np.float32) - np.eye(500, dtype=np.float32)
    adjacency, labels, order = torch.tensor(adjacency), (torch.arange(500) < 166).long(), rng.permutation(500)
    gcn = GCN(384, 16, 2, dropout=0, with_relu=False, with_bias=False, device="cpu")
    gcn.fit(sample.x, adjacency, labels, order[:50])
    peer = MetaApprox(gcn, 500, sample.x.shape, lambda_=0.5)
    _, theirs = timed(lambda: peer.attack(sample.x, adjacency, labels, order[:50], order[50:], 1, ll_constraint=False))
    found, seconds = timed(ours)
    yield Lap("meta-gradient, 500 tiles", "Python", seconds, "DeepRobust", theirs, f"{len(found)} flips against its 1")


def race(stage):
    yield from fgsm(stage)
    yield from meta_gradient(stage)

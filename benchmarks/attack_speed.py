"""The paper's two attacks beside torchattacks and DeepRobust, which must be importable (pip install --no-deps)."""

import itertools
import sys
import time
from functools import partial
from unittest.mock import MagicMock

import numpy as np
import torch
from common import arguments, row
from PIL import Image

from histograph.grading.batch import Sample
from histograph.graphs.tile_graph import TileGraph
from histograph.robustness.attacks.edge_search import EdgeSearch
from histograph.robustness.surrogate import Surrogate
from histograph.robustness.workshop import TransferNetwork

LEVELS = 25  # ε = 0.1


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def fgsm(data, count=24):
    import timm
    import torchattacks
    from torchvision.transforms import Normalize

    files = sorted((data / "bach").rglob("*.jpg"))[:: 320 // count][:count]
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
    runs = {
        "torchattacks, tuned": timed(lambda: theirs(tiles, *best)),
        "torchattacks, told the top classes": timed(lambda: theirs(tiles, *best, top)),
        "Histograph": timed(lambda: ours(tiles)),
    }
    row("FGSM at 0.1", "tiles/s", "ratio", "top class changed", "mean loss", "pixels equal to the peer's")
    reference, reference_seconds = runs["torchattacks, tuned"]
    for name, (attacked, seconds) in runs.items():
        after = logits(as_batch(attacked))
        changed, loss = (after.argmax(dim=1) != top).float().mean(), torch.nn.functional.cross_entropy(after, top)
        row(
            name,
            count / seconds,
            reference_seconds / seconds,
            *map(float, (changed, loss, (attacked == reference).mean())),
        )


def cohort(tiles, rng, count=40, width=384):
    """Synthetic slides, a third of whose tiles show their class."""
    for number in range(count):
        features = rng.normal(size=(tiles, width)).astype(np.float32)
        features[: tiles // 3, :8] += 2 * (number % 2)
        yield Sample(features, np.stack(np.divmod(np.arange(tiles), round(tiles**0.5)), axis=1) * 256.0), number % 2


def flips(sample, loss, rounds, rng):
    return list(EdgeSearch(sample.graph, 0.05, rng).greedily(loss, rounds))[-1]


def meta_gradient_speed():
    sys.modules["deeprobust.graph.global_attack.prbcd"] = MagicMock()  # unused here, and fails without torch_sparse
    from deeprobust.graph.defense import GCN
    from deeprobust.graph.global_attack import MetaApprox

    rng = np.random.default_rng(0)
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
    row("meta-gradient, 500 tiles", "edges", "seconds")
    row("DeepRobust MetaApprox, its surrogate given", 1, theirs)
    row("Histograph, with the cohort's graphs and its surrogate", len(found), seconds)


def meta_gradient_strength():
    """Against greedy that tries every pair and takes the one best flip each time, by the true loss."""
    rng = np.random.default_rng(1)
    row("tiles", "flips", "share of greedy's loss increase: mean", "least")
    for tiles in (16, 30, 48):
        slides, shares = list(cohort(tiles, rng, width=32)), []
        surrogate = Surrogate.train(slides, 2)
        for sample, label in slides[:4]:
            loss = partial(surrogate.loss, sample.x, label=label, over_all_steps=True)
            found, clean = flips(sample, loss, 20, rng), sample.graph.pairs

            def after(flipped, loss=loss, clean=clean, tiles=tiles):
                pairs = np.setxor1d(clean, flipped).astype(int)
                isolates = len(np.unique(np.divmod(pairs, tiles))) < tiles
                return -np.inf if isolates else float(loss(TileGraph.of_pairs(pairs, tiles)))

            every, greedy = [i * tiles + j for i, j in itertools.combinations(range(tiles), 2)], []
            for _ in found:
                greedy = max(([*greedy, pair] for pair in every if pair not in greedy), key=after)
            shares.append((after(found) - after([])) / (after(greedy) - after([])))
        row(tiles, len(found), np.mean(shares), min(shares))


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("part", choices=["fgsm", "meta-gradient"])
    args = parser.parse_args()
    if args.part == "fgsm":
        fgsm(args.data)
    else:
        meta_gradient_speed()
        meta_gradient_strength()

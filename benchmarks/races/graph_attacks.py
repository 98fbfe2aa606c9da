"""Each white-box attack on a graph, beside the plain passes that it asks for; `edges` beside dense matrices."""

import math
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
from races.pixel_attacks import BASELINE, counted, plain_passes
from races.stage import RECIPE, Lap, seconds

import histograph
from histograph.features.reading import read_bag
from histograph.grading.batch import Batch, Sample
from histograph.grading.grader import Grader
from histograph.robustness.attacks.table import ATTACKS


def dense_denoise(x, kernel):
    residual = x
    for _ in range(10):
        residual = residual - kernel @ residual
    return x - residual


def dense_edge_gradients(grader, sample, rounds):
    """The gradient at every pair, as a dense implementation takes it before each batch of flips."""
    edges = torch.from_numpy(sample.graph.adjacency.as_scipy().toarray() > 0).float().requires_grad_()
    with mock.patch("histograph.grading.models.graph_transformer.denoise", dense_denoise):
        for _ in range(rounds):
            scale = edges.sum(dim=1).rsqrt()
            adjacency = scale[:, None] * edges * scale
            gram = adjacency @ adjacency
            cosine = (gram / torch.outer(*[gram.diagonal().sqrt()] * 2)).clamp(max=1 - 1e-6)
            graph = SimpleNamespace(adjacency=adjacency, kernel=0.5 * (1 - cosine.arccos() / math.pi) * gram)
            grader(replace(Batch.of([sample]), graph=graph))[0, 0].backward()


def on_graphs(stage, grader, tiles):
    bag = read_bag(shutil.copy(stage.bags(2, tiles) / "000000.h5", stage.empty() / "bag.h5"))
    sample = Sample.of(bag)
    for name, attack in ATTACKS.items():
        if attack.unit.surface != "pixels" and attack.uses == "gradients":
            options = {"out": stage.empty(), "attack": name, "restarts": 1, **RECIPE}
            ours, passes = counted(histograph.attack, stage.model, bag.path, **options)
            baseline, theirs = BASELINE, seconds(plain_passes, grader, sample, sample.x, lambda x: x, passes)
            if name == "edges":
                baseline, theirs = (
                    "dense gradients",
                    seconds(dense_edge_gradients, grader, sample, passes["scores"] - 1),
                )
            yield Lap(f"{name}, {len(sample.x):,} tiles", "Python", ours, baseline, theirs, str(dict(passes)))


def race(stage):
    grader = Grader.load(stage.model)
    for tiles in (300, 1500):
        yield from on_graphs(stage, grader, tiles)

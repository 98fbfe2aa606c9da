"""One epoch of the graph transformer beside torchmil's GTP with the same attention width, clusters, blocks and batch.

Graphs are built beforehand for both. GTP keeps all other layers as wide as the features; "narrowed" puts a linear
layer before it, so that it does less work than ours, which has a second projection and the denoiser.
"""

from dataclasses import replace

import numpy as np
import torch
from bags import GRADES, PANDA_SLIDES, WIDTH
from peers import torchmil_epoch
from races.stage import Lap, seconds

from histograph.features.reading import read_bag
from histograph.grading.batch import Sample
from histograph.grading.member import Member
from histograph.grading.optimisation import Task, Trainer
from histograph.grading.settings import PAPER, Settings

DEFAULT = replace(Settings(), whole_image=False)


def race(stage):
    for slides, presets in ((320, {"default": DEFAULT, "paper's": PAPER}), (PANDA_SLIDES, {"default": DEFAULT})):
        samples = [Sample.of(read_bag(path)) for path in sorted(stage.bags(slides, 300, WIDTH).glob("*.h5"))]
        rows, labels = np.arange(slides), np.arange(slides) % GRADES
        assert all(sample.graph.kernel for sample in samples)
        bags = torchmil_epoch.prepare((s.x, torch.tensor(s.coords), y) for s, y in zip(samples, labels, strict=True))
        for name, settings in presets.items():
            task, member = Task(samples, labels, rows, rows[:1], True, (stage.seed,)), Member(WIDTH, GRADES, settings)
            Trainer(member, replace(task, train=rows[:32]), settings, stage.work)._epoch(0)
            ours = seconds(Trainer(member, task, settings, stage.work)._epoch, 0)
            for peer, narrowed in (("torchmil's GTP", False), ("GTP narrowed", True)):
                trial = {
                    sparse: torchmil_epoch.epoch_seconds(bags[:48], settings, narrowed, sparse) for sparse in (0, 1)
                }
                theirs = torchmil_epoch.epoch_seconds(bags, settings, narrowed, min(trial, key=trial.get))
                yield Lap(f"{slides:,} bags of 300 × {WIDTH}, {name} widths", "Python", ours, peer, theirs)

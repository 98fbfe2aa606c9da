"""Plain PyTorch scripts that do what `extract`, `predict` and `search` do: COMMAND, then its arguments.

They are told each slide's tiles, so they spend nothing on finding tissue. They encode in batches of 4.
"""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import openslide
import torch
import transformers
from PIL import Image
from torch import nn

MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


@functools.cache
def encoder():
    return transformers.AutoModel.from_pretrained("facebook/dinov2-small", local_files_only=True).eval()


def encode(pixels):
    return encoder()((pixels - MEAN) / DEVIATION).pooler_output


def tiles_of(plan):
    slide, side = openslide.open_slide(plan["path"]), plan["side"]
    level = slide.get_best_level_for_downsample(side / 256)
    size = (round(side / slide.level_downsamples[level]),) * 2
    regions = [(tuple(place), level, size) for place in plan["coords"]] + [((0, 0), 0, slide.dimensions)] * plan[
        "whole"
    ]
    for region in regions:
        tile = slide.read_region(*region).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC)
        yield torch.from_numpy(np.array(tile)).permute(2, 0, 1) / 255


@torch.inference_mode()
def features_of(plan):
    return torch.cat([encode(batch) for batch in torch.stack(list(tiles_of(plan))).split(4)])


class Grader(nn.Module):
    """One graph transformer of Histograph's default widths, on a dense graph."""

    def __init__(self):
        super().__init__()
        self.gcn, self.assign, self.head = nn.Linear(384, 64), nn.Linear(64, 8), nn.Linear(64, 6)
        self.block = nn.TransformerEncoderLayer(64, 8, 128, batch_first=True)

    def forward(self, x, coords):
        nearest = torch.cdist(coords, coords).topk(min(9, len(x)), largest=False).indices
        hidden = self.gcn(x)[nearest].mean(dim=1).relu()
        tokens = torch.cat([torch.zeros(1, 64), self.assign(hidden).softmax(dim=1).T @ hidden])
        return self.head(self.block(tokens[None])[0, 0]), self.head(hidden).softmax(dim=1)


def extract(plans, out):
    for plan in json.loads(Path(plans).read_text()):
        torch.save(features_of(plan), Path(out, f"{Path(plan['path']).stem}.pt"))


@torch.inference_mode()
def predict(plans, model, out):
    from matplotlib import pyplot

    grader = Grader().eval()
    grader.load_state_dict(torch.load(model))
    for plan in json.loads(Path(plans).read_text()):
        coords, slide = torch.tensor(plan["coords"]).float(), openslide.open_slide(plan["path"])
        logits, by_tile = grader(features_of(plan), coords)
        Path(out, "predictions.csv").write_text(f"{plan['path']},{logits.argmax()}\n")
        pyplot.imshow(slide.get_thumbnail((1200, 1200)), extent=(0, *slide.dimensions, 0))
        pyplot.scatter(*(coords + plan["side"] / 2).T, c=1 - by_tile[:, 0], marker="s", alpha=0.5)
        pyplot.savefig(Path(out, "heatmap.png")), pyplot.close()


def search(plans, vectors):
    archived = np.load(vectors)
    for plan in json.loads(Path(plans).read_text()):
        query = features_of(plan).mean(dim=0).numpy()
        np.argsort(np.square(archived).sum(axis=1) - 2 * archived @ query)[:5]


if __name__ == "__main__":
    {"extract": extract, "predict": predict, "search": search}[sys.argv[1]](*sys.argv[2:])

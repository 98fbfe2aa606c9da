"""Extraction on a GPU as the common scripts do it: a DataLoader whose workers read with OpenSlide.

PLANS OUT WORKERS. It is told each slide's tiles, one loader serves all slides, and the network runs in bf16.
"""

import functools
import json
import sys
import time
from pathlib import Path

import numpy as np
import openslide
import torch
from PIL import Image
from plain import DEVIATION, MEAN, encoder

open_slide = functools.lru_cache(4)(openslide.open_slide)


class Tiles(torch.utils.data.Dataset):
    def __init__(self, plans):
        self.places = [(plan["path"], tuple(place), plan["side"]) for plan in plans for place in plan["coords"]]

    def __len__(self):
        return len(self.places)

    def __getitem__(self, row):
        path, place, side = self.places[row]
        slide = open_slide(path)
        level = slide.get_best_level_for_downsample(side / 256)
        tile = slide.read_region(place, level, (round(side / slide.level_downsamples[level]),) * 2)
        return torch.from_numpy(np.array(tile.convert("RGB").resize((224, 224), Image.Resampling.BICUBIC)))


@torch.inference_mode()
def extract(plans, out, workers):
    plans, network = json.loads(Path(plans).read_text()), encoder().to("cuda", torch.bfloat16)
    mean, deviation = MEAN.cuda(), DEVIATION.cuda()

    def encode(batch):
        pixels = batch.cuda(non_blocking=True).permute(0, 3, 1, 2) / 255
        return network(((pixels - mean) / deviation).bfloat16()).pooler_output.float()

    encode(torch.zeros(64, 224, 224, 3)).cpu()
    start = time.perf_counter()
    loader = torch.utils.data.DataLoader(Tiles(plans), 64, num_workers=int(workers), pin_memory=True)
    features = torch.cat([encode(batch) for batch in loader]).cpu()
    for plan, rows in zip(plans, features.split([len(plan["coords"]) for plan in plans]), strict=True):
        torch.save(rows.clone(), Path(out, f"{Path(plan['path']).stem}.pt"))
    return {"tiles": len(features), "seconds": time.perf_counter() - start}


if __name__ == "__main__":
    print(json.dumps(extract(*sys.argv[1:])))

"""LazySlide's side of `extraction.py`, run in its own environment: ENCODER SLIDE STORE (tune | SETTINGS).

Imports and loading the model are outside the time that it reports.
"""

import json
import shutil
import sys
import time

import lazyslide
import timm
import torch
import transformers
from torchvision.transforms import v2
from wsidata import open_wsi

TRANSFORM = v2.Compose(
    [
        v2.ToImage(),
        v2.Resize(224, v2.InterpolationMode.BICUBIC),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def load(encoder):
    if encoder == "dinov2-small":
        return transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    return timm.create_model(f"{encoder}.a1_in1k", pretrained=True, num_classes=0).eval()


def encoding(model, bf16=False, channels_last=False):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = model.to(memory_format=layout)

    def encode(x):
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            output = model(x.contiguous(memory_format=layout))
        return getattr(output, "pooler_output", output).float()

    return encode


def extract(model, slide, store, bf16=False, channels_last=False, **loader):
    encode = encoding(model, bf16, channels_last)
    encode(torch.zeros(1, 3, 224, 224))
    shutil.rmtree(store, ignore_errors=True)
    start = time.perf_counter()
    wsi = open_wsi(slide, store=store)
    lazyslide.pp.find_tissues(wsi)
    lazyslide.pp.tile_tissues(wsi, 256, mpp=0.625)
    lazyslide.tl.feature_extraction(wsi, encode, transform=TRANSFORM, device="cpu", pbar=False, **loader)
    wsi.write()
    return {"tiles": len(wsi.shapes["tiles"]), "seconds": time.perf_counter() - start}


def model_rate(model, batch_size, **settings):
    encode, x = encoding(model, **settings), torch.randn(batch_size, 3, 224, 224)
    encode(x[:1])
    start, tiles = time.perf_counter(), 0
    while time.perf_counter() - start < 2:
        tiles += len(encode(x))
    return tiles / (time.perf_counter() - start)


def tune(model, slide, store):
    """One setting at a time. bf16 is kept only where it is faster, which takes a processor that has it."""
    best, tried = {"bf16": False, "channels_last": True, "batch_size": 2}, {}
    for name, values in (
        ("bf16", (False, True)),
        ("channels_last", (False, True)),
        ("batch_size", (1, 2, 4, 8, 16, 32)),
    ):
        rates = {value: model_rate(model, **best | {name: value}) for value in values}
        best[name], tried[name] = max(rates, key=rates.get), {str(k): round(v, 2) for k, v in rates.items()}
    runs = {workers: extract(model, slide, store, **best, num_workers=workers) for workers in (1, 0)}
    tried["num_workers"] = {workers: round(run["tiles"] / run["seconds"], 2) for workers, run in runs.items()}
    return {"best": best | {"num_workers": max(runs, key=tried["num_workers"].get)}, "tried": tried}


if __name__ == "__main__":
    encoder, slide, store, settings = sys.argv[1:]
    model = load(encoder)
    print(
        json.dumps(
            tune(model, slide, store) if settings == "tune" else extract(model, slide, store, **json.loads(settings))
        )
    )

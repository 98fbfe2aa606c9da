"""The viewer's tiles beside OpenSlide's DeepZoomGenerator, for zooming in and panning on a 1,600 × 900 screen.

Each run opens the slide anew, and both make JPEGs of quality 85, one at a time.
"""

import io
import itertools
import shutil
import socket
import threading
from contextlib import closing, contextmanager

import httpx
import numpy as np
import openslide
import uvicorn
from fastapi import FastAPI, Response
from openslide.deepzoom import DeepZoomGenerator
from races.stage import Lap, best_of, keys_of, seconds, viewer

from histograph.slides.opening import open_slide
from histograph.slides.zooming import ZoomTiles

SCREEN = np.array([1600, 900])


def trace(size, side):
    """The tiles for zooming in on the middle from the whole slide, and panning at each level. Each is fetched once."""
    tiles = {}
    for power in range(max(int(np.log2(max(np.divide(size, SCREEN)))), 0), -1, -1):
        span = side << power
        for step in ((0, 0), (0.5, 0), (0.5, 0.6), (-0.3, 0.6), (-0.3, -0.5)):
            corner = np.divide(size, 2) + (np.array(step) - 0.5) * SCREEN * 2**power
            first, last = (
                np.clip(c, 0, np.subtract(size, 1)).astype(int) // span for c in (corner, corner + SCREEN * 2**power)
            )
            tiles |= dict.fromkeys(itertools.product([power], *map(range, first, last + 1, strict=True)))
    return list(tiles)


def peer_tile(generator, power, column, line):
    generator.get_tile(generator.level_count - 1 - power, (column, line)).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def theirs(path):
    with openslide.OpenSlide(path) as slide:
        generator = DeepZoomGenerator(slide, 256, overlap=0)
        return [peer_tile(generator, *tile) for tile in trace(slide.dimensions, 256)]


def ours(path):
    with closing(ZoomTiles(open_slide(path))) as tiles:
        return [tiles.jpeg(*tile) for tile in trace(tiles.slide.size, tiles.side)]


@contextmanager
def peer_server(slide):
    app, generator = FastAPI(), DeepZoomGenerator(slide, 256, overlap=0)

    @app.get("/{power}/{column}/{line}.jpg")
    def tile(power: int, column: int, line: int):
        return Response(peer_tile(generator, power, column, line), media_type="image/jpeg")

    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0)), listener.listen()
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        yield httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", trust_env=False)
        server.should_exit = True
        thread.join()


def fetch(client, prefix, tiles):
    return [client.get(prefix + "{}/{}/{}.jpg".format(*tile)).raise_for_status() for tile in tiles]


def race(stage):
    folder = stage.empty()
    stage.slide(folder / "composed JPEG.tiff", 20, 14)
    real = {
        "PANDA JPEG": "panda/train_images/*",
        "Aperio JPEG": "slides/CMU*",
        "JPEG 2000": "slides/tcga*",
        "NDPI": "slides/*.ndpi",
    }
    for name, pattern in real.items():
        source = next(stage.data.glob(pattern))
        shutil.copyfile(source, folder / f"{name}{source.suffix}")
    with viewer(slides=folder, out=stage.empty()) as client:
        keys = keys_of(client)
        for path in sorted(folder.iterdir()):
            yield Lap(path.stem, "Python", best_of(3, ours, path), "DeepZoomGenerator", best_of(3, theirs, path))
            with openslide.OpenSlide(path) as slide, peer_server(slide) as peer:
                side = client.get(f"slides/{keys[path.stem]}").json()["tile_side"]
                own = seconds(fetch, client, f"slides/{keys[path.stem]}/tiles/", trace(slide.dimensions, side))
                peer.get("openapi.json")
                yield Lap(
                    path.stem,
                    "web",
                    own,
                    "the same behind FastAPI",
                    seconds(fetch, peer, "", trace(slide.dimensions, 256)),
                )

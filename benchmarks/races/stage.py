"""What the races share: their inputs, a model, an archive, and ways to time each interface."""

import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
from bags import synthetic_cohort
from composed import PATCH_MPP
from PIL import Image

import histograph
from histograph import options
from histograph.slides.writing import write_pyramid

PEERS = Path(__file__).parents[1] / "peers"
ENCODER = "dinov2-small"  # the plain scripts' network, rather than the shorter default
RECIPE = {"encoder": ENCODER, "mpp": options.MPP}
WIDTH = 384


class Lap(NamedTuple):
    input: str
    interface: str
    seconds: float
    baseline: str
    theirs: float
    note: str = ""


def seconds(call, *arguments, **named):
    start = time.perf_counter()
    result = call(*arguments, **named)
    assert not getattr(result, "failures", None), result
    return time.perf_counter() - start


def best_of(count, call, *arguments, **named):
    return min(seconds(call, *arguments, **named) for _ in range(count))


def command(*arguments):
    """From a cold process."""
    return script("-m", "histograph", *arguments, "--quiet")


def script(*arguments):
    return seconds(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)


@contextmanager
def viewer(**options):
    with histograph.viewer_running(port=0, **options) as link:
        origin, _, token = link.partition("/?token=")
        hooks = {"response": [httpx.Response.raise_for_status]}
        headers = {"Authorization": f"Bearer {token}"}
        yield httpx.Client(base_url=f"{origin}/api", headers=headers, trust_env=False, timeout=600, event_hooks=hooks)


def keys_of(client):
    return {each["id"]: each["key"] for each in client.get("slides").json()["rows"]}


def grade_in(client, *keys):
    client.post("grading", json={"keys": keys})
    while "grading" in (
        states := [each["state"] for each in client.get("slides").json()["rows"] if each["key"] in keys]
    ):
        time.sleep(0.05)
    assert set(states) == {"graded"}


@dataclass(frozen=True)
class Stage:
    data: Path
    work: Path
    seed: int

    @cached_property
    def rng(self):
        return np.random.default_rng(self.seed)

    def empty(self):
        self.work.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self.work))

    def tissue(self, across, down):
        """Real prostate patches, side by side."""
        patches = sorted((self.data / "gleason-patches").glob("*/*.jpg"))
        rows = [np.hstack([np.asarray(Image.open(p)) for p in self.rng.choice(patches, across)]) for _ in range(down)]
        return np.vstack(rows)

    def slide(self, path, across, down, magnified=1):
        pixels = Image.fromarray(
            np.pad(self.tissue(across, down), ((712,) * 2, (712,) * 2, (0, 0)), constant_values=244)
        )
        write_pyramid(
            path, np.asarray(pixels.resize(np.multiply(pixels.size, magnified).tolist())), PATCH_MPP / magnified
        )
        return path

    def image(self, path, side):
        """At the tiles' own scale, which its resolution tag gives."""
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(self.tissue(4, 4)).resize((side, side)).save(path, dpi=(25_400 / options.MPP,) * 2, quality=90)
        return path

    def bags(self, slides, tiles, width=WIDTH):
        """Kept from run to run: the largest take minutes to write."""
        return synthetic_cohort(self.work.parent / "bags", slides, tiles, width, self.seed)

    @cached_property
    def model(self):
        """Of synthetic bags declared as the encoder's: its grades mean nothing, and take the usual time."""
        bags = self.bags(300, 16)
        return histograph.train(bags, labels=bags / "labels.csv", out=self.empty(), epochs=3, **RECIPE).folder

    @cache  # noqa: B019  there is one stage
    def archive(self, slides, tiles):
        bags = self.bags(slides, tiles)
        return histograph.index_add(self.empty(), bags, labels=bags / "labels.csv", method="whitened", **RECIPE).archive

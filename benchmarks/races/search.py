"""One image to its five hits. The baseline compares it with as many vectors in a NumPy file."""

import numpy as np
from peers import plain
from races.extraction import plans_for
from races.stage import PEERS, WIDTH, Lap, best_of, command, script, viewer

import histograph
from histograph import options


def race(stage):
    folder = stage.empty()
    for side, slides, tiles in ((512, 300, 16), (1024, 1000, 300)):
        archive, image = stage.archive(slides, tiles), stage.image(folder / f"{side}.jpg", side)
        regions = histograph.index_info(archive).levels["region"].items
        np.save(vectors := folder / "vectors.npy", stage.rng.standard_normal((regions, WIDTH), np.float32))
        name, call = f"{side} px among {regions:,} regions", (plans_for([image], folder)[0], vectors)
        ours, warm = best_of(2, histograph.search, archive, image), best_of(2, plain.search, *call)
        yield Lap(
            name,
            "command",
            command("search", archive, image),
            "plain script",
            script(PEERS / "plain.py", "search", *call),
        )
        yield Lap(name, "Python", ours, "plain script", warm)
        with viewer(archive=archive, out=stage.empty()) as client:
            upload = {"content": image.read_bytes(), "headers": {"Content-Type": "application/octet-stream"}}
            yield Lap(
                name,
                "web",
                best_of(2, client.post, "search", params={"mpp": options.MPP}, **upload),
                "plain script",
                warm,
            )

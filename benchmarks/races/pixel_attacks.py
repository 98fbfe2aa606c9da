"""Each attack on an image's pixels, beside as many plain PyTorch passes through the same networks as it asked for.

That baseline is all that a library such as torchattacks does; Histograph also checks the budget, stores the attacked
slide, reads it back and draws it.
"""

import json
import time
from collections import Counter
from unittest import mock

import torch
from peers import plain
from races.extraction import plans_for
from races.stage import Lap, command, grade_in, keys_of, script, seconds, viewer

import histograph
from histograph.features.reading import read_bag
from histograph.grading.batch import Batch, Sample
from histograph.grading.grader import Grader
from histograph.robustness.attacks.table import ATTACKS
from histograph.robustness.oracle import Oracle

BASELINE = "the same passes, plainly"


def counted(call, *arguments, **named):
    """Its seconds, and how often it asked the model for gradients and for scores."""
    with mock.patch.object(Oracle, "look", autospec=True, side_effect=Oracle.look) as look:  # noqa: SIM117
        with mock.patch.object(Oracle, "ask", autospec=True, side_effect=Oracle.ask) as ask:
            return seconds(call, *arguments, **named), Counter(gradients=look.call_count, scores=ask.call_count + 1)


def plain_passes(grader, sample, start, encode, passes):
    for with_gradient in [True] * passes["gradients"] + [False] * passes["scores"]:
        with torch.set_grad_enabled(with_gradient):
            batch, x = Batch.of([sample]), encode(start.clone().requires_grad_(with_gradient))
            logits = grader(batch.with_features(x[: len(sample.x)], batch.whole_image))
            if with_gradient:
                logits[0, 0].backward()


def finish_in(client, key, attack):
    run = client.post("attacks", json={"key": key, "attack": attack}).json()["id"]
    while not (state := client.get(f"attacks/{run}").json())["result"]:
        assert not state["error"], state
        time.sleep(0.05)


def race(stage):
    grader = Grader.load(stage.model)
    folder, out = stage.empty(), stage.empty()
    image, effort = stage.image(folder / "image.jpg", 512), {"steps": 3, "restarts": 1, "queries": 10}
    histograph.attack(stage.model, image, out=out, attack="fgsm")
    tiles = torch.stack(list(plain.tiles_of(json.loads(plans_for([image], folder)[0].read_text())[0])))
    plain.encoder().requires_grad_(False)
    call, theirs = (grader, Sample.of(read_bag(out / "features/image.h5")), tiles, plain.encode), {}
    for name, attack in ATTACKS.items():
        if attack.unit.surface == "pixels" and name != "resnet-fgsm":
            ours, passes = counted(histograph.attack, stage.model, image, out=out, attack=name, **effort)
            theirs[name] = seconds(plain_passes, *call, passes)
            yield Lap(f"{name}, 512 px", "Python", ours, BASELINE, theirs[name], str(dict(passes)))
    ours = command("attack", stage.model, image, "--out", out, "--attack", "fgsm")
    starting = script("-c", f"import runpy; runpy.run_path({plain.__file__!r})['encoder']()")
    yield Lap("fgsm, 512 px", "command", ours, BASELINE, starting + theirs["fgsm"])
    with viewer(slides=folder, model=stage.model, out=stage.empty()) as client:
        grade_in(client, key := keys_of(client)["image"])
        yield Lap("fgsm, 512 px", "web", seconds(finish_in, client, key, "fgsm"), BASELINE, theirs["fgsm"])

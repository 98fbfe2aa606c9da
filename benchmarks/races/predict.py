"""One slide to a grade and a heatmap. The baseline has one network where Histograph has five, and no safeguards."""

import shutil

import torch
from peers import plain
from races.extraction import plans_for
from races.stage import PEERS, Lap, command, grade_in, keys_of, script, seconds, viewer

import histograph


def race(stage):
    folder, model = stage.empty(), stage.model
    torch.save(plain.Grader().state_dict(), weights := folder / "grader.pt")
    first, core = stage.slide(folder / "first.tiff", 1, 1), stage.slide(folder / "core.tiff", 2, 10)
    biopsy = shutil.copy(next(stage.data.glob("panda/train_images/*")), folder / "biopsy.tiff")
    (
        histograph.predict(model, first, out=stage.empty()),
        plain.predict(plans_for([first], folder)[0], weights, stage.empty()),
    )
    with viewer(slides=folder, model=model, out=stage.empty()) as client:
        keys = keys_of(client)
        grade_in(client, keys["first"])
        for name, path in (("a short core", core), ("the PANDA biopsy", biopsy)):
            plans, tiles = plans_for([path], folder)
            call, note = (plans, weights, stage.empty()), f"{tiles} tiles"
            ours, warm = command("predict", model, path, "--out", stage.empty()), seconds(plain.predict, *call)
            yield Lap(name, "command", ours, "plain script", script(PEERS / "plain.py", "predict", *call), note)
            yield Lap(name, "Python", seconds(histograph.predict, model, path, out=stage.empty()), "plain script", warm)
            ours = seconds(grade_in, client, keys[path.stem]) + seconds(client.get, f"slides/{keys[path.stem]}/scores")
            yield Lap(name, "web", ours, "plain script", warm)

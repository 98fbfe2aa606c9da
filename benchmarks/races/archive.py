"""`index add` from feature files, beside the paper's archive: SQLite, flat Faiss indexes and one ARGVA over slides.

Histograph also indexes regions, compares six methods on validation patients, and trains an inverted file when large.
"""

from peers import plain_argva
from races.stage import PEERS, Lap, command, script, seconds

import histograph


def race(stage):
    stage.archive(300, 16)
    for slides, tiles in ((300, 16), (1000, 300)):
        bags, name = stage.bags(slides, tiles), f"{slides:,} bags of {tiles} tiles"
        ours = seconds(histograph.index_add, stage.empty(), bags, labels=bags / "labels.csv")
        yield Lap(name, "Python", ours, "plain script", seconds(plain_argva.build_archive, bags, stage.empty()))
        ours = command("index", "add", stage.empty(), bags, "--labels", bags / "labels.csv")
        yield Lap(name, "command", ours, "plain script", script(PEERS / "plain_argva.py", bags, stage.empty()))

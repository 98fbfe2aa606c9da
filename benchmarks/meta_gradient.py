"""The meta-gradient attack's strength on synthetic slides.

It is held against greedy that tries every pair and takes the one best flip each time, by the true loss.
"""

import itertools
from functools import partial

import numpy as np
from common import row
from races.papers_attacks import cohort, flips

from histograph.graphs.tile_graph import TileGraph
from histograph.robustness.surrogate import Surrogate


def main():
    rng = np.random.default_rng(1)
    row("tiles", "flips", "share of greedy's loss increase: mean", "least")
    for tiles in (16, 30, 48):
        slides, shares = list(cohort(tiles, rng, width=32)), []
        surrogate = Surrogate.train(slides, 2)
        for sample, label in slides[:4]:
            loss = partial(surrogate.loss, sample.x, label=label, over_all_steps=True)
            found, clean = flips(sample, loss, 20, rng), sample.graph.pairs

            def after(flipped, loss=loss, clean=clean, tiles=tiles):
                pairs = np.setxor1d(clean, flipped).astype(int)
                isolates = len(np.unique(np.divmod(pairs, tiles))) < tiles
                return -np.inf if isolates else float(loss(TileGraph.of_pairs(pairs, tiles)))

            every, greedy = [i * tiles + j for i, j in itertools.combinations(range(tiles), 2)], []
            for _ in found:
                greedy = max(([*greedy, pair] for pair in every if pair not in greedy), key=after)
            shares.append((after(found) - after([])) / (after(greedy) - after([])))
        row(tiles, len(found), np.mean(shares), min(shares))


if __name__ == "__main__":
    main()

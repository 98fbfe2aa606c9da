"""Attacks that add and delete edges: through the victim, through a surrogate, and at random."""

import math
from functools import partial

from torch import Tensor

from histograph.graphs.tile_graph import TileGraph
from histograph.robustness.attacks.edge_search import EdgeSearch
from histograph.robustness.job import Candidates, Job


def white_box(job: Job) -> Candidates:
    def gain_of(graph: TileGraph) -> Tensor:
        return job.oracle.differentiable_gain(job.sample.with_graph(graph))[0]

    search = EdgeSearch(job.sample.graph, job.budget, job.rng)
    best, best_gain = search.flips, -math.inf
    for flips in search.greedily(gain_of, job.effort.steps):
        gain, won = job.oracle.ask(job.apply(flips))
        if won:
            yield flips
        if gain > best_gain:
            best, best_gain = flips, gain
    yield best


def meta_gradient(job: Job, over_all_steps: bool) -> Candidates:
    """A slide whose label the attacker lacks is self-labelled by the surrogate."""
    sample, surrogate = job.sample, job.surrogate
    label = int(surrogate.logits(sample.x, sample.graph)[-1].argmax()) if job.label is None else job.label
    search = EdgeSearch(sample.graph, job.budget, job.rng)
    for _ in search.greedily(
        partial(surrogate.loss, sample.x, label=label, over_all_steps=over_all_steps), job.effort.steps
    ):
        pass
    yield search.flips


def at_random(job: Job) -> Candidates:
    yield EdgeSearch(job.sample.graph, job.budget, job.rng).at_random()

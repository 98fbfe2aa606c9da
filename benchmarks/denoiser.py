"""The closed-form denoiser against the literal fit, on the same graphs and for the same number of steps."""

import timeit
from functools import partial

import numpy as np
import torch
from common import arguments, row

from histograph.graphs.denoise import denoise, denoise_by_fitting, denoising_kernel
from histograph.graphs.neighbours import tile_edges
from histograph.graphs.sparse import normalised_adjacency


def from_scratch(x, adjacency):
    return denoise(x, denoising_kernel(adjacency))


def main():
    arguments(__doc__, needs_data=False).parse_args()
    row(
        "nodes", "channels", "fit, ms", "closed form with its kernel, ms", "ratio", "kernel reused, ratio", "difference"
    )
    for nodes, channels in ((500, 16), (500, 64), (2000, 64)):
        rng = np.random.default_rng(0)
        side = int((2 * nodes) ** 0.5)
        coords = np.stack(np.divmod(rng.permutation(side**2)[:nodes], side), axis=1).astype(float)
        smooth = np.sin(coords @ rng.normal(0, 0.2, (2, channels)))
        x = torch.tensor(smooth + rng.normal(0, 0.5, smooth.shape), dtype=torch.float32)
        adjacency = normalised_adjacency(torch.from_numpy(tile_edges(x.numpy(), coords)), nodes)
        calls = (
            partial(denoise_by_fitting, x, adjacency),
            partial(from_scratch, x, adjacency),
            partial(denoise, x, denoising_kernel(adjacency)),
        )
        fitted, closed = calls[0](), calls[1]()
        slow, fast, reused = (
            1000 * min(timeit.repeat(call, number=1, repeat=n)) for call, n in zip(calls, (2, 20, 20), strict=True)
        )
        difference = f"{(fitted - closed).norm() / fitted.norm():.1%}"
        row(nodes, channels, round(slow), f"{fast:.1f}", round(slow / fast), round(slow / reused), difference)


if __name__ == "__main__":
    main()

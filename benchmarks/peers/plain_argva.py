"""ARGVA as PyTorch Geometric's example trains it, with Histograph's widths, rate and epochs.

As a script it builds the retrieval paper's archive from feature files: FEATURES OUT.
"""

import sqlite3
import sys
from pathlib import Path

import faiss
import h5py
import numpy as np
import torch
from torch import nn

from histograph.graphs.geometric_import import geometric

ARGVA, GCNConv = geometric.nn.ARGVA, geometric.nn.GCNConv


class Encoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.mean, self.log_deviation = GCNConv(width, 256), GCNConv(256, 128), GCNConv(256, 128)

    def forward(self, x, edge_index):
        hidden = self.first(x, edge_index).relu()
        return self.mean(hidden, edge_index), self.log_deviation(hidden, edge_index)


def edges(x, others, k=15, skip=0, first=0):
    """To each row of `x`, numbered from `first`, from its nearest `others`."""
    nearest = torch.from_numpy(faiss.knn(x.numpy(), others.numpy(), k + skip)[1][:, skip:])
    return torch.stack([nearest.flatten(), first + torch.arange(len(x)).repeat_interleave(k)])


def train(x, epochs=250):
    """A function that embeds new rows, as further nodes of the training graph, or else the training rows."""
    model = ARGVA(Encoder(x.shape[1]), nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1)))
    own, adversary = (torch.optim.Adam(part.parameters(), 1e-4) for part in (model.encoder, model.discriminator))
    edge_index = edges(x, x, skip=1)
    for _ in range(epochs):
        z = model.encode(x, edge_index)
        for _ in range(5):
            adversary.zero_grad(), model.discriminator_loss(z).backward(), adversary.step()
        loss = model.recon_loss(z, edge_index) + model.reg_loss(z) + model.kl_loss() / len(x)
        own.zero_grad(), loss.backward(), own.step()

    @torch.no_grad()
    def embed(new=None):
        if new is None:
            return model.eval().encode(x, edge_index).numpy()
        joined = torch.cat([edge_index, edges(new, x, first=len(x))], dim=1)
        return model.eval().encode(torch.cat([x, new]), joined)[len(x) :].numpy()

    return embed


def build_archive(features, out):
    """Each tile in SQLite and in a flat Faiss index, and each slide's mean in another."""
    record, tiles, means = sqlite3.connect(Path(out, "cases.sqlite")), None, []
    with record:
        record.execute("CREATE TABLE tiles (slide, x, y, features)")
        for path in sorted(Path(features).glob("*.h5")):
            with h5py.File(path) as file:
                x, coords = file["features"][:], file["coords"][:].tolist()
            rows = ((path.stem, *place, row.tobytes()) for place, row in zip(coords, x, strict=True))
            record.executemany("INSERT INTO tiles VALUES (?, ?, ?, ?)", rows)
            (tiles := tiles or faiss.IndexFlatL2(x.shape[1])).add(x)
            means.append(x.mean(axis=0))
    vectors = train(torch.from_numpy(np.stack(means)))()
    (slides := faiss.IndexFlatL2(vectors.shape[1])).add(vectors)
    faiss.write_index(tiles, f"{out}/tiles.faiss"), faiss.write_index(slides, f"{out}/slides.faiss")


if __name__ == "__main__":
    build_archive(*sys.argv[1:])

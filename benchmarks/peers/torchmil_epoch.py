"""Training epochs of torchmil's GTP, with bags and their adjacency matrices already in memory."""

import time

import torch
from torchmil.data import collate_fn
from torchmil.models import GTP
from torchmil.utils import build_adj, normalize_adj


def prepare(bags):
    """`bags` are (features, coords, label). Not timed, as Histograph's graphs are not."""
    prepared = []
    for features, coords, label in bags:
        edge_index, weight = build_adj(coords.numpy() / 256, None, dist_thr=1.5, add_self_loops=False)
        weight = torch.tensor(normalize_adj(edge_index, weight, len(coords))).float()
        adjacency = torch.sparse_coo_tensor(
            torch.tensor(edge_index), weight, (len(coords),) * 2, check_invariants=False
        ).coalesce()
        prepared.append({"X": features, "adj": adjacency, "Y": torch.tensor(float(label > 2))})
    return prepared


def epoch_seconds(bags, settings, narrowed, sparse):
    width = bags[0]["X"].shape[1]
    narrowing = torch.nn.Linear(width, settings.width) if narrowed else torch.nn.Identity()
    model = GTP((width,), settings.width, settings.clusters, settings.blocks, settings.heads, feat_ext=narrowing)
    optimiser, start = torch.optim.Adam(model.parameters(), 1e-3, fused=True), time.perf_counter()
    for rows in torch.randperm(len(bags)).split(settings.batch_size):
        batch = collate_fn([bags[row] for row in rows], sparse=sparse)
        _, losses = model.compute_loss(batch["Y"], batch["X"], batch["adj"], batch["mask"])
        optimiser.zero_grad()
        sum(losses.values()).backward()
        optimiser.step()
    return time.perf_counter() - start

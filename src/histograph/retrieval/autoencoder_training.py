"""Training a graph autoencoder, in time linear in the number of images."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from histograph.graphs.neighbours import nearest_neighbours
from histograph.retrieval.autoencoder import GraphEncoder
from histograph.retrieval.methods import Architecture

BLOCK = 4096
"""More images than this are dealt at random into blocks, each with a graph of its own."""

DISCRIMINATOR_STEPS = 5
_FEATURE_WEIGHT = 10.0
_FEW_ENOUGH_FOR_ALL_PAIRS = 512  # one small matrix product then beats gathering the pairs


class Objective(nn.Module):
    """Reconstruction + KL + adversarial loss, with the decoders and the discriminator that they need."""

    def __init__(self, features: int, architecture: Architecture) -> None:
        super().__init__()
        latent = architecture.latent
        self.link_decoder = (
            nn.Sequential(nn.Linear(latent, latent), nn.ReLU(), nn.Linear(latent, latent))
            if architecture.decoder == "mlp"
            else nn.Identity()
        )
        self.feature_decoder = nn.Linear(latent, features) if architecture.reconstructs_features else None
        self.discriminator = nn.Sequential(
            nn.Linear(latent, 64),
            nn.BatchNorm1d(64),
            nn.LeakyReLU(),
            nn.Dropout(architecture.dropout),
            nn.Linear(64, 1),
        )

    def links(self, z: Tensor, neighbours: Tensor, strangers: Tensor) -> Tensor:
        """Cross-entropy of σ(zᵢ·zⱼ): 1 for each edge, and 0 for as many random pairs."""
        z, pairs = self.link_decoder(z), torch.cat([neighbours, strangers], dim=1)
        if len(z) <= _FEW_ENOUGH_FOR_ALL_PAIRS:
            scores = (z @ z.T).gather(1, pairs)
        else:
            scores = (functional.embedding(pairs, z) @ z[:, :, None])[..., 0]
        edges, others = scores.chunk(2, dim=1)
        return functional.softplus(-edges).mean() + functional.softplus(others).mean()

    def verdicts(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Logits of "drawn from the prior", for such draws and for `z`.

        They share one batch: normalised apart, their means and spreads could not be told apart.
        """
        real, fake = self.discriminator(torch.cat([torch.randn_like(z), z])).chunk(2)
        return real, fake


def kl_divergence(mean: Tensor, log_deviation: Tensor) -> Tensor:
    """From N(0, I), averaged over nodes."""
    return 0.5 * (mean.square() + (2 * log_deviation).exp() - 2 * log_deviation - 1).sum(dim=1).mean()


def train_autoencoder(
    x: Tensor, architecture: Architecture, seed: int, on_epoch: Callable[[], object] = lambda: None
) -> GraphEncoder:
    """The trained encoder, frozen and anchored to one block of `x` (images, features)."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        encoder, objective = GraphEncoder(x.shape[1], 0, architecture), Objective(x.shape[1], architecture)
        blocks = [rows.sort().values for rows in torch.randperm(len(x)).tensor_split(math.ceil(len(x) / BLOCK))]
        graphs = [torch.from_numpy(nearest_neighbours(x[rows].numpy(), architecture.neighbours)) for rows in blocks]
        decoders = [p for name, p in objective.named_parameters() if not name.startswith("discriminator")]
        optimisers = [
            torch.optim.Adam(parameters, architecture.learning_rate, fused=True)
            for parameters in ([*encoder.parameters(), *decoders], objective.discriminator.parameters())
        ]
        for _ in range(architecture.epochs):
            for rows, neighbours in zip(blocks, graphs, strict=True):
                _step(encoder, objective, x[rows], neighbours, *optimisers)
            on_epoch()
    encoder.eval().requires_grad_(False).anchor_to(x[blocks[0]])
    return encoder


def _step(
    encoder: GraphEncoder,
    objective: Objective,
    x: Tensor,
    neighbours: Tensor,
    optimiser: torch.optim.Optimizer,
    discriminator_optimiser: torch.optim.Optimizer,
) -> None:
    z, log_deviation = encoder.encode_graph(x, neighbours)
    loss = x.new_zeros(())
    if objective.feature_decoder is not None:
        loss = loss + (objective.feature_decoder(z) - x).square().mean() / x.var(dim=0).mean() * _FEATURE_WEIGHT
    if log_deviation is not None:
        loss = loss + kl_divergence(z, log_deviation) / len(x)
        z = z + torch.randn_like(z) * log_deviation.exp()
    loss = loss + objective.links(z, neighbours, torch.randint_like(neighbours, len(x)))
    if encoder.architecture.adversarial:
        for _ in range(DISCRIMINATOR_STEPS):
            real, fake = objective.verdicts(z.detach())
            discriminator_optimiser.zero_grad()
            (functional.softplus(-real).mean() + functional.softplus(fake).mean()).backward()
            discriminator_optimiser.step()
        loss = loss + functional.softplus(-objective.verdicts(z)[1]).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

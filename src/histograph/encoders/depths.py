"""Reading one network at many depths in a single pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from histograph.arrays import Integers
from histograph.encoders.encoder import Encoder
from histograph.encoders.networks import TileNetwork, build_network
from histograph.encoders.readout import Readout
from histograph.encoders.truncation import Pooled, Truncated, count_blocks

_MOST_DEPTHS = 12


@dataclass(frozen=True)
class Depth:
    name: str
    """As --encoder takes it."""
    columns: Integers | slice
    """Where its features are among those of the pass."""
    work: float
    """The share of the pass's arithmetic that it needs on its own."""


@dataclass(frozen=True)
class SharedPass:
    encoder: Encoder
    depths: list[Depth]


def shared_passes(encoders: Sequence[Encoder]) -> list[SharedPass]:
    """The fewest passes that give each encoder and, unless its name fixes a depth, its other depths too."""
    by_network: dict[str, list[Encoder]] = {}
    for encoder in encoders:
        by_network.setdefault(replace(encoder, entry=replace(encoder.entry, readout=None)).identity, []).append(encoder)
    return [each for alike in by_network.values() for each in _passes(alike)]


def _passes(encoders: list[Encoder]) -> list[SharedPass]:
    """All `encoders` have the same weights and input."""
    size = encoders[0].entry.preprocessing.size_px
    tile = 255 * torch.rand(1, size, size, 3, generator=torch.Generator().manual_seed(0))
    named: dict[Readout, str] = {}
    others: dict[Readout, str] = {}
    own_outputs: list[tuple[Encoder, Tensor]] = []
    for encoder in encoders:
        entry, network = encoder.entry, build_network(encoder)
        if isinstance(backbone := network.backbone, Truncated):
            named.setdefault(backbone.readout, entry.name)
            blocks = backbone.blocks_when_whole * (entry.name == entry.base_name)
        else:
            own_outputs.append((encoder, network(tile)))
            blocks = count_blocks(network.model)
        others = {each: entry.read_at(each).name for each in _usual_readouts(blocks)} | others
    if not (named or others):
        return [_alone(encoder) for encoder, _ in own_outputs]

    read = Readout(tuple(sorted({block for readout in named | others for block in readout.blocks})))
    shared = replace(encoders[0], entry=encoders[0].entry.read_at(read))
    outputs, columns, work = _trace(build_network(shared), tile)
    alone = []
    for encoder, own in own_outputs:  # most networks end in their last block's class token or mean
        ends = (Readout((read.depth,), pooling) for pooling in ("class", "both", "mean"))
        if end := next((each for each in ends if _are_equal(outputs[read.depth].kept(each.pooling), own)), None):
            named.setdefault(end, encoder.entry.name)
        else:
            alone.append(_alone(encoder))
    depths = [
        Depth(
            name,
            torch.cat([part for block in readout.blocks for part in columns[block].kept(readout.pooling)]).numpy(),
            work[readout.depth] / work[read.depth],
        )
        for readout, name in (named | others | named).items()
    ]
    return [*alone, SharedPass(shared, depths)]


def _usual_readouts(blocks: int) -> list[Readout]:
    """Single blocks, evenly spaced in a deep network, and then the ends of its thirds joined."""
    if not blocks:
        return []
    singles = range(blocks, 0, -math.ceil(blocks / _MOST_DEPTHS))[::-1]
    thirds = tuple(sorted({singles[math.ceil(len(singles) * third / 3) - 1] for third in (1, 2, 3)}))
    return [Readout((block,)) for block in singles] + [Readout(thirds)] * (len(thirds) > 1)


def _trace(network: TileNetwork, tile: Tensor) -> tuple[dict[int, Pooled], dict[int, Pooled], dict[int, int]]:
    """By block: its output for `tile`, the columns of that among the features, and the arithmetic that leads to it."""
    backbone, x = network.backbone, network.normalised(tile).requires_grad_()
    assert isinstance(backbone, Truncated)
    with torch.enable_grad():
        outputs = dict(zip(backbone.readout.blocks, backbone.pooled(x), strict=True))
    columns, work, start = {}, {}, 0
    for block, output in outputs.items():
        width = output.mean.shape[1]
        own = torch.arange(start, start := start + width * len(output.kept("both")))
        columns[block] = Pooled(own[:width] if backbone.has_class_token else None, own[-width:])
        # The way back from a block passes through just the layers that it depends on.
        with FlopCounterMode(display=False) as counter:
            torch.autograd.grad(output.mean, x, torch.ones_like(output.mean), retain_graph=True)
        work[block] = counter.get_total_flops()
    return outputs, columns, work


def _are_equal(parts: list[Tensor], own: Tensor) -> bool:
    return len(parts) == 1 and parts[0].shape == own.shape and torch.allclose(parts[0], own, atol=1e-4)


def _alone(encoder: Encoder) -> SharedPass:
    return SharedPass(encoder, [Depth(encoder.entry.name, slice(None), 1.0)])

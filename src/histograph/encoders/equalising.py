"""Evening out a ResNet's channels before int8, without changing what it computes.

int8 has one scale for a whole activation tensor, so a few loud channels leave the quiet ones with
almost no levels. ReLU commutes with a positive factor, so a channel can be divided by one where it is
made and multiplied back in the weights that read it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from histograph.arrays import Pixels
from histograph.encoders.networks import TileNetwork
from histograph.encoders.truncation import Truncated

_STRENGTH = 0.5  # 1 would even out the activations fully, and move all the imbalance to the weights


def equalise_channels(network: TileNetwork, tiles: Pixels) -> None:
    """Rewrite a plain timm ResNet in place; leave any other network as it is."""
    model: Any = network.model
    blocks = _plain_blocks(model)
    if not blocks:
        return
    peaks = _channel_peaks(network, tiles)
    makers: list[Any] = [model.bn1]
    readers: list[Any] = []
    read = network.backbone.readout.blocks if isinstance(network.backbone, Truncated) else ()
    features = {module for stage in read for module in getattr(model, f"layer{stage}").modules()}
    for block in blocks:
        convolutions = [m for m in block.children() if isinstance(m, nn.Conv2d)]
        norms = [m for m in block.children() if isinstance(m, nn.BatchNorm2d)]
        for norm, following in zip(norms, convolutions[1:], strict=False):
            _rescale([norm], [following], peaks)
        # Along a stage, all blocks add to and read from the same channels.
        readers.append(convolutions[0])
        if block.downsample is not None:
            if makers[-1] not in features:  # channels that are read out must keep their scale
                _rescale(makers, [*readers, block.downsample[0]], peaks)
            makers, readers = [block.downsample[1]], []
        makers.append(norms[-1])


def _plain_blocks(model: Any) -> list[Any]:
    from timm.models.resnet import ResNet

    if type(model) is not ResNet:
        return []
    plain = (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Identity, nn.MaxPool2d)
    stages = [stage for stage in (model.layer1, model.layer2, model.layer3, model.layer4) if list(stage.children())]
    parts = [m for part in (model.bn1, model.act1, model.maxpool, *stages) for m in part.modules()]
    blocks = [block for stage in stages for block in stage]
    simple = all(
        isinstance(m, plain) and getattr(m, "groups", 1) == 1 for m in parts if not any(True for _ in m.children())
    )
    return blocks if simple and all(b.downsample is None or len(b.downsample) == 2 for b in blocks) else []


def _channel_peaks(network: TileNetwork, tiles: Pixels) -> dict[nn.Module, Tensor]:
    """The largest value that each convolution sees in each of its input channels."""
    peaks: dict[nn.Module, Tensor] = {}

    def note(module: nn.Module, inputs: tuple[Tensor]) -> None:
        peak = inputs[0].amax(dim=(0, 2, 3))
        peaks[module] = torch.maximum(peaks.get(module, peak), peak)

    hooks = [m.register_forward_pre_hook(note) for m in network.modules() if isinstance(m, nn.Conv2d)]
    for batch in torch.from_numpy(tiles).split(4):
        network(batch)
    for hook in hooks:
        hook.remove()
    return peaks


def _rescale(makers: list[Any], readers: list[Any], peaks: dict[nn.Module, Tensor]) -> None:
    activation = torch.stack([peaks[reader] / peaks[reader].max().clamp_min(1e-12) for reader in readers]).amax(dim=0)
    weights = [reader.weight.abs().amax(dim=(2, 3)) for reader in readers]
    weight = torch.cat([w / w.amax(dim=1, keepdim=True).clamp_min(1e-12) for w in weights]).square().mean(dim=0).sqrt()
    # The floor spares channels that were silent on these tiles and may not be on others.
    factor = activation.clamp_min(0.05) ** _STRENGTH / weight.clamp_min(1e-3) ** (1 - _STRENGTH)
    for norm in makers:
        norm.weight /= factor
        norm.bias /= factor
    for reader in readers:
        reader.weight *= factor[:, None, None]

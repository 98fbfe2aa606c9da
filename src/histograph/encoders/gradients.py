"""Pushing a gradient at the features back through an encoder to its tiles' pixels."""

import numpy as np
import torch

from histograph.arrays import Floats, Pixels
from histograph.encoders.encoder import Encoder
from histograph.encoders.networks import build_network
from histograph.encoders.resizing import before_resizing, network_input, undo_view, view
from histograph.encoders.shortcuts import take_shortcuts


class EncoderGradients:
    """Always in fp32, so that lower precision at grading time cannot mask them."""

    def __init__(self, encoder: Encoder, views: int, on_gpu: bool) -> None:
        self._device, self._views = torch.device("cuda" if on_gpu else "cpu"), views
        self._network = take_shortcuts(build_network(encoder)).to(self._device)
        self.batch_size = 32 if on_gpu else max((448 // encoder.entry.preprocessing.size_px) ** 2, 1)

    def at_pixels(self, tiles: Pixels, at_features: Floats) -> Floats:
        """`tiles` is (batch, height, width, 3) and `at_features` (batch, width). The result is shaped like `tiles`."""
        preprocessing, weights = self._network.preprocessing, torch.from_numpy(at_features).to(self._device)
        shown = np.concatenate([network_input(tile, preprocessing) for tile in tiles]).astype(np.float32)
        total = np.zeros_like(shown)
        for number in range(self._views):
            pixels = torch.from_numpy(view(shown, number).copy()).to(self._device).requires_grad_()
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(self._network(pixels), pixels, weights / self._views)
            total += undo_view(gradient.cpu().numpy(), number)
        return np.stack([before_resizing(each, tiles.shape[2:0:-1], preprocessing.interpolation) for each in total])

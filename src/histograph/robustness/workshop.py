"""The networks that attacks on pixels need. Each is loaded when first used, and once for all slides."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from histograph.arrays import Floats, Pixels
from histograph.encoders.encoder import find_encoder
from histograph.encoders.gradients import EncoderGradients
from histograph.encoders.resnet_gradient import TopClassGradient
from histograph.features.extractor import Extractor
from histograph.options import RuntimeName

TRANSFER_PX = 256
_TRANSFER_ENCODER = "resnet50"
_REMEMBERED_TILES = 16_384


class _RememberingExtractor(Extractor):
    """Recalls a tile by the hash of its pixels, so the judge does not encode again what the attack just did."""

    @cached_property
    def _memory(self) -> tuple[OrderedDict[bytes, Floats], threading.Lock]:
        return OrderedDict(), threading.Lock()

    def encode(self, tiles: Pixels) -> Floats:
        memory, turn = self._memory
        keys = [hashlib.sha256(np.ascontiguousarray(tile).data).digest() for tile in tiles]
        with turn:
            found = {key: memory[key] for key in keys if key in memory}
        if new := [row for row, key in enumerate(keys) if key not in found]:
            found |= zip((keys[row] for row in new), super().encode(tiles[new]), strict=True)
        with turn:
            memory.update(found)
            while len(memory) > _REMEMBERED_TILES:
                memory.popitem(last=False)
        return np.stack([found[key] for key in keys])


@dataclass
class Workshop:
    settle: Callable[[], Extractor]
    """Gives the extractor that `predict` would use."""
    scratch: Path

    @cached_property
    def extractor(self) -> Extractor:
        settled = self.settle()
        return _RememberingExtractor(*(getattr(settled, field.name) for field in fields(settled)))

    @cached_property
    def encoder_gradients(self) -> EncoderGradients:
        extractor = self.extractor
        return EncoderGradients(extractor.encoder, extractor.tiler.views, extractor.runtime_name == "cuda")

    @cached_property
    def transfer(self) -> "TransferNetwork":
        return TransferNetwork(self.extractor.runtime_name)


class TransferNetwork:
    """The paper's stand-in for the victim: an ImageNet ResNet-50, led away from its own top class."""

    def __init__(self, runtime: RuntimeName) -> None:
        encoder = find_encoder(_TRANSFER_ENCODER)
        self._run: Callable[[Pixels], Floats]
        if runtime == "openvino":
            from histograph.encoders.openvino_runtime import compile_once, convert

            name = f"the gradient of {_TRANSFER_ENCODER}"
            model = compile_once(
                name, [name, encoder.identity], "bf16", lambda: convert(TopClassGradient(encoder), TRANSFER_PX, name)
            )
            self._run, self._threads, self._batch_size = model, model.concurrency, 1
        else:
            device = "cuda" if runtime == "cuda" else "cpu"
            network = TopClassGradient(encoder).to(device)
            self._run = lambda tiles: network(torch.from_numpy(tiles).to(device)).cpu().numpy()
            self._threads, self._batch_size = (2, 32) if runtime == "cuda" else (1, 2)

    def gradients(self, read: Callable[[int], Pixels], numbers: Sequence[int]) -> Iterator[Floats]:
        """One gradient for each tile that `read` gives, in order. Few are held at once."""

        def run(start: int) -> Floats:
            return self._run(np.stack([read(number) for number in numbers[start : start + self._batch_size]]))

        starts, ahead = range(0, len(numbers), self._batch_size), 2 * self._threads
        with ThreadPoolExecutor(self._threads) as pool:
            pending = [pool.submit(run, start) for start in starts[:ahead]]
            for index in range(len(starts)):
                pending += [pool.submit(run, start) for start in starts[index + ahead :][:1]]
                yield from pending.pop(0).result()

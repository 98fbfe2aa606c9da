"""The networks that attacks on pixels need. Each is loaded when first used, and once for all slides."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from histograph.arrays import Floats, Pixels
from histograph.encoders.encoder import Encoder, find_encoder
from histograph.encoders.gradients import EncoderGradients
from histograph.encoders.resnet_gradient import TopClassGradient
from histograph.encoders.self_check import ATTACK_GRADIENT, SelfChecking, TileFunction, a_few_of
from histograph.features.extractor import Extractor
from histograph.options import RuntimeName
from histograph.progress import seconds_of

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
    def transfer(self) -> TransferNetwork:
        return TransferNetwork(self.extractor.runtime_name)


class TransferNetwork:
    """The paper's stand-in for the victim: an ImageNet ResNet-50, led away from its own top class.

    Always in fp32: in bf16 its signs lose about a third of the first-order gain, and would never pass the check.
    What OpenVINO or a GPU computes is still checked, against PyTorch on the CPU.
    """

    def __init__(self, runtime: RuntimeName) -> None:
        encoder, name = find_encoder(_TRANSFER_ENCODER), f"the gradient of {_TRANSFER_ENCODER}"
        self._unchecked: TileFunction
        if runtime == "openvino":
            from histograph.encoders.openvino_runtime import compile_once, convert

            model = compile_once(
                name, [name, encoder.identity], "fp32", lambda: convert(TopClassGradient(encoder), TRANSFER_PX, name)
            )
            self._unchecked = lambda tiles: np.concatenate([model(tile[None]) for tile in tiles])
            self._threads, self._batch_size, record = model.concurrency, 1, model.check_record
        else:
            self._unchecked, record = _in_pytorch(encoder, "cuda" if runtime == "cuda" else "cpu"), None
            self._threads, self._batch_size = (2, 32) if runtime == "cuda" else (1, 2)
        self._checked: SelfChecking | None = None
        if runtime != "reference":
            reference, title = partial(_in_pytorch, encoder, "cpu"), f"The {runtime} gradient of {_TRANSFER_ENCODER}"
            self._checked = SelfChecking(title, self._unchecked, reference, ATTACK_GRADIENT, record, "PyTorch's fp32")

    def seconds_a_tile(self) -> float:
        """Timed on black tiles, which must not decide the check."""
        tiles = np.zeros((4, 1, TRANSFER_PX, TRANSFER_PX, 3), np.uint8)
        with ThreadPoolExecutor(self._threads) as pool:
            return seconds_of(lambda: list(pool.map(self._unchecked, tiles))) / len(tiles)

    def gradients(self, read: Callable[[int], Pixels], numbers: Sequence[int]) -> Iterator[Floats]:
        """One gradient for each tile that `read` gives, in order. Few are held at once."""
        gradient = self._checked or self._unchecked
        if self._checked and len(numbers):  # a batch alone may be one tile, from the slide's corner
            self._checked.passes(lambda: np.stack([read(number) for number in numbers[a_few_of(len(numbers))]]))

        def run(start: int) -> Floats:
            return gradient(np.stack([read(number) for number in numbers[start : start + self._batch_size]]))

        starts, ahead = range(0, len(numbers), self._batch_size), 2 * self._threads
        with ThreadPoolExecutor(self._threads) as pool:
            pending = [pool.submit(run, start) for start in starts[:ahead]]
            for index in range(len(starts)):
                pending += [pool.submit(run, start) for start in starts[index + ahead :][:1]]
                yield from pending.pop(0).result()


def _in_pytorch(encoder: Encoder, device: str) -> TileFunction:
    network, turn = TopClassGradient(encoder).to(device), threading.Lock()

    def run(tiles: Pixels) -> Floats:
        # Left to itself, cuDNN rounds fp32 to TF32. The switch is global, hence the lock.
        with turn, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            gradient = network(torch.from_numpy(tiles).to(device))
        return gradient.cpu().numpy()

    return run

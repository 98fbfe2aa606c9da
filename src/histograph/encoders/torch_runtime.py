"""PyTorch: the fp32 reference on a CPU, and the fast path on CUDA."""

import copy
import os
import threading
from pathlib import Path

import numpy as np
import torch

from histograph.arrays import Floats, Pixels
from histograph.encoders.encoder import Encoder
from histograph.encoders.networks import build_network
from histograph.encoders.shortcuts import take_shortcuts

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class TorchRuntime:
    check_record: Path | None = None  # fp32 needs no loading, so every run checks

    def __init__(self, encoder: Encoder, device: str, precision: str) -> None:
        self._device, self._half = torch.device(device), _HALF_TYPES.get(precision)
        self._network = build_network(encoder)
        self._on_gpu = self._device.type == "cuda"
        if self._on_gpu:
            self._network = take_shortcuts(self._network).to(self._device)
        self._lock = threading.Lock()
        self.batch_size = 64 if self._on_gpu else 8
        self.concurrency = min(os.process_cpu_count() or 2, 16) + 1 if self._on_gpu else 2
        size = encoder.entry.preprocessing.size_px
        self.width = self.encode(np.zeros((1, size, size, 3), np.uint8)).shape[1]

    def encode(self, tiles: Pixels) -> Floats:
        batch = torch.empty(tiles.shape, dtype=torch.uint8, pin_memory=self._on_gpu)
        batch.numpy()[:] = tiles
        half = torch.autocast(self._device.type, self._half, enabled=self._half is not None)
        with self._lock, torch.inference_mode(), half:
            features = self._network(batch.to(self._device, non_blocking=True))
        return features.float().cpu().numpy()  # waits outside the lock, so the next batch is queued meanwhile

    def in_fp32(self) -> TorchRuntime:
        exact = copy.copy(self)
        exact._half = None
        return exact

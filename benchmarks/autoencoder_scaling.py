"""Time and memory of training A-ARVGAE as the number of images grows. The features are synthetic."""

import time
from dataclasses import replace
from pathlib import Path

import torch
from common import arguments, row

from histograph.retrieval.autoencoder_training import train_autoencoder
from histograph.retrieval.methods import METHODS


def main():
    parser = arguments(__doc__, needs_data=False)
    parser.add_argument("--epochs", type=int, default=2, help="each costs the same; the paper trains for 250")
    epochs = parser.parse_args().epochs
    architecture = replace(METHODS["a-arvgae"].autoencoder, epochs=epochs)
    torch.manual_seed(0)
    centres = torch.randn(100, 384)
    train_autoencoder(centres, architecture, 0)
    row("images", "graph and first epoch, s", "each later epoch, s", "per 1,000 images, ms", "peak MB so far")
    for count in (12_500, 50_000, 200_000):
        x = centres[torch.randint(100, (count,))].add_(torch.randn(count, 384))
        times = [time.perf_counter()]
        train_autoencoder(x, architecture, 0, lambda times=times: times.append(time.perf_counter()))
        epoch = (times[-1] - times[1]) / (epochs - 1)
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024
        row(count, times[1] - times[0], epoch, round(1e6 * epoch / count), peak)


if __name__ == "__main__":
    main()

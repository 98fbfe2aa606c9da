"""Stand-ins for hardware that the tests may not have."""

import os
import time
from contextlib import nullcontext

from histograph.parallel.workers import Workers
from histograph.progress import still_working


class OtherProcessors(nullcontext, Workers):
    """Claims to offer these precisions, and works in this process."""

    def __init__(self, offers):
        super().__init__(self)
        self.offers = offers

    def ask_each(self, question):
        return self.offers


def unless_on_gpu_3(value):
    if os.environ["CUDA_VISIBLE_DEVICES"] == "3":
        raise RuntimeError("CUDA out of memory")
    return value


def gpu_and_process(seconds):
    time.sleep(seconds)
    return os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()


def remove_and_carry_on(beacon):
    beacon.unlink()
    still_working()

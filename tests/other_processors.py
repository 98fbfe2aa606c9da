"""Stand-ins for hardware that the tests may not have."""

import os
import time
from contextlib import nullcontext

from histograph.parallel.workers import Workers


class OtherProcessors(nullcontext, Workers):
    """Claims to offer these precisions, and works in this process."""

    def __init__(self, offers):
        super().__init__(self)
        self.offers = offers

    def ask_each(self, question):
        return self.offers


def gpu_and_process(seconds):
    time.sleep(seconds)
    return os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()

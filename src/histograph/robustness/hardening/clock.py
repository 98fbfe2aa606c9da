"""A time budget that outlasts interruptions."""

import time
from contextlib import suppress
from pathlib import Path

from histograph.storage import write_text


class Clock:
    """Time counts once it is kept. What an interruption undoes is not charged."""

    def __init__(self, seconds: float, file: Path, started: float) -> None:
        self.budget, self._file, self._started, self._earlier = seconds, file, started, 0.0
        with suppress(FileNotFoundError):
            self._earlier = float(file.read_text())

    @property
    def spent(self) -> float:
        return self._earlier + time.monotonic() - self._started

    @property
    def left(self) -> float:
        return self.budget - self.spent

    def keep(self) -> None:
        write_text(self._file, str(self.spent))

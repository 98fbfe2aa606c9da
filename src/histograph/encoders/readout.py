"""Where an encoder is read: after which blocks, and how their tokens are pooled."""

import re
from dataclasses import dataclass
from typing import Literal, Self, get_args

from histograph.errors import UsageError

Pooling = Literal["both", "class", "mean"]

_WRITTEN = re.compile(r"(\d{1,3}(?:,\d{1,3})*)(?::(\w+))?", re.ASCII)


@dataclass(frozen=True)
class Readout:
    blocks: tuple[int, ...]
    """A transformer's blocks or a convolutional network's stages, counted from 1 and in rising order."""
    pooling: Pooling = "both"
    """The class token, the mean over the tile, or both. Without a class token, `both` is the mean alone."""

    @classmethod
    def parse(cls, written: str) -> Self:
        """What follows the @ in an encoder's name, such as `6`, `4,8,12` or `8:mean`."""
        found = _WRITTEN.fullmatch(written.lower())
        blocks = tuple(sorted(set(map(int, found[1].split(","))))) if found else ()
        pooling = next((each for each in get_args(Pooling) if found and each == (found[2] or "both")), None)
        if pooling is None or blocks[0] < 1:
            raise UsageError(
                f"@{written} is not a place to read an encoder. Give blocks counted from 1, as in @6 or @4,8,12, "
                "and after them :class or :mean to keep only that token."
            )
        return cls(blocks, pooling)

    @property
    def depth(self) -> int:
        """No later block is run."""
        return self.blocks[-1]

    def __str__(self) -> str:
        return ",".join(map(str, self.blocks)) + ("" if self.pooling == "both" else f":{self.pooling}")

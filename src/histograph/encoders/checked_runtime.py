"""A runtime whose reduced precision is used only if it agrees with fp32."""

from collections.abc import Callable

from histograph.arrays import Floats, Pixels
from histograph.encoders.runtime import Runtime, SettledPrecision
from histograph.encoders.self_check import HALF_FEATURES, INT8_FEATURES, SelfChecking


class CheckedRuntime:
    def __init__(self, name: str, runtime: Runtime, precision: SettledPrecision) -> None:
        self.unchecked, self._precision = runtime, precision
        self.batch_size, self.concurrency, self.width = runtime.batch_size, runtime.concurrency, runtime.width
        self._checked = SelfChecking(
            f"{name} in {precision}",
            runtime.encode,
            lambda: runtime.in_fp32().encode,
            INT8_FEATURES if precision == "int8" else HALF_FEATURES,
            runtime.check_record,
        )

    def passes(self, read: Callable[[], Pixels], afresh: bool = False) -> bool:
        """As `SelfChecking.passes`. If not, `encode` gives fp32."""
        return self._precision == "fp32" or self._checked.passes(read, afresh)

    def encode(self, tiles: Pixels) -> Floats:
        """Checks on these tiles, if there is no verdict yet. Thread-safe."""
        return self.unchecked.encode(tiles) if self._precision == "fp32" else self._checked(tiles)

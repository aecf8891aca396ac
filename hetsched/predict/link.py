"""What a device charges besides the kernel: copies, and the launch itself."""

from collections import deque
from collections.abc import Iterable
from statistics import median

WINDOW = 32
_QUEUED_SECONDS = 1e-7
_USUAL_LATENCY = 20e-6
_USUAL_SECONDS_PER_BYTE = 1 / 6e9


class Link:
    """Copy time as a latency plus bytes over a bandwidth, from recent copies."""

    def __init__(self, samples: Iterable[tuple[int, float]] = ()) -> None:
        self.latency = _USUAL_LATENCY
        self.seconds_per_byte = _USUAL_SECONDS_PER_BYTE
        # Kept by size class, so that a run of small copies does not forget the bandwidth.
        self._samples: dict[int, deque[tuple[int, float]]] = {}
        self._unfitted = 0
        for nbytes, seconds in samples:
            self._keep(nbytes, seconds)
        self._fit()

    def seconds(self, nbytes: int) -> float:
        return self.latency + nbytes * self.seconds_per_byte if nbytes else 0.0

    def add(self, nbytes: int, seconds: float) -> None:
        kept = self._keep(nbytes, seconds)
        self._unfitted += 1
        if kept < 4 or self._unfitted >= WINDOW // 2:
            self._fit()

    def _keep(self, nbytes: int, seconds: float) -> int:
        size_class = nbytes.bit_length() // 2
        samples = self._samples.get(size_class) or deque(maxlen=WINDOW // 4)
        samples.append((nbytes, seconds))
        self._samples[size_class] = samples  # last, so that Ctrl-C leaves no class empty
        return len(samples)

    def _fit(self) -> None:
        """A line through the median copies of the size classes, by the median of slopes."""
        self._unfitted = 0
        points = sorted(
            sorted(samples, key=lambda s: s[1] / s[0])[(len(samples) - 1) // 2]
            for samples in self._samples.values()
        )
        if not points:
            return
        largest, longest = points[-1]
        slopes = [
            (longest - seconds) / (largest - nbytes)
            for nbytes, seconds in points
            if largest >= 2 * nbytes and longest > 1.5 * seconds
        ]
        if slopes:
            self.seconds_per_byte = median(slopes)
        elif largest * _USUAL_SECONDS_PER_BYTE > _USUAL_LATENCY:
            self.seconds_per_byte = max(longest - _USUAL_LATENCY, longest / 2) / largest
        smallest, shortest = points[0]
        self.latency = max(shortest - smallest * self.seconds_per_byte, 0.0)


class Overhead:
    """A running median of the time that a launch holds a device beyond kernel and copies."""

    __slots__ = ("seconds",)

    def __init__(self, seconds: float = 0.0) -> None:
        self.seconds = seconds

    def add(self, seconds: float) -> None:
        if seconds < _QUEUED_SECONDS:
            return  # it ran right behind another launch, which hides the overhead
        if not self.seconds:
            self.seconds = min(max(seconds, 0.0), 50e-6)
        else:
            self.seconds *= 1.05 if seconds > self.seconds else 0.95

"""What the workers have measured, pooled by hardware."""

from collections.abc import Iterable, Mapping

from cachetools import FIFOCache, LRUCache

from hetsched.cluster.remote import Description, Outcome
from hetsched.cluster.slots import SMALL_BYTES
from hetsched.core.values import Device, Work
from hetsched.history.records import Shape
from hetsched.predict.link import Link
from hetsched.predict.predictor import MAX_SHAPES, Predictor

_KERNELS = 1024


class Knowledge:
    """To the predictor, all workers with the same hardware are one device."""

    def __init__(self, bytes_per_second: float) -> None:
        self.predictor = Predictor([])
        self._seconds_per_byte = 1 / bytes_per_second
        self._returned: LRUCache[str, int] = LRUCache(_KERNELS)
        """By kernel, the bytes of its largest result."""
        self._lessons: FIFOCache[str, FIFOCache[tuple[Work, str, str], Shape]] = FIFOCache(_KERNELS)

    def meet(self, device: Device) -> None:
        self.predictor.add_device(device)
        link = self.predictor.links[device.key] = Link()
        link.latency, link.seconds_per_byte = 1e-3, self._seconds_per_byte

    def recall(self, histories: Mapping[Description, Iterable[Shape]]) -> None:
        """A worker is taken to use its best device."""
        for worker, shapes in histories.items():
            own = [shape for shape in shapes if shape.device in worker.devices and shape.recent]
            for shape in sorted(own, key=lambda shape: min(shape.recent)):
                self.predictor.restore(shape.work, worker.hardware, "", shape.recent, shape.runs)
                self._keep(shape)

    def learn(self, work: Work, hardware: str, outcome: Outcome) -> None:
        self.predictor.observe(work, hardware, "", outcome.held)
        self._returned[work.kernel] = max(outcome.nbytes, self._returned.pop(work.kernel, 0))
        if outcome.lesson.recent[0] > 0:
            self._keep(outcome.lesson)

    def returns_little(self, work: Work) -> bool:
        return self._returned.get(work.kernel, SMALL_BYTES) < SMALL_BYTES

    def lessons(self, kernel: str, worker: Description) -> list[Shape]:
        """What other machines know of this worker's kinds of device."""
        return [s for s in (self._lessons.get(kernel) or {}).values() if s.device in worker.devices]

    def _keep(self, shape: Shape) -> None:
        self._lessons.setdefault(shape.work.kernel, FIFOCache(MAX_SHAPES))[shape[:3]] = shape

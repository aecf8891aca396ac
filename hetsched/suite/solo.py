"""Each application alone on each device: is it right, and where does its time go?"""

from dataclasses import dataclass
from statistics import median
from time import perf_counter

from hetsched import Device, Runtime
from hetsched.suite.cases import Case
from hetsched.suite.watching import Watcher


@dataclass(frozen=True)
class Solo:
    application: str
    size: str
    n: int
    device: str
    device_kind: str
    correct: bool
    launches: int
    kernel_seconds: float
    transfer_seconds: float
    host_seconds: float
    """The application's own code, and dispatch."""
    whole_seconds: list[float]
    """Each run when it is placed whole."""

    @property
    def seconds(self) -> float:
        return median(self.whole_seconds)


def run_solo(rt: Runtime, case: Case, device: Device, repeats: int) -> Solo:
    with rt.pinned(device):
        correct = case.matches(case.run(rt))  # which also compiles
        watcher, start = Watcher(rt), perf_counter()
        case.run(watcher)
        total = perf_counter() - start
    kernels = sum(job.kernel_seconds or 0.0 for job in watcher.jobs)
    copies = watcher.copy_seconds + sum(job.transfer_seconds or 0.0 for job in watcher.jobs)
    whole = []
    for _ in range(repeats):
        job = case.submit(rt, device.id)
        correct &= case.matches(job.result())
        whole.append(job.seconds or 0.0)
    times = (kernels, copies, max(total - kernels - copies, 0.0))
    return Solo(
        case.name,
        case.size,
        case.n,
        device.id,
        device.kind,
        correct,
        len(watcher.jobs),
        *times,
        whole,
    )

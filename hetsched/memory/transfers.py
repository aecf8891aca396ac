"""The copies made for one job."""

from collections.abc import Callable
from time import perf_counter

import numpy as np

from hetsched.memory.device import OpenDevice, Replica
from hetsched.opencl.driver import Event


class Transfers:
    """Keep it until the job has ended: the copies need its events and memory until then."""

    def __init__(self, target: OpenDevice) -> None:
        self.target = target
        self.nbytes = 0
        self.uploads: list[Event] = []
        """What the kernel must wait for."""
        self.downloads: list[Event] = []
        self.events: list[Event] = []
        """Of all copies."""
        self.undo: list[Callable[[], None]] = []
        """Each takes back the claim that a copy has arrived."""
        self.filled: list[Replica] = []
        self._held: list[Replica] = []
        self._waited_seconds = 0.0

    def upload(self, replica: Replica, host: np.ndarray, offset: int = 0) -> None:
        event = self.target.driver.start_upload(replica.memory, host, replica.layout, offset)
        self.uploads.append(event)
        self._note(event, host.nbytes)

    def copy(self, to: Replica, source: Replica, lo: int, hi: int) -> None:
        """Between two buffers of the device."""
        # Just before this job, so that it may be evicted for it once the copy has been made.
        source.last_used = max(source.last_used, self.target.clock - 0.5)
        self._held.append(source)
        to.written_by = self.target.driver.start_copy(
            to.memory, lo - to.lo, source.memory, lo - source.lo, hi - lo, self.uploads
        )
        self.events.append(to.written_by)

    def download(self, host: np.ndarray, replica: Replica, after: Event, offset: int = 0) -> None:
        event = self.target.driver.start_download(
            host, replica.memory, replica.layout, after, offset
        )
        self.downloads.append(event)
        self._note(event, host.nbytes)

    def now(self, copy: Callable[[], int], counted: bool = True) -> None:
        """Make a copy that blocks, and returns its bytes. Not `counted` if they travel on."""
        began = perf_counter()
        if nbytes := copy():
            self.nbytes += nbytes * counted
            self._waited_seconds += perf_counter() - began

    def check(self) -> None:
        """Once all have ended: raise if a copy to the device failed, and stop counting on any."""
        driver = self.target.driver
        codes = [driver.status(event) for event in self.events if event not in self.downloads]
        if (code := min(codes, default=0)) < 0:
            for undo in self.undo:
                undo()
            for replica in self.filled:
                replica.error, replica.failed_at = driver.failure(code), self.target.clock
            raise driver.failure(code)

    def seconds(self) -> float:
        """Once all have ended."""
        return self._waited_seconds + sum(map(self.target.driver.duration, self.events))

    def _note(self, event: Event, nbytes: int) -> None:
        self.events.append(event)
        self.nbytes += nbytes

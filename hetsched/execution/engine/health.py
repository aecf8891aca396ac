"""Setting aside a device that keeps failing, and taking it back when it works again."""

import logging
import threading
import warnings
from collections.abc import Callable

from hetsched.errors import DriverError, HetschedWarning
from hetsched.execution.jobs.context import Context
from hetsched.memory.device import OpenDevice

FAILURES_BEFORE_SET_ASIDE = 3
"""One may be a passing shortage; each further one costs a job a detour."""
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 1.0, 60.0
"""A device that is set aside is tested after pauses that double. A test may start a process."""

log = logging.getLogger("hetsched")


class Health:
    def __init__(self, context: Context, call_back: Callable[[Callable[[], None]], None]) -> None:
        self.failures_in_a_row: dict[str, int] = {}
        self._context, self._call_back = context, call_back
        self._stopping = threading.Event()
        for target in context.devices.values():
            if not target.driver.is_open:
                self._set_aside(target, "it was full or in use when the runtime started")

    def note(self, error: BaseException | None) -> None:
        """A failure counts against a device only if a test kernel then fails there too."""
        context = self._context
        if not isinstance(error, DriverError) or error.job_specific:
            return
        if (target := context.devices.get(id := error.device)) is None or target.driver.works():
            return
        with context.lock:
            count = self.failures_in_a_row[id] = self.failures_in_a_row.get(id, 0) + 1
            others = context.devices.keys() - {id, *context.set_aside}
            if count >= FAILURES_BEFORE_SET_ASIDE and others and id not in context.set_aside:
                why = f"it was set aside after {count} failures in a row, the last being: {error}"
                self._set_aside(target, why)
                message = f"{id} takes no more jobs until it works again: {why}"
                self._call_back(lambda: warnings.warn(message, HetschedWarning, stacklevel=1))

    def stop(self) -> None:
        self._stopping.set()

    def _set_aside(self, target: OpenDevice, why: str) -> None:
        context = self._context
        context.set_aside = {**context.set_aside, target.id: why}
        context.broker.remove_device(target.id)
        threading.Thread(target=self._take_back, args=(target,), daemon=True).start()

    def _take_back(self, target: OpenDevice) -> None:
        context, pause = self._context, FIRST_RETRY_SECONDS
        while not self._stopping.wait(pause):
            if target.driver.works():
                with context.lock:
                    log.info("%s works again, and takes jobs", target.id)
                    context.set_aside = {
                        k: v for k, v in context.set_aside.items() if k != target.id
                    }
                    self.failures_in_a_row.pop(target.id, None)
                    context.broker.add_device(target.device)
                    return context.tell(context.broker.wake)
            pause = min(2 * pause, LONGEST_RETRY_SECONDS)

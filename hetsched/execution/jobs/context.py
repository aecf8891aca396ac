"""What tasks share with the engine that runs them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from hetsched.broker.local import LocalBroker
from hetsched.core.jobs import Grant
from hetsched.errors import UsageError
from hetsched.execution.jobs.worker import Worker
from hetsched.memory.device import OpenDevice


class _ThreadState(threading.local):
    outer: Any = None
    """The function task that this thread is inside."""


class _Holding(threading.local):
    device = ""
    """What this thread holds, whichever engine granted it."""
    target: OpenDevice | None = None
    """The same, while the user's own code runs there."""


holding = _Holding()


class Context:
    def __init__(self, devices: Sequence[OpenDevice], broker: LocalBroker) -> None:
        self.devices = {target.id: target for target in devices}
        for target in devices:
            target.peers = devices
        self.broker = broker
        self.host: Any = None
        """The owner of this runtime's managed arrays."""
        self.lock = threading.RLock()
        """Guards the broker, the order of tasks and their states. No driver is called under it."""
        self.pending: OrderedDict[int, Any] = OrderedDict()
        """Tasks by id, oldest first."""
        self._last_id = 0
        self.thread = _ThreadState()
        self.builders = {d.id: Worker(f"build-{d.id}", d.driver.pinned) for d in devices}
        self.set_aside: dict[str, str] = {}
        """Devices that take no jobs for now, with the reasons. Replaced, never changed."""
        self.failures = 0
        """Counts failed jobs, so that one in flight can tell whether to check its inputs again."""
        self.open: Any = None
        """The last task submitted, while short launches may still join it."""
        self.refusal = ""
        """Why no more work is taken: the runtime is closed, or the process was forked."""

    def register(self, task: Any) -> None:
        """Needs the lock, as `new_id` does."""
        task.id = task.last_id = self._last_id = self._last_id + 1
        self.open = None
        task.arrival = perf_counter()
        self.pending[task.id] = task

    def new_id(self) -> int:
        self._last_id += 1
        self.open = None  # the ids of a task's launches have no gaps
        return self._last_id

    def check_open(self) -> None:
        if self.refusal:
            raise UsageError(self.refusal)

    def tell(self, event: Callable[..., list[Grant]], *args: Any) -> None:
        """Report an event to the broker, and have the devices' own threads act on its answer."""
        raise NotImplementedError

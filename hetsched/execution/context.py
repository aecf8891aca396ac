"""What tasks share with the engine that runs them."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from hetsched.broker.local import LocalBroker
from hetsched.core.jobs import Grant
from hetsched.errors import UsageError
from hetsched.execution.worker import Worker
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
        self.broker = broker
        self.host: Any = None
        """The owner of this runtime's managed arrays."""
        self.lock = threading.RLock()
        """Guards the broker, the order of tasks and their states. No driver is called under it."""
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

    def check_open(self) -> None:
        if self.refusal:
            raise UsageError(self.refusal)

    def tell(self, event: Callable[..., list[Grant]], *args: Any) -> None:
        """Report an event to the broker, and have the devices' own threads act on its answer."""
        raise NotImplementedError

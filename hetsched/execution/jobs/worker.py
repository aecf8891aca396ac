"""A thread that runs calls in order."""

import logging
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

from hetsched.opencl import cores

log = logging.getLogger("hetsched")


class Worker:
    """A daemon thread, so that it is still there when the exit handler drains the jobs."""

    def __init__(self, name: str, pinned: Sequence[int] = ()) -> None:
        self._calls: SimpleQueue[tuple[Callable[..., object], tuple[Any, ...]] | None] = (
            SimpleQueue()
        )
        self._pinned = pinned
        self.thread = threading.Thread(target=self._run, name=f"hetsched-{name}", daemon=True)
        self.thread.start()

    def post(self, function: Callable[..., object], *args: Any) -> None:
        self._calls.put((function, args))

    def stop(self) -> None:
        """End the thread after what has been posted."""
        self._calls.put(None)
        if threading.current_thread() is not self.thread:
            self.thread.join()

    def _run(self) -> None:
        cores.pin(self._pinned)
        while (call := self._calls.get()) is not None:
            try:
                call[0](*call[1])
            except BaseException:
                log.exception("%s: %r raised", self.thread.name, call[0])
            del call  # or the last job's arrays would live until the next one

"""Threads that sleep until something holds.

Each has a plain lock of its own. A `threading.Condition` retakes its lock on the way out of
`wait`, and Ctrl-C at that moment leaves it unowned and turns into a `RuntimeError`.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any


class Waiters:
    def __init__(self, lock: AbstractContextManager[Any], hurry: Callable[[], None]) -> None:
        self._lock, self._hurry = lock, hurry
        self.asleep: dict[threading.Lock, Callable[[], bool]] = {}

    def until(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        """`condition` is evaluated under the lock, which the caller must not hold."""
        deadline = None if timeout is None else perf_counter() + timeout
        while True:
            (gate := threading.Lock()).acquire()
            try:
                with self._lock:
                    if condition():
                        return True
                    self.asleep[gate] = condition
                self._hurry()
                left = (
                    -1
                    if deadline is None
                    else min(max(deadline - perf_counter(), 0), threading.TIMEOUT_MAX)
                )
                if not gate.acquire(timeout=left):
                    return False
            finally:
                with self._lock:
                    self.asleep.pop(gate, None)

    def notify(self) -> None:
        """Needs the lock."""
        for gate, condition in self.asleep.items():
            if gate.locked() and condition():
                gate.release()

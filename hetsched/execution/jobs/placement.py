"""What the caller may say about a job's place: `device=`, `priority=`, `key=` and `pinned()`."""

import contextlib
import contextvars
import numbers
import operator
import time
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

from hetsched.core.values import Device
from hetsched.errors import ArgumentError, DeviceError, UsageError
from hetsched.execution.jobs.tasks import Pin, Task
from hetsched.opencl.selectors import Selection, parse_selectors

MAX_KEY_LENGTH = 200
_LONGEST_SECONDS = 3.2e8
"""A deadline beyond this is a `time.time()`, given by mistake."""


class Placement:
    def __init__(self, devices: Sequence[Device]) -> None:
        self.devices = tuple(devices)
        self._selected: dict[Any, tuple[str, ...]] = {None: tuple(d.id for d in devices)}
        self._pin: contextvars.ContextVar[Pin | None] = contextvars.ContextVar("pin", default=None)
        self.pin = self._pin.get
        """The `pinned()` block that the caller is in, if any."""

    def select(self, selection: Selection) -> tuple[str, ...]:
        """The ids that `device=` allows."""
        try:
            return self._selected[selection]
        except (KeyError, TypeError):
            pass
        selectors = parse_selectors(selection)
        for selector in selectors:
            cores = selector.cores
            if not any(selector.matches(d) and cores in ((), d.cores) for d in self.devices):
                known = ", ".join(f"{d.id} ({d.kind})" for d in self.devices)
                raise DeviceError(f"No device matches '{selector}'. This runtime has: {known}.")
        ids = tuple(
            d.id for d in self.devices if not selectors or any(s.matches(d) for s in selectors)
        )
        if isinstance(selection, str | Device):
            self._selected[selection] = ids
        return ids

    def restrict(self, task: Task, allowed: tuple[str, ...]) -> None:
        """Give the task its devices, and its `pinned()` block if it is in one."""
        task.allowed = allowed
        if (pin := self._pin.get()) is not None:
            task.pin = pin
            with task.context.lock:
                both = tuple(id for id in pin.allowed if id in allowed)
                if both and both != pin.allowed:
                    pin.narrow(task.context, both)
            if not both:
                raise UsageError(
                    f"{task.name} asks for {' or '.join(allowed)} inside a pinned() block that is "
                    f"on {' or '.join(pin.allowed)}. Leave out device=, or move it out of "
                    "the block."
                )

    @contextlib.contextmanager
    def pinned(self, selection: Selection) -> Iterator[None]:
        allowed, outer = self.select(selection), self._pin.get()
        if outer is not None and not set(outer.allowed) <= set(allowed):
            raise UsageError(
                "A pinned() block inside another stays on its device. Leave out the device."
            )
        token = self._pin.set(outer or Pin(allowed))
        try:
            yield
        finally:
            self._pin.reset(token)


def checked_priority(priority: Any) -> int:
    with contextlib.suppress(TypeError):
        if abs(value := operator.index(priority)) < 2**63:
            return value
    raise ArgumentError(f"priority must be a 64-bit integer, not {priority!r}. Higher goes first.")


def checked_key(key: object) -> str:
    label = str(key).encode(errors="backslashreplace").decode()
    if len(label) > MAX_KEY_LENGTH:
        raise ArgumentError(
            f"key= is over the limit of {MAX_KEY_LENGTH} characters. Use a short label."
        )
    return label


def checked_deadline(deadline: object) -> float:
    """On the scheduler's clock, from seconds from now, a `timedelta` or a `datetime`."""
    if isinstance(deadline, datetime):
        deadline = deadline.timestamp() - time.time()
    if isinstance(deadline, timedelta):
        deadline = deadline.total_seconds()
    if not isinstance(deadline, numbers.Real) or not abs(float(deadline)) < _LONGEST_SECONDS:
        raise ArgumentError(
            f"deadline must be a datetime, or seconds from now up to ten years, not {deadline!r}."
        )
    return time.perf_counter() + float(deadline)

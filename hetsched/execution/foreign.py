"""PyOpenCL objects among a function's arguments. Each belongs to the context that made it."""

from collections.abc import Sequence
from typing import Any

from hetsched.opencl.driver import Driver
from hetsched.opencl.values import buffer_of, context_of


class Foreign:
    """The function runs where they live. If it must run elsewhere, arrays and buffers visit it."""

    def __init__(self) -> None:
        self.objects: list[tuple[Any, bool]] = []
        """Each with whether the function may write it."""
        self._visitors: dict[int, tuple[Any, Any]] = {}
        """By the handle of a buffer: itself, and its copy."""

    def note(self, value: Any, written: bool) -> None:
        self.objects.append((value, written))

    def buffers(self) -> dict[int, bool]:
        """By handle: whether it may be written."""
        found: dict[int, bool] = {}
        for value, written in self.objects:
            if (buffer := buffer_of(value)) is not None:
                found[buffer.int_ptr] = written or found.get(buffer.int_ptr, False)
        return found

    def homes(self, drivers: Sequence[Driver], movable: bool) -> set[str]:
        """The ids of the devices that hold arrays and buffers, or that hold anything else."""
        contexts = {
            context_of(value)
            for value, _ in self.objects
            if (buffer_of(value) is not None) == movable
        }
        return {d.device.id for d in drivers if d.is_open and d.context in contexts}

    def on(self, driver: Driver, value: Any) -> Any:
        """`value`, or a copy of it in the driver's context."""
        context, buffer = context_of(value), buffer_of(value)
        # With a queue or a kernel of the same context, the function works there by itself.
        accompanied = any(
            buffer_of(v) is None and context_of(v) == context for v, _ in self.objects
        )
        if buffer is None or context == driver.context or accompanied:
            return value
        if buffer.int_ptr not in self._visitors:
            copy = driver.allocate(buffer.size, None)
            driver.copy_between_contexts(copy, buffer, getattr(value, "events", ()))
            self._visitors[buffer.int_ptr] = buffer, copy
        return driver.like(value, self._visitors[buffer.int_ptr][1])

    def send_home(self, driver: Driver) -> None:
        visitors, self._visitors, written = self._visitors, {}, self.buffers()
        for handle, (buffer, copy) in visitors.items():
            if written[handle]:
                driver.copy_between_contexts(buffer, copy, ())

"""PyOpenCL objects that a function is given or holds. Each belongs to the context that made it."""

from collections.abc import Collection, Sequence
from typing import Any

from hetsched.execution.functions.captures import captures
from hetsched.opencl.driver import Driver
from hetsched.opencl.values import buffer_of, context_of, is_queue


class Foreign:
    """The function runs where they live. If it must run elsewhere, arrays and buffers visit it."""

    def __init__(self) -> None:
        self.objects: list[tuple[Any, bool]] = []
        """Each with whether the function may write it."""
        self._fixed: set[int] = set()
        """The ids of arrays and buffers that no copy can stand in for."""
        self._stored: list[Any] = []
        """Those that the function may or may not use."""
        self._visitors: dict[int, tuple[Any, Any]] = {}
        """By the handle of a buffer: itself, and its copy."""

    def note(self, value: Any, written: bool) -> None:
        self.objects.append((value, written))

    def note_captures(self, function: Any, readonly: Collection[int]) -> None:
        for value, how in captures(function):
            if how == "stored":
                self._stored.append(value)
            else:
                self.note(value, id(value) not in readonly)
                self._fixed.update([id(value)] * (how == "deep"))

    def stranger(self, drivers: Sequence[Driver]) -> Any:
        """One that cannot move, from a context that is no device's and of which it has no queue."""
        usable: set[object] = {d.context for d in drivers if d.is_open}
        usable |= {context_of(value) for value, _ in self.objects if is_queue(value)}
        fixed = (value for value, _ in self.objects if not self._can_move(value))
        return next((value for value in fixed if context_of(value) not in usable), None)

    def _can_move(self, value: Any) -> bool:
        return buffer_of(value) is not None and id(value) not in self._fixed

    def buffers(self) -> dict[int, bool]:
        """By handle: whether it may be written."""
        found: dict[int, bool] = {}
        for value, written in self.objects:
            if (buffer := buffer_of(value)) is not None:
                found[buffer.int_ptr] = written or found.get(buffer.int_ptr, False)
        return found

    def homes(self, drivers: Sequence[Driver], movable: bool) -> set[str]:
        """The ids of the devices that hold arrays and buffers, or that hold anything else."""
        contexts = {context_of(v) for v, _ in self.objects if self._can_move(v) == movable}
        if movable and len(stored := set(map(context_of, self._stored))) == 1:
            contexts = contexts or stored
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

"""`get`, `set` and `fill`, ordered like launches."""

from collections.abc import Callable

import numpy as np

from hetsched.execution.engine.engine import Engine
from hetsched.execution.jobs import ordering
from hetsched.execution.jobs.tasks import HostTask, Task
from hetsched.memory.operands import Borrowed, Managed


class HostAccess:
    """What a managed array asks of its runtime."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.check_open = engine.check_open

    def read(self, use: Managed, out: np.ndarray | None, action: Callable[[], None]) -> None:
        """`action` reads the array, and writes `out` if that is the caller's."""
        engine = self._engine
        # With its writers over, this thread can do it at once, and no other has to be woken.
        for writer in self._conflicts(use) if engine.thread.outer is None else ():
            engine.wait_for(writer)
        task = HostTask(engine, "get", [use] if use.nbytes else [], action)
        if out is not None and use.nbytes:
            task.borrowed = [Borrowed("out", out, written=True)]
        engine.complete(task)

    def write(
        self,
        use: Managed,
        values: np.ndarray,
        action: Callable[[np.ndarray], None],
        whole: bool = True,
    ) -> None:
        """`action` is given `values` as they are now. If `whole`, it replaces all the contents."""
        engine, uses = self._engine, [use] if use.nbytes else []
        at_once = not uses or not (self._conflicts(use) or engine.snapshots.has_writes())
        source = Borrowed("values", values, written=False)
        task = HostTask(engine, "set", uses, lambda: action(values if at_once else source.value))
        task.overwrites = whole
        if at_once:
            engine.complete(task)
        else:
            task.borrowed = [source]
            engine.submit(task)

    def copy(self, source: Managed, to: Managed, action: Callable[[], None]) -> None:
        self._engine.submit(HostTask(self._engine, "copy", [source, to], action))

    def has_writes(self) -> bool:
        """Whether a job may still write to, or has failed to write to, some NumPy array."""
        return self._engine.snapshots.has_writes()

    def _conflicts(self, use: Managed) -> dict[Task, None]:
        self.check_open()
        if (last := self._engine.open) is not None and self._engine.thread.outer is None:
            self._engine.look(last)
        found: dict[Task, None] = {}
        with self._engine.lock:
            ordering.conflicts([use], found)
        return found

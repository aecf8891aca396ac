"""`Runtime.submit`: a Python function placed whole, and the work started inside it."""

import contextlib
import gc
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from hetsched.core.jobs import Grant
from hetsched.core.values import Demand, Option
from hetsched.errors import ArgumentError, DriverError, UsageError
from hetsched.execution.engine.engine import Engine
from hetsched.execution.functions.captures import uses_queue, with_copies
from hetsched.execution.functions.foreign import Foreign
from hetsched.execution.functions.functions import map_arrays, name_of, work_of
from hetsched.execution.jobs import ordering
from hetsched.execution.jobs.context import holding
from hetsched.execution.jobs.states import DONE, ENQUEUED, GRANTED
from hetsched.execution.jobs.tasks import HostTask, Retry, Task
from hetsched.memory.array import Array
from hetsched.memory.device import OpenDevice, Replica
from hetsched.memory.operands import Borrowed, Managed
from hetsched.memory.transfers import Transfers

PYTHON = "python"
"""The variant that is the plain Python alternative."""


class Call(Task):
    """Its arrays count as written unless they are read-only or listed in `readonly`."""

    _homes: Collection[str] = ()
    """The devices that hold its PyOpenCL arrays."""

    def __init__(
        self,
        engine: Engine,
        function: Callable[..., Any],
        alternative: Callable[..., Any] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        readonly: Sequence[object],
        priority: int,
    ) -> None:
        for candidate in (function, alternative or function):
            if not callable(candidate):
                raise ArgumentError(f"submit needs a function, not {candidate!r:.60}.")
        super().__init__(engine, name_of(function), [])
        self.engine, self.priority = engine, priority
        self._arrays: list[Any] = []
        self._function: Any = function
        self._alternative: Any = alternative
        self._uses: dict[int, Managed | Borrowed] = {}
        self._readonly = {id(array) for array in readonly}
        self.foreign = Foreign()
        self._arguments: Any = map_arrays((args, kwargs), self._note)
        self.foreign.note_captures(function, self._readonly)
        self.managed = [use for use in self._uses.values() if isinstance(use, Managed)]
        self.borrowed = [use for use in self._uses.values() if isinstance(use, Borrowed)]
        self._held: dict[Managed, Replica] = {}
        self._target: OpenDevice | None = None
        self._in_python = False
        self._enclosing: Sequence[Call] = ()
        self._check_overlaps()

    def describe(self, size: float | None, label: str) -> None:
        """Set what the history files this call under."""
        arrays = self._arrays
        args, kwargs = self._arguments
        elements, nbytes = sum(a.size for a in arrays), sum(a.nbytes for a in arrays)
        self.work = work_of(
            self._function, [*args, *kwargs.values()], elements, nbytes, size, label
        )
        for target in self.engine.devices.values():
            sizes = [use.region.host.nbytes for use in self.managed]
            too_large = max(sizes, default=0) > target.max_buffer or sum(sizes) > target.capacity
            if too_large and not self._runs_in_python(target.id):
                self.leave_out(target.id, f"it has no room for arrays of {sum(sizes):,} bytes")

    def near_its_objects(self, allowed: tuple[str, ...]) -> tuple[str, ...]:
        """Narrow its devices to the one where its PyOpenCL objects live, if it may run there."""
        drivers = [target.driver for target in self.engine.devices.values()]
        self.buffers = self.foreign.buffers()
        if (stranger := self.foreign.stranger(drivers)) is not None and uses_queue(self._function):
            raise ArgumentError(
                f"{self.name} uses a {type(stranger).__name__} of a context that is not this "
                "runtime's. Make it inside the function, from queue.context."
            )
        if fixed := self.foreign.homes(drivers, movable=False):
            if len(fixed) > 1 or not fixed <= set(allowed):
                raise ArgumentError(
                    f"{self.name} uses an image, a kernel, a queue or a helper's array of "
                    f"{' and '.join(sorted(fixed))}, which cannot move to {' or '.join(allowed)}. "
                    "Make it inside the function, from queue.context."
                )
            return tuple(fixed)
        self._homes = self.foreign.homes(drivers, movable=True)
        return allowed

    def candidates(self) -> Sequence[str]:
        able = super().candidates()
        return [id for id in able if id in self._homes] or able

    def _note(self, array: object) -> Any:
        written = id(array) not in self._readonly
        if not isinstance(array, Array | np.ndarray):
            self.foreign.note(array, written)
            return array
        if not array.size or id(array) in self._uses:
            return array
        if isinstance(array, np.ndarray):
            if not array.dtype.hasobject:
                # A snapshot would lose a subclass's own parts, such as a mask.
                written = written or type(array) is not np.ndarray
                self._arrays.append(array)
                self._uses[id(array)] = Borrowed(
                    "an array", array, written and array.flags.writeable
                )
        elif array._owner is not self.engine.host:
            raise ArgumentError(
                f"{self.name} was given an array of another Runtime. Pass its get()."
            )
        else:
            self._arrays.append(array)
            self._uses[id(array)] = array._written if written else array._read
        return array

    def _check_overlaps(self) -> None:
        ordered = sorted(self.managed, key=lambda use: (id(use.storage), use.region.lo))
        for i, first in enumerate(ordered):
            for second in ordered[i + 1 :]:
                if second.storage is not first.storage or second.region.lo >= first.region.hi:
                    break
                if first.region is not second.region and (first.written or second.written):
                    raise ArgumentError(
                        f"{self.name} was given overlapping slices of one managed array. "
                        "Pass the whole array and slice it inside the function."
                    )

    def _runs_in_python(self, id: str) -> bool:
        target = self.engine.devices.get(id)
        return self._alternative is not None and (target is None or target.device.kind == "cpu")

    def needs(self) -> Demand | None:
        options = tuple(map(self._option, self.candidates()))
        if not options:
            self.failure = self.no_device()
        return Demand(self.work, options) if options else None

    def _option(self, id: str) -> Option:
        if self._runs_in_python(id):
            return Option(id, sum(m.storage.bytes_off_host(m.region) for m in self.managed), PYTHON)
        target = self.engine.devices[id]
        return Option(id, sum(m.bytes_to_move(target) for m in self.managed))

    def run(self, grant: Grant) -> None:
        assert grant.device is not None
        self._device = grant.device
        self._in_python = self._runs_in_python(grant.device.id)
        target = self._target = self.engine.devices.get(grant.device.id)
        began = perf_counter()
        enclosing, self.engine.thread.outer = self.engine.thread.outer, self
        held, holding.device = holding.device, grant.device.id
        try:
            try:
                moved = self._acquire()
            except DriverError as error:
                raise Retry(error) from None
            called = perf_counter()
            args, kwargs = self._handed_over()
            try:
                if self._in_python or target is None:
                    self.value = self._alternative(*args, **kwargs)
                else:
                    target.evict(down_to=target.capacity - self.memory)
                    with self._function_on(target) as function, users_turn(target):
                        self.value = function(target.driver.queue, *args, **kwargs)
            finally:
                self._commit()
                if target is not None:
                    self.foreign.send_home(target.driver)
        finally:
            self.engine.thread.outer, holding.device = enclosing, held
            for replica in self._held.values():
                replica.last_used = replica.target.clock
            self._held = {}
        end = perf_counter()
        self.note_run(
            grant, began, end, (end - called, called - began if moved else 0.0, 0.0), moved
        )

    def _function_on(self, target: OpenDevice) -> contextlib.AbstractContextManager[Any]:
        if not self.foreign.objects:
            return contextlib.nullcontext(self._function)
        return with_copies(self._function, lambda value: self.foreign.on(target.driver, value))

    def _acquire(self) -> int:
        """Bring the managed arrays to where the function works on them. Return the bytes moved."""
        target = self._target
        if self._in_python or target is None:
            return sum(use.storage.on_host(use.region) for use in self.managed)
        target.clock += 1
        transfers = Transfers(target)
        try:
            for use in self.managed:
                replica = self._held[use] = use.on_device(transfers)
                replica.last_used = math.inf  # not even nested launches may evict it
                replica.reusable = False
        finally:
            if transfers.events:
                target.driver.finish()
                transfers.check()
        return transfers.nbytes

    def _commit(self) -> None:
        """Take in what the function has written so far."""
        try:
            if self._target is not None:
                self._target.driver.finish()
        finally:
            for use in self.managed:
                if use.written and use in self._held:
                    use.wrote(self._held[use], None, None, self.work)
                elif use.written:
                    use.storage.written_on_host(use.region)

    def _handed_over(self) -> Any:
        return map_arrays(self._arguments, self._hand_over)

    def _hand_over(self, array: object) -> Any:
        if not isinstance(array, Array | np.ndarray):
            on_device = self._target is not None and not self._in_python
            return (
                self.foreign.on(self._target.driver, array) if self._target and on_device else array
            )
        use = self._uses.get(id(array))
        if isinstance(array, np.ndarray):
            return use.value if isinstance(use, Borrowed) and type(array) is np.ndarray else array
        if self._in_python or self._target is None:
            view = array._view.view()
            view.flags.writeable = use is None or use.written
            return view
        memory = self._held[use].memory if isinstance(use, Managed) else None
        return self._target.driver.as_array(memory, array._view)

    def run_nested(self, task: Task) -> None:
        """Run, at once and on this call's device, a task that its function has submitted."""
        engine, device = self.engine, self._device
        on_host = isinstance(task, HostTask)
        if not on_host and device.id not in task.allowed:
            raise UsageError(
                f"{task.name} asks for {' or '.join(task.allowed)} inside {self.name}, which holds "
                f"{device.id}. Work started inside a submitted function runs on its device."
            )
        grant = Grant(
            task, None if on_host else device, perf_counter(), f"{self.name} holds it", {}
        )
        self._enter_nested(task)
        if not on_host:
            task.placed, task.started = grant._replace(job=None), grant.time  # type: ignore[arg-type]
        try:
            with users_turn(None):
                self._commit()
                if task.check_inputs():
                    task.move(ENQUEUED)
                    task.run_inside(grant)
                self._acquire()
        except Retry as retry:
            task.failure = retry.cause
        except BaseException as error:
            task.failure = error
        engine.feed(engine.settle([task]))

    def _enter_nested(self, task: Task) -> None:
        """Arrays that this call holds need no ordering. Any other must have nothing pending."""
        engine, holders = self.engine, [*self._enclosing, self]
        free = [use for use in task.managed if not any(h._holds(use) for h in holders)]
        lent = tuple(
            b
            for b in task.borrowed
            if any(b.overlaps(o) for h in holders for o in h.borrowed if o.written)
        )
        with engine.snapshots.submitting:
            pending: dict[Task, None] = {}
            for use in task.borrowed:
                writers = [] if use in lent else engine.snapshots.writers(use)
                pending.update((w, None) for w in writers if w is not None and w.state < DONE)
            with engine.lock:
                ordering.conflicts(free, pending)
                if not pending:
                    engine.register(task)
                    ordering.enter(task, free)
                    task.move(GRANTED)
            if pending:
                raise UsageError(
                    f"{task.name}, inside {self.name}, uses an array that "
                    f"{next(iter(pending)).name} "
                    "is still to use. Pass the array to submit(), not as readonly, so that "
                    "it is ordered."
                )
            task.upstream = engine.snapshots.enter(task, skip=lent) if task.borrowed else ()
        if isinstance(task, Call):
            task._enclosing = holders

    def _holds(self, use: Managed) -> bool:
        return any(
            own.storage is use.storage
            and own.region.lo <= use.region.lo
            and use.region.hi <= own.region.hi
            and (own.written or not use.written)
            for own in self.managed
        )

    def drop_references(self) -> None:
        super().drop_references()
        self._function = self._alternative = self._arguments = None
        self._uses, self._arrays, self._enclosing, self.foreign = {}, [], (), Foreign()


@contextlib.contextmanager
def users_turn(target: OpenDevice | None) -> Iterator[None]:
    """The user's code runs on this device, or with None, ours does."""
    before, holding.target = holding.target, target
    try:
        yield
    finally:
        holding.target = before


def _make_room(phase: str, info: dict[str, int]) -> None:
    """PyOpenCL answers a lack of device memory with `gc.collect()`, and then tries once more.

    That is the only moment at which a function's own allocation can be seen to fail. A
    collection that nobody asked for starts only when the count is over its threshold.
    """
    target = holding.target
    asked_for = phase == "start" and gc.get_count()[0] < gc.get_threshold()[0]
    if target is not None and info["generation"] == 2 and asked_for:
        with contextlib.suppress(DriverError):  # the function then gets its own error
            target.clock += 1
            target.evict()


gc.callbacks.append(_make_room)

"""`hetsched.lease`: a block of PyOpenCL code, placed whole."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from typing import Any, TypeVar

from hetsched.broker import processes
from hetsched.broker.address import SUPPORTED
from hetsched.broker.protocol import named_kernel
from hetsched.errors import ArgumentError, DeviceError, UsageError
from hetsched.execution.functions.call import Call, users_turn
from hetsched.execution.jobs.context import holding
from hetsched.execution.jobs.placement import checked_deadline, checked_key, checked_priority
from hetsched.opencl import cores
from hetsched.opencl.selectors import Selection
from hetsched.runtime import lifetime
from hetsched.runtime.future import JobFuture
from hetsched.runtime.runtime import Runtime

_T = TypeVar("_T")
_lock = threading.Lock()
_lexical: contextvars.ContextVar[object] = contextvars.ContextVar("lease", default=None)


@contextlib.contextmanager
def lease(
    name: str,
    size: float | None = None,
    *,
    device: Selection = None,
    priority: int = 0,
    key: object = None,
    memory: int = 0,
    deadline: float | timedelta | datetime | None = None,
) -> Iterator[Any]:
    """Wait for a device, and give its queue to the block. Its time is learned by name and size.

    Make programs and buffers from `queue.context`; `per_context` caches them. Leaving the block
    finishes the queue. `memory` is the device memory that it needs, in bytes. `deadline` is when
    it should have ended: seconds from now, or a `datetime`.
    """
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"A lease needs a name to file its times under, not {name!r}.")
    if not isinstance(memory, int) or not 0 <= memory < 2**63:
        raise ArgumentError(f"memory= must be a number of bytes, not {memory!r}.")
    rt = _runtime()
    engine, allowed = rt._engine, rt._placement.select(device)
    if (outer := engine.thread.outer) is not None:
        if isinstance(outer, _Block) and _lexical.get() is not outer:
            raise UsageError(
                f"The lease {name} was asked for while another task of this thread holds "
                f"{outer.name}. A lease blocks its thread: give each its own, with "
                "asyncio.to_thread."
            )
        held = outer.placed.device.id
        if held not in allowed or held not in engine.devices:
            raise UsageError(
                f"The lease {name} asks for {' or '.join(allowed)} inside {outer.name}, which "
                f"holds {held}."
            )
        yield engine.devices[held].driver.queue
        engine.devices[held].driver.finish()
        return
    roomy = tuple(id for id in allowed if memory <= engine.devices[id].device.global_mem_size)
    if not roomy:
        raise DeviceError(f"No device has the {memory:,} bytes of memory that {name} asks for.")
    block = _Block(rt, checked_key(name), checked_priority(priority))
    block.describe(size, "" if key is None else checked_key(key))
    block.work = block.work._replace(kernel=named_kernel(f"lease {name}"), name=block.name)
    block.memory, block.lent_since = memory, processes.boot_clock() if SUPPORTED else 0.0
    if deadline is not None:
        block.deadline = checked_deadline(deadline)
    with block.entered(roomy) as queue:
        yield queue


def _runtime() -> Runtime:
    """The user's own where one is open, so that launches inside the block nest in it."""
    with _lock:
        runtime: Runtime = lifetime.current_runtime() or Runtime()
        return runtime


class _Abandoned(Exception):
    """The block raised, so its time says nothing."""


class _Block(Call):
    """A function that holds the device on its worker while the caller's block runs."""

    def __init__(self, rt: Runtime, name: str, priority: int) -> None:
        super().__init__(rt._engine, self._hold, None, (), {}, (), priority)
        self.name = name
        self._runtime = rt
        self._granted, self._left = threading.Event(), threading.Event()
        self._completed = False

    def _hold(self, _: Any) -> None:
        self._granted.set()
        self._left.wait()
        if not self._completed:
            raise _Abandoned

    @contextlib.contextmanager
    def entered(self, allowed: tuple[str, ...]) -> Iterator[Any]:
        engine, future = self.engine, JobFuture(self.engine, self)
        held, token = holding.device, _lexical.set(self)
        future.add_done_callback(lambda _: self._granted.set())
        try:
            self._runtime._submit_call(self, allowed)
            self._granted.wait()
            if future.done() or future.device is None:
                future.result()
            assert future.device is not None
            driver = engine.devices[future.device.id].driver
            engine.thread.outer, holding.device = self, future.device.id
            # Intel's runtime also works on the thread that waits for it.
            with cores.pinned(driver.pinned), users_turn(engine.devices[driver.device.id]):
                yield driver.queue
            self._completed = True
        finally:
            engine.thread.outer, holding.device = None, held
            _lexical.reset(token)
            self._left.set()
            if not self._completed and self.id and not future.cancel():
                future.exception()
        future.result()


def per_context(make: Callable[..., _T]) -> Callable[..., _T]:
    """Cache `make(context, *args)` for each context. The result may be called with a queue too.

    A program or buffer that is used in another context than its own hangs or crashes the driver.
    """
    made: dict[Any, _T] = {}
    lock = threading.RLock()

    @functools.wraps(make)
    def cached(queue_or_context: Any, /, *args: Any) -> _T:
        context = getattr(queue_or_context, "context", queue_or_context)
        with lock:
            if (context, *args) not in made:
                made[context, *args] = make(context, *args)
            return made[context, *args]

    return cached

"""The entry point of the library."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import numpy.typing as npt
from cachetools import LRUCache

from hetsched.broker.link import Link
from hetsched.broker.processes import GRANT_VARIABLE
from hetsched.broker.shared import SharedBroker
from hetsched.core.policy import Policy
from hetsched.core.values import Device
from hetsched.errors import ArgumentError, DeviceError, UsageError
from hetsched.execution.engine.engine import Engine
from hetsched.execution.engine.host import HostAccess
from hetsched.execution.functions.call import Call
from hetsched.execution.functions.continuation import Continuation
from hetsched.execution.functions.functions import name_of
from hetsched.execution.jobs.placement import Placement, checked_key, checked_priority
from hetsched.home import FileCache, Home, host_folder, write_atomically
from hetsched.kernel import branches
from hetsched.kernel.cache import cached_program
from hetsched.kernel.source import Source, load_source
from hetsched.memory.array import Array, array_of, new_array, zeros
from hetsched.memory.device import OpenDevice
from hetsched.opencl import discovery
from hetsched.opencl.driver import Driver
from hetsched.opencl.selectors import Selection
from hetsched.profiling.analyst import Analyst
from hetsched.runtime import lifetime
from hetsched.runtime.arguments import Signature
from hetsched.runtime.future import JobFuture, submitted
from hetsched.runtime.images import CHANNEL_ORDERS
from hetsched.runtime.program import Program

if TYPE_CHECKING:
    from hetsched.routines.loops import Loops
    from hetsched.routines.routine import Launcher
    from hetsched.routines.stencil import Stencil
    from hetsched.routines.stream import Stream
    from hetsched.runtime.mapping import Workers

_CACHED_PROGRAMS = 128


class Runtime:
    """Runs kernels and functions on whichever device gets all of the work done soonest.

    Args:
        devices: Selectors such as `"gpu,cpu@0-5"`. The default is `HETSCHED_DEVICES`, or all.
        policy: A built-in policy's name, `module:Class`, or a subclass of `Policy`.
        home: Where the history is kept. The default is `HETSCHED_HOME`, or the user's data folder.
        verify: Check each kernel's first result on each device against another device's.
        device_memory: The most bytes to use on each device. Implies `zero_copy=False`.
        zero_copy: Let CPU devices work directly on host memory.
        snapshot_bytes: Submitting blocks while copies of NumPy inputs take more than this.
        daemon: Join the daemon whenever one runs. Its policy then decides, and its devices
            are the default.
        split: Split a launch between devices whenever that is predicted to pay.
    """

    def __init__(
        self,
        devices: Selection = None,
        policy: str | type[Policy] = "throughput",
        home: Home = None,
        *,
        verify: bool = False,
        device_memory: int | None = None,
        zero_copy: bool = True,
        snapshot_bytes: int = 1 << 30,
        daemon: bool = True,
        split: bool = True,
    ) -> None:
        for name, value in (("device_memory", device_memory), ("snapshot_bytes", snapshot_bytes)):
            if value is not None and not (isinstance(value, int | np.integer) and value > 0):
                raise UsageError(f"{name} must be a number of bytes above zero, not {value!r}.")
        self._folder = host_folder(home)
        # Inside a grant, the device is this process's already.
        held = lifetime.held_device()
        granted = held is not None or bool(os.environ.get(GRANT_VARIABLE))
        link = Link(self._folder) if daemon and not granted else None
        with contextlib.ExitStack() as undo:
            if link is not None:
                undo.callback(link.close)
            drivers = self._open_drivers(devices, link, held)
            self._drivers, every = drivers, tuple(driver.device for driver in drivers)
            targets = [OpenDevice(driver, device_memory, zero_copy) for driver in drivers]
            in_place = [target.id for target in targets if target.in_place]
            broker = SharedBroker(every, policy, self._folder, in_place, link)
            undo.pop_all()
        self._all_devices = not (devices or os.environ.get("HETSCHED_DEVICES") or granted)
        self._verify, self._split = verify, bool(split)
        self._placement = Placement(every)
        self._programs: LRUCache[Source, Program] = LRUCache(_CACHED_PROGRAMS)
        self._reading = threading.Lock()
        self._workers: Workers | None = None
        engine = self._engine = Engine(targets, broker, snapshot_bytes)
        self._host = engine.host = HostAccess(engine)
        broker.resident = lambda: {d.id: d.used for d in targets if d.used}
        self._analyst = Analyst(engine, self._folder)
        engine.when_stopped.append(self._analyst.close)
        broker.start(engine.lock, lambda: engine.tell(broker.wake))
        lifetime.opened(engine, self)

    @property
    def devices(self) -> tuple[Device, ...]:
        """One that was full at the start joins them when it has room."""
        return tuple(driver.device for driver in self._drivers if driver.is_open)

    def _open_drivers(
        self, devices: Selection, link: Link | None, held: Device | None
    ) -> list[Driver]:
        if held is not None:
            drivers = discovery.open_drivers(devices or held, self._folder)
            if own := [driver for driver in drivers if driver.device.id == held.id]:
                return own
            raise UsageError(f"A Runtime made inside a lease has only its device, {held.id}.")
        if link and link.connection and not devices and not os.environ.get("HETSCHED_DEVICES"):
            # This process may see other devices, or have fixed its cores already.
            with contextlib.suppress(DeviceError, UsageError):
                return discovery.open_drivers(link.connection.welcome.selection, self._folder, True)
        return discovery.open_drivers(devices, self._folder, True)

    def program(
        self, source: str | os.PathLike[str] | Source, options: str | Sequence[str] = ""
    ) -> Program:
        """Read OpenCL C from text or a `Path`. Each device builds it at the first launch."""
        loaded = source if isinstance(source, Source) else load_source(source, options or "")
        self._check_open()
        with self._reading:
            if (program := self._programs.get(loaded)) is None:
                keys, cache = [d.device.key for d in self._drivers], self._folder / "builds"
                info = cached_program(
                    loaded, keys, lambda: self._branches(loaded), FileCache(cache)
                )
                program = Program(
                    self._analyst, self._placement, info, cache, self._verify, self._split
                )
                self._programs[loaded] = program
            return program

    def _branches(self, source: Source) -> tuple[branches.Taken, ...] | None:
        if not all(driver.is_open for driver in self._drivers):
            return None
        return branches.taken_by(source, (driver.kernel_names for driver in self._drivers))

    def loops(
        self,
        source: str | os.PathLike[str],
        options: str | Sequence[str] = "",
        *,
        function: str | None = None,
    ) -> "Loops":
        """A C99 function of affine loop nests, from text or a `Path`. Call it as C would."""
        from hetsched.routines.loops import Loops

        return Loops(self._for_routines(), load_source(source, options or ""), function)

    def stream(self) -> "Stream":
        """An empty pipeline, as in `rt.stream().map("x * x").reduce("a + b", 0)`."""
        from hetsched.routines.stream import Stream

        return Stream(self._for_routines())

    def stencil(
        self, formula: str | Sequence[str], boundary: str | Sequence[str] = "fixed"
    ) -> "Stencil":
        """A stencil such as `"u[i] = 0.5 * (u[i-1] + u[i+1])"`, or several in a row.

        `boundary` is `fixed`, `periodic`, `clamp` or `zero`, or a list with one for each axis.
        Call it as `stencil(u, steps=8)`.
        """
        from hetsched.routines.stencil import Stencil

        return Stencil(self._for_routines(), formula, boundary)

    def _for_routines(self) -> "Launcher":
        from hetsched.routines.routine import Launcher

        self._check_open()
        return Launcher(
            self._engine,
            self._placement,
            self._folder / "builds",
            self._analyst.profile,
            lambda info, args: Signature(self._host, info).bind(args),
            lambda task: submitted(self._engine, task),
        )

    def array(self, values: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> Array:
        """A managed copy of `values`."""
        return array_of(self._host, values, dtype)

    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike = np.float64) -> Array:
        """A managed array whose contents are undefined until something writes them."""
        return new_array(self._host, shape, dtype)

    def zeros(self, shape: int | Sequence[int], dtype: npt.DTypeLike = np.float64) -> Array:
        """A managed array of zeros."""
        return zeros(self._host, shape, dtype)

    def image(self, values: npt.ArrayLike, order: str | None = None) -> Array:
        """A managed copy of `values` for `image2d_t` and `image3d_t` arguments.

        The shape is `([depth,] height, width[, channels])`. `order` names the channels
        where they are not R, RG or RGBA.
        """
        if order is not None and str(order).upper() not in CHANNEL_ORDERS:
            raise ArgumentError(
                f"Unknown channel order {order!r}. Use one of {', '.join(CHANNEL_ORDERS)}."
            )
        array = self.array(values)
        array._channel_order = order and order.upper()
        return array

    def submit(
        self,
        fn: Callable[..., Any],
        /,
        *args: Any,
        device: Selection = None,
        priority: int = 0,
        size: float | None = None,
        key: object = None,
        cpu: Callable[..., Any] | None = None,
        readonly: Sequence[Array | np.ndarray] = (),
        **kwargs: Any,
    ) -> JobFuture:
        """Place `fn(queue, *args, **kwargs)` whole. The Future holds what it returns.

        Managed arrays arrive as `pyopencl.array.Array`s on the chosen device. `size` is the
        amount of work, by default the arrays' elements. If `cpu` is given, a CPU runs
        `cpu(*args, **kwargs)` instead, on NumPy arrays. Arrays count as written, and so
        belong to the job until it ends, unless they are listed in `readonly`.
        """
        kwargs |= {"device": device, "priority": priority, "size": size, "key": key, "cpu": cpu}
        return self._place(fn, args, None, readonly=readonly, **kwargs)

    def _place(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        earlier: JobFuture | None,
        /,
        *,
        device: Selection = None,
        priority: int = 0,
        size: float | None = None,
        key: object = None,
        cpu: Callable[..., Any] | None = None,
        readonly: Sequence[Array | np.ndarray] = (),
        **kwargs: Any,
    ) -> JobFuture:
        self._check_open()
        engine, kind = self._engine, Call if earlier is None else Continuation
        if isinstance(readonly, Array | np.ndarray):
            readonly = [readonly]
        task = kind(engine, fn, cpu, args, kwargs, readonly, checked_priority(priority))
        task.describe(size, "" if key is None else checked_key(key))
        if earlier is not None and isinstance(task, Continuation):
            task.follow(earlier._task, earlier._outcome)
        allowed = task.near_its_objects(self._placement.select(device))
        wants_host = (
            cpu is not None and device is None and self._all_devices and not task.foreign.objects
        )
        if wants_host and not any(d.kind == "cpu" for d in self._placement.devices):
            host = discovery.plain_cpu()
            engine.add_device(host)
            allowed += (host.id,)
        return self._submit_call(task, allowed)

    def map(
        self,
        fn: Callable[..., Any],
        /,
        *iterables: Iterable[Any],
        processes: bool = False,
        progress: bool = True,
        device: Selection = None,
        priority: int = 0,
    ) -> list[Any]:
        """Place `fn(queue, item)` for each item, and return the results in order.

        With `processes`, each device has a process of its own in which it is the only one. That
        suits libraries with a global context. The first failure cancels what has not started.
        """
        from hetsched.runtime import mapping

        self._check_open()
        if not iterables:
            raise ArgumentError("map needs a function and its items, as in rt.map(fn, images).")
        if not processes:
            submit = functools.partial(self.submit, fn, device=device, priority=priority)
            return mapping.gather(submit, iterables, name_of(fn) if progress else None)
        allowed = self._placement.select(device)
        with self._reading:
            if self._workers is None:
                self._workers = mapping.Workers(self._drivers)
                self._engine.when_stopped.append(self._workers.close)
        remote = self._workers.loaded(fn, allowed)

        def place(*args: Any) -> JobFuture:
            task = mapping.remote_call(self._engine, fn, remote, args, checked_priority(priority))
            return self._submit_call(task, allowed)

        return mapping.gather(place, iterables, name_of(fn) if progress else None)

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Wait for all jobs, and write a page that shows what ran where, and why."""
        from hetsched.history import subjects
        from hetsched.report import real_run
        from hetsched.report.account import Account

        engine, broker = self._engine, self._engine.broker
        if not engine.refusal and engine.thread.outer is None:
            engine.wait()
        if not (runs := list(broker.recent)):
            raise UsageError("No job has run yet, so there is nothing to report.")

        subject = subjects.of_runs(broker.recorder.session, runs, len(runs) == broker.recent.maxlen)
        shapes = broker.recorder.shapes({run.work.kernel for run in runs}, -1)
        try:
            write_atomically(Path(path), real_run.page(Account(subject, shapes)).encode())
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
        return Path(path)

    def __repr__(self) -> str:
        state = "closed" if self._engine.refusal else f"{len(self._engine.pending):,} jobs pending"
        devices = ", ".join(driver.device.id for driver in self._drivers)
        return f"<hetsched.Runtime on {devices}: {state}>"

    def _submit_call(self, task: Call, allowed: tuple[str, ...]) -> JobFuture:
        engine = self._engine
        self._placement.restrict(task, allowed)
        if shapes := engine.broker.read_history([task.work.kernel]):
            with engine.lock:
                engine.broker.restore(shapes)
        return submitted(engine, task)

    def pinned(self, device: Selection = None) -> contextlib.AbstractContextManager[None]:
        """Keep all jobs submitted in the block, by this thread or task, on one device."""
        return self._placement.pinned(device)

    def wait(self) -> None:
        """Wait for all that was submitted, then raise the first failure that nobody has read."""
        self._check_open()
        if self._engine.thread.outer is not None:
            return  # work inside a submitted function is done when its call returns
        self._engine.wait()
        if (failure := self._engine.take_unread()) is not None:
            raise failure

    def close(self) -> None:
        """Like `wait`; then flush the history and end the threads. Closing again does nothing."""
        if (failure := self._close()) is not None:
            raise failure

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._engine.interrupt()
        failure = self._close()
        if failure is not None and error is None:
            raise failure
        if failure is not None and error is not None:
            error.add_note(f"A job failed too: {type(failure).__name__}: {failure}")

    def _close(self) -> BaseException | None:
        if self._engine.thread.outer is not None:
            raise UsageError("A submitted function cannot close the runtime that is running it.")
        self._programs.clear()
        return lifetime.close(self._engine)

    def _check_open(self) -> None:
        if self._engine.refusal:
            raise UsageError(self._engine.refusal)

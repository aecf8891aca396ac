"""One device's context: memory, builds and launches. Failures come out as `DriverError`."""

import contextlib
import hashlib
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl

from hetsched.core.values import Device
from hetsched.errors import BuildError, DriverError
from hetsched.home import write_atomically
from hetsched.opencl import hardware, raw
from hetsched.opencl.identity import Facts
from hetsched.opencl.values import ImageLayout, Memory, Sampler, sampler_modes

MAX_CACHED_BINARIES = 512
_LONGEST_QUEUE = 256
_CACHES_ITS_OWN_BUILDS = ("pocl", "nvidia", "oclgrind")
_JOB_SPECIFIC = frozenset(
    getattr(cl.status_code, name)
    for name in dir(cl.status_code)
    if name.startswith(("INVALID_WORK", "INVALID_ARG", "INVALID_GLOBAL", "INVALID_IMAGE", "IMAGE_"))
    or name in ("INVALID_BUFFER_SIZE", "INVALID_KERNEL_NAME", "INVALID_KERNEL_ARGS")
)
_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
_START, _END = cl.profiling_info.START, cl.profiling_info.END
_yield_core: Callable[[], None] = getattr(os, "sched_yield", lambda: None)

Event = cl.Event


class Kernel:
    """A built kernel. Setting arguments is not thread-safe, so only a grant's holder may."""

    def __init__(self, handle: cl.Kernel, device: cl.Device, registers: int | None) -> None:
        self.handle = handle
        self.registers = registers
        """Per work-item, if the driver tells."""
        ask: Any = handle.get_work_group_info
        info = cl.kernel_work_group_info
        self.max_group: int = ask(info.WORK_GROUP_SIZE, device)
        self.local_bytes: int = ask(info.LOCAL_MEM_SIZE, device)
        self.required_group: tuple[int, ...] = tuple(ask(info.COMPILE_WORK_GROUP_SIZE, device))
        self.arity: int = handle.num_args


class Driver:
    """Everything done on one device goes through here."""

    def __init__(
        self, device: Device, facts: Facts, handle: cl.Device, in_place: bool, pinned: Sequence[int]
    ) -> None:
        self.device = device
        self.facts = facts
        self.in_place = in_place
        self.pinned = pinned
        """The cores to which threads that wait for this device must be confined, if any."""
        self._handle = handle
        self._samplers: dict[Sampler, cl.Sampler] = {}
        with self._checked("opening the device"):
            # On Intel's runtime a queue does not keep its context alive.
            self.context = cl.Context([handle])
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            self.queue = cl.CommandQueue(self.context, properties=profiling)
            # Copies have their own queue, so that they need not wait for a running kernel.
            self._copies = cl.CommandQueue(self.context)

    def start_threads(self) -> None:
        """Make a CPU runtime start its pool, with more work-groups than it has threads."""
        if self.device.vendor == "pocl":
            return
        with self._checked("starting the device"):
            source = "kernel void k(global int *a) { for (int i = 0; i < 99; i++) atomic_inc(a); }"
            kernel = cl.Kernel(raw.build_program(self.context, source, b""), "k")
            kernel.set_arg(0, counter := cl.Buffer(self.context, cl.mem_flags.READ_WRITE, 4))
            cl.enqueue_nd_range_kernel(self.queue, kernel, (4096,), (1,)).wait()
            counter.release()

    def gpu_figures(self) -> dict[str, Any]:
        with self._checked("reading its properties"):
            return hardware.gpu_figures(self._handle)

    def vector_bytes(self) -> int:
        with self._checked("reading its properties"):
            return 4 * int(self._handle.native_vector_width_float)

    # Memory. Every copy blocks: a pending copy's event waits in its destructor, with the GIL.

    def wrap(self, host: np.ndarray) -> Memory:
        """A buffer that is this very host memory. Only for `in_place` devices."""
        try:
            return cl.Buffer(self.context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
        except cl.Error as error:
            raise self._error("making a buffer", error) from error

    def allocate(self, nbytes: int, layout: ImageLayout | None) -> Memory:
        flags = cl.mem_flags.READ_WRITE
        with self._checked(f"allocating {nbytes:,} bytes"):
            if layout is None:
                return cl.Buffer(self.context, flags, nbytes)
            order = getattr(cl.channel_order, layout.order)
            format = cl.ImageFormat(order, getattr(cl.channel_type, layout.type))
            return cl.create_image(self.context, flags, format, layout.shape)

    def upload(self, memory: Memory, host: np.ndarray, layout: ImageLayout | None) -> None:
        self._copy("copying to the device", memory, host, layout)

    def download(self, host: np.ndarray, memory: Memory, layout: ImageLayout | None) -> None:
        self._copy("copying from the device", host, memory, layout)

    def download_part(self, host: np.ndarray, memory: Memory, offset: int) -> None:
        self._copy("copying from the device", host, memory, None, src_offset=offset)

    def _copy(
        self, doing: str, to: Any, source: Any, layout: ImageLayout | None, **at: Any
    ) -> None:
        if layout is not None:
            at = {"origin": (0,) * len(layout.shape), "region": layout.shape}
        with self._checked(doing):
            cl.enqueue_copy(self._copies, to, source, is_blocking=True, **at)

    def sampler(self, sampler: Sampler) -> cl.Sampler:
        if sampler not in self._samplers:
            with self._checked("making a sampler"):
                made = cl.Sampler(self.context, sampler.normalized_coords, *sampler_modes(sampler))
            self._samplers[sampler] = made
        return self._samplers[sampler]

    def as_array(self, memory: Memory | None, like: np.ndarray) -> Any:
        """`memory` as a `pyopencl.array.Array` of the same shape and dtype as `like`."""
        from pyopencl.array import Array

        data: Any = memory
        return Array(self.queue, like.shape, like.dtype, data=data)

    # Programs

    def build(
        self, text: str, options: Sequence[str], names: Sequence[str], cache: Path
    ) -> dict[str, Kernel]:
        """Compile, or load an earlier binary from `cache`. Return those of `names` that exist."""
        words = [*options, *shlex.split(os.environ.get("PYOPENCL_BUILD_OPTIONS", ""))]
        verbose = (
            self.device.vendor == "nvidia" and "cl_nv_compiler_options" in self._handle.extensions
        )
        words += ["-cl-nv-verbose"] * verbose
        # Drivers disagree on quoting, so a definition that needs it goes into the text.
        spaced = [w for w in words if w.startswith("-D") and any(c in w for c in " \t\"'\\")]
        text = "".join(f"#define {w[2:].replace('=', ' ', 1)}\n" for w in spaced) + text
        flags = " ".join(w for w in words if w not in spaced and " " not in w).encode()
        digest = hashlib.sha256(f"{self.device.key}\0{flags!r}\0{text}".encode()).hexdigest()
        cacheable = self.device.vendor not in _CACHES_ITS_OWN_BUILDS and "#include" not in text
        with self._checked("building"):
            program = self._load(cache / digest, flags) if cacheable else None
            if program is None:
                try:
                    program = raw.build_program(self.context, text, flags)
                except raw.CompileFailure as failure:
                    raise BuildError(str(failure)) from None
                if cacheable:
                    _store(cache / digest, program.get_info(cl.program_info.BINARIES)[0])
            built = program.get_info(cl.program_info.KERNEL_NAMES).split(";")
            log = program.get_build_info(self._handle, cl.program_build_info.LOG) if verbose else ""
            registers = hardware.registers_in(log)
            return {
                n: Kernel(cl.Kernel(program, n), self._handle, registers.get(n))
                for n in names
                if n in built
            }

    def _load(self, path: Path, flags: bytes) -> Any:
        with contextlib.suppress(OSError, cl.Error, raw.CompileFailure):
            data = path.read_bytes()
            # A damaged binary could crash the driver.
            if hashlib.sha256(data[32:]).digest() == data[:32]:
                return raw.build_program(self.context, data[32:], flags)
        return None

    # Launches

    def launch(
        self,
        kernel: Kernel,
        args: Sequence[Any],
        global_size: tuple[int, ...],
        local_size: tuple[int, ...] | None,
        offset: tuple[int, ...] | None,
    ) -> Event:
        """Start a kernel. Scalars are given as bytes. If this fails, nothing has run."""
        handle = kernel.handle
        try:
            for position, arg in enumerate(args):
                if type(arg) is bytes:
                    raw.set_arg_bytes(handle, position, arg)
                else:
                    handle.set_arg(position, arg)
            return cl.enqueue_nd_range_kernel(self.queue, handle, global_size, local_size, offset)
        except cl.Error as error:
            raise self._error("launching the kernel", error) from error

    def watch(self, event: Event, patience: float) -> float | None:
        """Like `wait`, but without sleeping. None if the kernel has not ended well in time."""
        deadline = perf_counter() + patience
        try:
            self.queue.flush()
            while (status := raw.event_status(event, _STATUS)) > 0:
                if perf_counter() > deadline:
                    return None
                _yield_core()
        except cl.Error:
            return None
        return None if status else _duration(event)

    def wait(self, event: Event) -> float:
        """Wait for a kernel. Return its seconds by the device's clock, or 0 if it has none."""
        try:
            event.wait()
        except cl.Error as error:
            # It may still be running, on host memory that is about to be freed.
            with contextlib.suppress(cl.Error):
                self.queue.finish()
            raise self._error("running the kernel", error) from error
        return _duration(event)

    def wait_for_all(self, events: Sequence[Event], times: list[float]) -> None:
        """Add each kernel's seconds to `times`, up to the first that failed."""
        with contextlib.suppress(cl.Error):
            cl.wait_for_events(events)
            return times.extend(map(_duration, events))
        for event in events:
            times.append(self.wait(event))

    def finish(self) -> None:
        with self._checked("finishing the queue"):
            self.queue.finish()

    @contextlib.contextmanager
    def _checked(self, doing: str) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            raise self._error(doing, error) from error

    def _error(self, doing: str, error: cl.Error) -> DriverError:
        code = (
            getattr(error, "code", None)
            if error.args and not isinstance(error.args[0], str)
            else None
        )
        message = f"{self.device.id} failed while {doing}: {error}"
        return DriverError(message, self.device.id, job_specific=code in _JOB_SPECIFIC)


class Series:
    """Launches in a row, and their time together. It keeps the queue from growing without end."""

    def __init__(self, driver: Driver) -> None:
        self.started = False
        self._driver, self._seconds = driver, 0.0
        self._events: list[Event] = []

    def launch(
        self,
        kernel: Kernel,
        args: Sequence[Any],
        global_size: tuple[int, ...],
        local_size: tuple[int, ...] | None,
    ) -> Event:
        if len(self._events) >= _LONGEST_QUEUE:
            self.wait()
        self._events.append(self._driver.launch(kernel, args, global_size, local_size, None))
        self.started = True
        return self._events[-1]

    def wait(self) -> float:
        events, self._events = self._events, []
        self._seconds += sum(map(self._driver.wait, reversed(events)))
        return self._seconds


def _duration(event: Any) -> float:
    try:
        nanoseconds: int = event.get_profiling_info(_END) - event.get_profiling_info(_START)
    except cl.Error:
        return 0.0
    return 1e-9 * nanoseconds


def _store(path: Path, binary: bytes) -> None:
    with contextlib.suppress(OSError):
        write_atomically(path, hashlib.sha256(binary).digest() + binary)
        cached = sorted(path.parent.iterdir(), key=lambda file: file.stat().st_mtime)
        for old in cached[:-MAX_CACHED_BINARIES]:
            old.unlink()

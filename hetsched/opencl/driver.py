"""One device's context: memory, builds and launches. Failures come out as `DriverError`."""

import contextlib
import math
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl

from hetsched.core.values import Device
from hetsched.errors import BuildError, DriverError
from hetsched.home import FileCache
from hetsched.opencl import cores, hardware, preludes, raw
from hetsched.opencl.identity import Facts
from hetsched.opencl.libraries import CACHING_VENDORS
from hetsched.opencl.probe import Verdict
from hetsched.opencl.values import ImageLayout, Memory, Sampler, sampler_modes

_LONGEST_QUEUE = 256
"""Launches of a series between waits. Drivers slow down when thousands are queued."""
_READS_A_FILE = re.compile(r"#\s*(include|import|embed)|__has_include")
_COUNTING = "kernel void k(global int *a) { for (int i = 0; i < 99; i++) atomic_inc(a); }"
_JOB_SPECIFIC = frozenset(
    getattr(cl.status_code, name)
    for name in dir(cl.status_code)
    if name.startswith(("INVALID_WORK", "INVALID_ARG", "INVALID_GLOBAL", "INVALID_IMAGE", "IMAGE_"))
    or name in ("INVALID_BUFFER_SIZE", "INVALID_KERNEL_NAME", "INVALID_KERNEL_ARGS")
)
_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
_START, _END = cl.profiling_info.START, cl.profiling_info.END
_set_arg_bytes, _event_status = raw.set_arg_bytes, raw.event_status
_moment: Any = cl.Event.get_profiling_info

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
        self.local_sizes: dict[int, int] = {}
        """Of the `local` arguments, as last set."""


class Driver:
    """Everything done on one device goes through here."""

    def __init__(
        self,
        device: Device,
        facts: Facts,
        handle: cl.Device,
        pinned: Sequence[int],
        opening: Callable[[], contextlib.AbstractContextManager[Verdict]],
    ) -> None:
        self.device = device
        self.facts = facts
        self.pinned = pinned
        """The cores to which threads that wait for this device must be confined, if any."""
        self.is_open = self.in_place = False
        self.max_group = facts.max_group
        """The most that any kernel is given."""
        self.errors: dict[str, float] = {}
        """Of its `native_` and `half_` functions."""
        self._handle, self._opening = handle, opening
        self._samplers: dict[Sampler, cl.Sampler] = {}
        self._counting: cl.Kernel | None = None
        self._checking = threading.Lock()

    def open(self) -> None:
        """Make its context and queues, unless they are there."""
        with self._opening() as verdict, self._checked("opening the device"):
            if self.is_open:
                return
            if verdict.problem:
                raise DriverError(verdict.problem, self.device.id)
            self.in_place, self.timer_scale = verdict.in_place, verdict.timer_scale
            self.errors = verdict.errors
            self.max_group = verdict.max_group or self.max_group
            # Intel's runtime starts its threads at first use.
            with cores.new_threads() as threads:
                # On Intel's runtime a queue does not keep its context alive.
                self.context = cl.Context([self._handle])
                profiling = cl.command_queue_properties.PROFILING_ENABLE
                self.queue = cl.CommandQueue(self.context, properties=profiling)
                # Copies overlap kernels only from other queues. Blocking ones have a fourth, so
                # that they do not stand behind a download that waits for a kernel.
                self._uploads, self._downloads, self._copies = (
                    cl.CommandQueue(self.context, properties=profiling) for _ in range(3)
                )
                if self.pinned and self.device.vendor != "pocl":
                    self._count(4096)  # more work-groups than it has threads
            for thread in threads:
                cores.pin_runtime_thread(self.pinned, thread)
            self.is_open = True

    def works(self) -> bool:
        """Whether a small kernel runs now, which tells a job's faults from the device's."""
        try:
            self.open()
            with self._checked("running a test kernel"):
                return self._count(1) == 99
        except (DriverError, raw.CompileFailure):
            return False

    def _count(self, items: int) -> int:
        with self._checking:
            if self._counting is None:
                self._counting = cl.Kernel(raw.build_program(self.context, _COUNTING, b""), "k")
            count, queue = np.zeros(1, np.int32), cl.CommandQueue(self.context)
            counter = cl.Buffer(self.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=count)
            self._counting.set_arg(0, counter)
            cl.enqueue_nd_range_kernel(queue, self._counting, (items,), (1,)).wait()
            cl.enqueue_copy(queue, count, counter)
            return int(count[0])

    def gpu_figures(self) -> dict[str, Any]:
        with self._checked("reading its properties"):
            return hardware.gpu_figures(self._handle)

    def vector_bytes(self) -> int:
        with self._checked("reading its properties"):
            return 4 * int(self._handle.native_vector_width_float)

    # Memory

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
        self._copy(self._copies, memory, host, layout, is_blocking=True)

    def download(self, host: np.ndarray, memory: Memory, layout: ImageLayout | None) -> None:
        self._copy(self._copies, host, memory, layout, is_blocking=True)

    def download_part(
        self,
        host: np.ndarray,
        memory: Any,
        layout: ImageLayout | None,
        offset: int,
        after: Event | None,
    ) -> None:
        if after is not None:
            # If that failed, its job has said so, and the bytes are marked as unusable.
            with contextlib.suppress(DriverError):
                self.wait(after)
        if layout is None:
            self._copy(self._copies, host, memory, None, is_blocking=True, src_offset=offset)
            return
        with self._checked("copying from the device"):
            whole = np.empty(math.prod(layout.shape) * memory.element_size, np.uint8)
        self.download(whole, memory, layout)
        host[:] = whole[offset : offset + host.nbytes]

    # Keep the event of a copy that has been started until it has ended: it holds the host memory,
    # and its destructor would wait with the interpreter's lock held.

    def start_upload(
        self, memory: Memory, host: np.ndarray, layout: ImageLayout | None, offset: int
    ) -> Event:
        # Host memory that a CPU device works on in place may be written by the kernels before it.
        queue = self.queue if self.in_place else self._uploads
        at = {} if layout else {"dst_offset": offset}
        return self._copy(queue, memory, host, layout, is_blocking=False, **at)

    def start_download(
        self,
        host: np.ndarray,
        memory: Memory,
        layout: ImageLayout | None,
        after: Event,
        offset: int,
    ) -> Event:
        self.flush()
        at = {} if layout else {"src_offset": offset}
        return self._copy(
            self._downloads, host, memory, layout, is_blocking=False, wait_for=[after], **at
        )

    def start_copy(
        self,
        to: Memory,
        to_offset: int,
        source: Memory,
        offset: int,
        nbytes: int,
        after: list[Event],
    ) -> Event:
        """In order with the kernels."""
        at = {"dst_offset": to_offset, "src_offset": offset, "byte_count": nbytes}
        return self._copy(self.queue, to, source, None, wait_for=after, **at)

    def _copy(
        self, queue: cl.CommandQueue, to: Any, source: Any, layout: ImageLayout | None, **how: Any
    ) -> Event:
        if layout is not None:
            how |= {"origin": (0,) * len(layout.shape), "region": layout.shape}
        try:
            event: Event = cl.enqueue_copy(queue, to, source, **how)
        except cl.Error as error:
            direction = "from" if isinstance(to, np.ndarray) else "to"
            raise self._error(f"copying {direction} the device", error) from error
        with contextlib.suppress(cl.Error):  # waiting flushes too
            queue.flush()
        return event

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

    def like(self, value: Any, buffer: Memory) -> Any:
        """A PyOpenCL array or buffer laid out as `value` is, over another buffer."""
        if isinstance(value, Memory):
            return buffer
        layout = {"offset": value.offset, "strides": value.strides}
        return type(value)(self.queue, value.shape, value.dtype, data=buffer, **layout)

    def copy_between_contexts(self, to: Any, source: Any, after: Iterable[Event]) -> None:
        host = np.empty(source.size, np.uint8)
        with self._checked("copying from another context"):
            for event in after:
                event.wait()
            cl.enqueue_copy(cl.CommandQueue(source.context), host, source)
            cl.enqueue_copy(cl.CommandQueue(to.context), to, host)

    # Programs

    def build(
        self,
        text: str,
        options: Sequence[str],
        names: Sequence[str],
        cache: Path,
        peers: Iterable["Driver"] = (),
    ) -> dict[str, Kernel]:
        """Compile, or load an earlier binary from `cache`. Return those of `names` that exist.

        It is built to be as accurate as on any of `peers`.
        """
        precise = preludes.precise_forms(self.errors, (d.errors for d in (self, *peers)))
        text = preludes.with_prelude(text, self.device.vendor, precise)
        verbose = (
            self.device.vendor == "nvidia" and "cl_nv_compiler_options" in self._handle.extensions
        )
        with self._checked("building"):
            program = self._program(text, [*options, *["-cl-nv-verbose"] * verbose], cache)
            built = set(program.get_info(cl.program_info.KERNEL_NAMES).split(";"))
            log = program.get_build_info(self._handle, cl.program_build_info.LOG) if verbose else ""
            registers = hardware.registers_in(log)
            return {
                n: Kernel(cl.Kernel(program, n), self._handle, registers.get(n))
                for n in names
                if n in built
            }

    def kernel_names(self, text: str, options: Sequence[str]) -> list[str]:
        with self._checked("building"):
            names: str = self._program(text, options, None).get_info(cl.program_info.KERNEL_NAMES)
            return names.split(";")

    def _program(self, text: str, options: Sequence[str], cache: Path | None) -> Any:
        # Drivers disagree on quoting, so a definition that needs it goes into the text.
        quoted = [w for w in options if w.startswith("-D") and re.search(r"""[\s"'\\]""", w)]
        text = "".join(f"#define {w[2:].replace('=', ' ', 1)}\n" for w in quoted) + text
        # The headers are in the text already, so a folder whose name needs quoting is left out.
        words = [w for w in options if w not in quoted and not re.match(r"-I.*\s", w)]
        flags = os.fsencode(" ".join(words))
        key = f"{self.device.key}\0{flags!r}\0{text}"
        own_cache = self.device.vendor in CACHING_VENDORS
        files = (
            None if cache is None or own_cache or _READS_A_FILE.search(text) else FileCache(cache)
        )
        if files and (binary := files.get(key)):
            with contextlib.suppress(cl.Error, raw.CompileFailure):  # the source decides, then
                return raw.build_program(self.context, binary, flags)
        try:
            program = raw.build_program(self.context, text, flags)
        except raw.CompileFailure as failure:
            raise BuildError(self._rejected_options(words) + str(failure)) from None
        if files:
            files.put(key, program.get_info(cl.program_info.BINARIES)[0])
        return program

    def _rejected_options(self, words: Sequence[str]) -> str:
        """Drivers need not say which option they reject, or that they do, so each is tried."""
        bad = []
        for word in (word for word in words if not word.startswith(("-D", "-I"))):
            try:
                raw.build_program(self.context, _COUNTING, os.fsencode(word))
            except raw.CompileFailure:
                bad.append(word)
        advice = "Leave it out, or keep the program to the devices that know it."
        return f"Its compiler rejects the build option {' '.join(bad)}. {advice}\n" if bad else ""

    # Launches

    def launch(
        self,
        kernel: Kernel,
        args: Sequence[Any],
        global_size: tuple[int, ...],
        local_size: tuple[int, ...] | None,
        offset: tuple[int, ...] | None,
        after: Sequence[Event] | None = None,
    ) -> Event:
        """Start a kernel. Scalars are given as bytes. If this fails, nothing has run."""
        handle: Any = kernel.handle
        try:
            for position, arg in enumerate(args):
                if type(arg) is bytes:
                    _set_arg_bytes(handle, position, arg)
                elif type(arg) is not cl.LocalMemory:
                    handle.set_arg(position, arg)
                elif kernel.local_sizes.get(position) != arg.size:
                    # PyOpenCL finds this kind of argument by catching C++ exceptions.
                    handle.set_arg(position, arg)
                    kernel.local_sizes[position] = arg.size
            return cl.enqueue_nd_range_kernel(
                self.queue, handle, global_size, local_size, offset, after
            )
        except cl.Error as error:
            raise self._error("launching the kernel", error) from error

    def flush(self) -> None:
        try:
            self.queue.flush()
        except cl.Error:
            return  # waiting flushes too, and reports what is wrong

    @staticmethod
    def status(event: Event) -> int:
        """Above zero while the command is to end, and below zero if it has failed."""
        try:
            return _event_status(event, _STATUS)
        except cl.Error as error:
            return raw.status_of(error) or -1

    def failure(self, status: int) -> DriverError:
        name = raw.status_name(status)
        return DriverError(
            f"{self.device.id} failed while running the kernel: {name}", self.device.id
        )

    def wait(self, event: Event) -> None:
        try:
            event.wait()
        except cl.Error as error:
            raise self._error("running the kernel", error) from error

    def duration(self, event: Any, since: Any = None) -> float:
        """Of a command that has ended, or of all from `since` on; 0 if the clock cannot tell."""
        try:
            nanoseconds: int = _moment(event, _END) - _moment(since or event, _START)
        except cl.Error:
            return 0.0
        return 1e-9 * self.timer_scale * nanoseconds

    def durations(self, events: Iterable[Any]) -> list[float]:
        """Of the commands up to the first that has not ended well."""
        found, scale = [], 1e-9 * self.timer_scale
        for event in events:
            try:
                if _event_status(event, _STATUS):
                    break
                found.append(scale * (_moment(event, _END) - _moment(event, _START)))
            except cl.Error:
                if self.status(event):
                    break
                found.append(0.0)
        return found

    def finish(self) -> None:
        with self._checked("finishing the queue"):
            for queue in (self._uploads, self.queue, self._downloads):
                queue.finish()
                # In Mesa 22.3, that does not wait for commands that have been flushed already.
                if self.device.vendor == "rusticl":
                    cl.enqueue_marker(queue).wait()

    @contextlib.contextmanager
    def _checked(self, doing: str) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            raise self._error(doing, error) from error

    def _error(self, doing: str, error: cl.Error) -> DriverError:
        message = f"{self.device.id} failed while {doing}: {error}"
        return DriverError(
            message, self.device.id, job_specific=raw.status_of(error) in _JOB_SPECIFIC
        )


class Series:
    """Launches in a row, and their time with the gaps. It keeps the queue from growing long."""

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
        after: Sequence[Event] | None = None,
        offset: tuple[int, ...] | None = None,
    ) -> Event:
        if len(self._events) >= _LONGEST_QUEUE:
            self.wait()
        if not self._events:
            self._began = perf_counter()
        after = None if self.started else after
        self._events.append(
            self._driver.launch(kernel, args, global_size, local_size, offset, after)
        )
        self.started = True
        return self._events[-1]

    def wait(self) -> float:
        events, self._events = self._events, []
        for event in reversed(events):
            self._driver.wait(event)
        if events and self._driver.timer_scale:
            self._seconds += self._driver.duration(events[-1], events[0])
        elif events:
            self._seconds += perf_counter() - self._began
        return self._seconds

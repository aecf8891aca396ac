"""The checks of `hetsched doctor` on one device, which a child process makes one by one."""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Literal

import msgspec
import numpy as np
import pyopencl as cl

from hetsched.opencl import probe, raw
from hetsched.opencl.identity import Facts
from hetsched.opencl.timers import timer_scale

NAMES = ("context", "build", "copies", "result", "timer", "identity")
REINSTALL = "Update or reinstall its driver, or leave it out with HETSCHED_DEVICES."

_ITEMS = 1 << 20
"""Enough for a copy's time to show the bandwidth, and little for a device that is nearly full."""
_GROUP = 16
_SOURCE = f"""
kernel void check(global float *y, global const float *x, global int *groups) {{
    local float tile[{_GROUP}];
    tile[get_local_id(0)] = x[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    y[get_global_id(0)] = exp(tile[{_GROUP - 1} - get_local_id(0)]) / 3;
    if (!get_local_id(0)) atomic_inc(groups);
}}"""
_FREE_IT = (
    "It is probably full or in use: see who holds it, with nvidia-smi or rocm-smi. hetsched takes "
    "it back by itself once it is free."
)


class Check(msgspec.Struct):
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str = ""


class _Checks:
    """Each method needs those before it in `NAMES` to have passed."""

    def __init__(self, device: cl.Device, facts: Facts) -> None:
        self._device, self._facts = device, facts
        self._x = np.random.default_rng(0).random(_ITEMS, np.float32)

    def context(self) -> Check:
        self._context = cl.Context([self._device])
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self._queue = cl.CommandQueue(self._context, properties=profiling)
        doubles = "with" if self._facts.doubles else "without"
        return Check("context", "ok", f"{self._facts.memory / 2**30:.1f} GiB, {doubles} doubles")

    def build(self) -> Check:
        began = perf_counter()
        self._kernel = cl.Kernel(raw.build_program(self._context, _SOURCE, b""), "check")
        return Check("build", "ok", f"{perf_counter() - began:.2f} s")

    def copies(self) -> Check:
        sizes, back = (self._x.nbytes, self._x.nbytes, 4), np.zeros_like(self._x)
        self._buffers = [cl.Buffer(self._context, cl.mem_flags.READ_WRITE, n) for n in sizes]
        up = self._rate(lambda: cl.enqueue_copy(self._queue, self._buffers[1], self._x))
        down = self._rate(lambda: cl.enqueue_copy(self._queue, back, self._buffers[1]))
        if not np.array_equal(back, self._x):
            return Check("copies", "failed", "what was copied there came back changed", REINSTALL)
        return Check("copies", "ok", f"{up:.1f} GB/s to it, {down:.1f} GB/s from it")

    def result(self) -> Check:
        y, groups = np.zeros_like(self._x), np.zeros(1, np.int32)
        cl.enqueue_copy(self._queue, self._buffers[0], y)
        cl.enqueue_copy(self._queue, self._buffers[2], groups)
        for position, buffer in enumerate(self._buffers):
            self._kernel.set_arg(position, buffer)
        self._launch(_ITEMS).wait()
        cl.enqueue_copy(self._queue, y, self._buffers[0])
        cl.enqueue_copy(self._queue, groups, self._buffers[2])
        expected = np.exp(self._x.reshape(-1, _GROUP)[:, ::-1].ravel()) / 3
        if not np.allclose(y, expected, rtol=1e-5) or groups[0] != _ITEMS // _GROUP:
            return Check("result", "failed", "a kernel gave a wrong answer", REINSTALL)
        return Check("result", "ok", "local memory, a barrier, exp and an atomic agree with NumPy")

    def timer(self) -> Check:
        self._launch(_GROUP).wait()  # PoCL compiles again for a small grid
        scale = timer_scale(lambda: self._launch(_GROUP))
        if scale == 1.0:
            return Check("timer", "ok", "agrees with the host's clock")
        if scale:
            detail = f"its times must be multiplied by {scale:.3g}"
            return Check("timer", "warning", detail, "hetsched does that; your own code must too.")
        fix = "hetsched uses the host's clock, which is coarser for short kernels."
        return Check("timer", "warning", "it reads zero, or runs backwards", fix)

    def identity(self) -> Check:
        facts = self._facts
        if facts.kind == "cpu":
            return Check("identity", "ok", "known by its cores")
        if known := [f"bus {facts.address}"] * bool(facts.address) + [facts.uuid] * bool(
            facts.uuid
        ):
            return Check("identity", "ok", ", ".join(known))
        fix = (
            "Equal cards are told apart by their order. Give all processes the same visible cards."
        )
        return Check("identity", "warning", "its driver gives no bus address or UUID", fix)

    def _launch(self, items: int) -> cl.Event:
        return cl.enqueue_nd_range_kernel(self._queue, self._kernel, (items,), (_GROUP,))

    def _rate(self, copy: Callable[[], object]) -> float:
        copy()  # the first also maps the pages
        began = perf_counter()
        copy()
        return self._x.nbytes / (perf_counter() - began) / 1e9


@functools.cache
def _checks_of(key: str) -> _Checks | None:
    found = probe.find(key)
    return found and _Checks(*found)


def check(key: str, name: str) -> Check:
    try:
        if (checks := _checks_of(key)) is None:
            return Check(name, "failed", "a fresh process does not see it", REINSTALL)
        result: Check = getattr(checks, name)()
    except (cl.Error, raw.CompileFailure) as error:
        detail = " ".join(str(error).split())[:400]
        return Check(name, "failed", detail, _FREE_IT if raw.may_pass(error) else REINSTALL)
    return result

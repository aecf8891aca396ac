"""Helpers shared by the tests."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import traceback
from pathlib import Path
from unittest import mock

import pytest

import hetsched
from hetsched.core.jobs import Job
from hetsched.core.values import Cost, Demand, Device, Option, Prediction, Work

KERNELS = """
kernel void saxpy(global float *y, global float *x, float a) {
    y[get_global_id(0)] += a * x[get_global_id(0)];
}
kernel void mix_in(global uint *y, global uint *x, uint c) {
    int i = get_global_id(0);
    y[i] = y[i] * 3 + x[i] + c;
}
kernel void copy(global uint *y, global uint *x) { y[get_global_id(0)] = x[get_global_id(0)]; }
kernel void bump(global uint *y) { y[get_global_id(0)] += 1; }
kernel void spin(global uint *y, global const uint *rounds) {
    uint h = y[0];
    for (uint i = 0; i < rounds[0]; i++) h = (h ^ (h >> 15)) * 2246822519u + 1;
    y[0] = h;
    y[1] += 1;
}
"""
PATIENCE = 60
"""Seconds after which a wait counts as a hang."""


def python(code, *args, env=None, check=True):
    """Run a script in a fresh process, which can import this module."""
    result = subprocess.run(
        python_command(code, *args),
        env={**os.environ, "PYTHONPATH": os.path.dirname(__file__), **(env or {})},  # noqa: PTH120
        capture_output=True,
        text=True,
        timeout=2.5 * PATIENCE,
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def python_command(code, *args):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]


def cli(*args, env=None, status=0):
    result = python("from hetsched.cli import main; main()", *args, env=env, check=False)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


@contextlib.contextmanager
def blocked(rt, *arrays, devices=None):
    """Hold devices, by default all, for the length of the block. The first also holds `arrays`."""
    gate, entered = threading.Event(), threading.Semaphore(0)

    def hold(queue, *_):
        entered.release()
        assert gate.wait(PATIENCE)

    try:
        for i, device in enumerate(devices or rt.devices):
            rt.submit(hold, *(() if i else arrays), device=device)
            assert entered.acquire(timeout=PATIENCE)
        yield
    finally:
        gate.set()


class _ValidatingLock:
    """Every event of an engine happens under its lock, so this validates as that is let go."""

    def __init__(self, engine, faults):
        from hetsched.execution.engine.validation import validate

        self.validate = validate
        self.engine, self.faults, self.lock, self.depth = engine, faults, threading.RLock(), 0

    def __enter__(self):
        self.lock.acquire()
        self.depth += 1

    def __exit__(self, error, *_):
        try:
            # Validating takes time in proportion to the backlog.
            if self.depth == 1 and error is None and len(self.engine.pending) < 200:
                self.validate(self.engine)
        except AssertionError as fault:
            self.faults.append(fault)
        finally:
            self.depth -= 1
            self.lock.release()


@contextlib.contextmanager
def validated():
    """Engines made in the block are validated after every event."""
    # Here, since the core's tests need no PyOpenCL.
    from hetsched.execution.engine.dispatcher import Dispatcher
    from hetsched.execution.jobs.context import Context

    faults, make, abandon = [], Context.__init__, Dispatcher._abandon

    def make_validating(engine, *args):
        make(engine, *args)
        engine.lock = _ValidatingLock(engine, faults)

    def abandon_for_a_policy(engine, error):
        """The engine outlives a policy's bugs, which would hide its own."""
        raiser = traceback.extract_tb(error.__traceback__)[-1].filename
        if raiser.startswith(hetsched.__path__[0]) and not isinstance(
            error, hetsched.HetschedError
        ):
            faults.append(error)
        return abandon(engine, error)

    with (
        mock.patch.object(Context, "__init__", make_validating),
        mock.patch.object(Dispatcher, "_abandon", abandon_for_a_policy),
    ):
        yield
    if faults:
        raise faults[0]


def device(id, kind="cpu", resources=None, model=""):
    return Device(id, id, kind, frozenset(resources or [id]), id, model)


class TableJob(Job):
    """A job whose time on each device is written in its work's label."""

    def __init__(self, id, times, priority=0):
        super().__init__(id, priority)
        self.times = times

    def demand(self):
        label = repr(sorted(self.times.items()))
        TablePricer.times[label] = self.times
        return Demand(Work(label, "job", 1, label=label), tuple(map(Option, self.times)))


class TablePricer:
    """Knows the time of every `TableJob` exactly."""

    times = {}  # noqa: RUF012
    revision = 0

    def price(self, work, device, option):
        seconds = self.times[work.label][device.id]
        prediction = Prediction(seconds, seconds, seconds, "table")
        return Cost(option, seconds, prediction, 10**9, 10**9)


def tool(*names):
    """The path of a program that a test drives. Only CI insists on having it."""
    for name in names:
        if path := shutil.which(name):
            return path
    assert not os.environ.get("REQUIRE_TOOLS"), f"{names[0]} is not installed"
    pytest.skip(f"{names[0]} is not installed")


def wheel_loader():
    """The OpenCL loader in PyOpenCL's wheel, which is there whatever the system has."""
    folder = Path(importlib.util.find_spec("pyopencl").origin).parent
    return next(
        path
        for libs in (".libs", "../pyopencl.libs")
        for path in (folder / libs).glob("libOpenCL*")
    )


def c_program(source, folder, loader=None):
    """Compile an OpenCL host program."""
    loader, program = loader or wheel_loader(), Path(folder, Path(source).stem)
    flags = ["-std=gnu11", "-Wall", "-Werror", loader, f"-Wl,-rpath,{loader.parent}"]
    subprocess.run([tool("cc"), source, "-o", program, *flags], check=True)
    return program

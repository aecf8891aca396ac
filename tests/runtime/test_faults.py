"""A failure at each driver call and each database call of a launch, in turn."""

import gc
import itertools
import sqlite3
import warnings
from contextlib import closing, suppress

import numpy as np
import pyopencl as cl
import pytest
from support import KERNELS, PATIENCE

import hetsched
from hetsched.errors import DriverError, HistoryError
from hetsched.history.store import Store
from hetsched.opencl import raw
from hetsched.opencl.driver import Driver


class Fuse:
    """Blows at the nth call of anything that it wraps."""

    def __init__(self, error):
        self.error, self.calls, self.at = error, itertools.count(), None

    def arm(self, at):
        self.calls, self.at, self.blown = itertools.count(), at, False

    def check(self):
        if next(self.calls) == self.at:
            self.blown = True
            raise self.error()

    def wrap(self, function):
        return lambda *args, **kwargs: (self.check(), function(*args, **kwargs))[1]


def out_of_resources():
    return cl.RuntimeError(cl._cl._ErrorRecord("injected", cl.status_code.OUT_OF_RESOURCES, ""))


def two_launches(rt):
    """Returns the result, or raises."""
    prog, y = rt.program(KERNELS), np.ones(64, np.uint32)
    a = rt.array(np.full(64, 2, np.uint32))
    prog.mix_in((64,), None, a, y, 1)
    prog.mix_in((64,), None, y, a, 1).result(PATIENCE)
    return int(y[0]), int(a.get()[0])


@pytest.mark.parametrize("zero_copy", [True, False])
def test_each_driver_call_fails_in_turn(open_runtime, monkeypatch, zero_copy):
    fuse = Fuse(out_of_resources)
    for owner, names in (
        (cl, ["Buffer", "Kernel", "enqueue_copy", "enqueue_nd_range_kernel"]),
        (raw, ["build_program", "set_arg_bytes"]),
        (cl.Event, ["wait", "get_profiling_info"]),
        (cl._cl.Kernel, ["set_arg"]),
    ):
        for name in names:
            monkeypatch.setattr(owner, name, fuse.wrap(getattr(owner, name)))
    outcomes = []
    for at in itertools.count():
        fuse.arm(at)
        with open_runtime(zero_copy=zero_copy) as rt:
            try:
                assert two_launches(rt) == (12, 8)
                outcomes.append("right")
            except hetsched.HetschedError as error:
                assert "injected" in str(error)
                outcomes.append("error")
            blown, fuse.at = fuse.blown, None
            assert two_launches(rt) == (12, 8)
        gc.collect()
        assert [station.used for station in rt._engine.stations.values()] == [0, 0]
        if not blown:
            break
    assert 0 < outcomes.count("error") < outcomes.count("right") / 3


def test_each_database_call_fails_in_turn(open_runtime, home, monkeypatch):
    def disk_error():
        error = sqlite3.OperationalError("disk I/O error")
        error.sqlite_errorname = "SQLITE_IOERR"
        return error

    fuse, connect = Fuse(disk_error), sqlite3.connect
    methods = {name: fuse.wrap(getattr(sqlite3.Connection, name)) for name in ("execute", "commit")}
    faulty = type("Faulty", (sqlite3.Connection,), methods)
    monkeypatch.setattr(
        sqlite3, "connect", fuse.wrap(lambda *a, **k: connect(*a, factory=faulty, **k))
    )
    for at in itertools.count():  # making the tables
        Store(home).path.unlink(missing_ok=True)
        fuse.arm(at)
        with suppress(HistoryError):
            Store(home).add([])
        blown, fuse.at = fuse.blown, None
        assert Store(home).add([]) == 0
        if not blown:
            break
    empty = Store(home).path.read_bytes()
    for at in itertools.count():
        Store(home).path.write_bytes(empty)
        fuse.arm(at)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with open_runtime() as rt:
                y = np.zeros(4, np.uint32)
                rt.program(KERNELS).bump((4,), None, y, device=rt.devices[0])
        assert y[0] == 1 and len(caught) <= 1
        blown, fuse.at = fuse.blown, None
        history = Store(home)
        runs = [run for session in history.sessions() for run in history.runs(session)]
        assert len(runs) == sum(shape.runs for shape in history.shapes()) and (runs or caught)
        with closing(connect(history.path)) as db:
            assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        if not blown:
            break
    assert at > 20


def test_a_device_that_keeps_failing_is_set_aside(open_runtime, drivers, monkeypatch):
    rt = open_runtime(zero_copy=False)
    bump, a = rt.program(KERNELS).bump, rt.zeros(4, np.uint32)
    bad, good = rt.devices
    bump((4,), None, a, device=bad).result()

    def broken(*args):
        raise DriverError("the device fell off the bus", bad.id)

    monkeypatch.setattr(drivers[0], "launch", broken)
    with pytest.warns(hetsched.HetschedWarning, match="takes no more jobs"):
        for _ in range(3):
            with pytest.raises(hetsched.DeviceError, match="fell off the bus"):
                bump((4,), None, np.zeros(4, np.uint32), device=bad).result()
        job = bump((4,), None, a)
        assert a.get()[0] == 2
        rt.close()
    assert job.device == good and "set aside" in job.reason


def test_memory_reported_short_at_launch_is_freed_by_eviction(open_runtime, monkeypatch):
    rt, launch = open_runtime(zero_copy=False), Driver.launch
    first, bump = rt.devices[0], rt.program(KERNELS).bump
    station = rt._engine.stations[first.id]

    def tight(self, *args):
        if station.used > 5000:
            raise DriverError("MEM_OBJECT_ALLOCATION_FAILURE", first.id)
        return launch(self, *args)

    monkeypatch.setattr(Driver, "launch", tight)
    arrays = [rt.zeros(1000, np.uint32) for _ in range(3)]
    for a in arrays * 2:
        bump((1000,), None, a, device=first)
    assert [a.get()[0] for a in arrays] == [2, 2, 2]

"""A failure at each database call of a launch in turn, and memory that is reported short late."""

import itertools
import sqlite3
import warnings
from contextlib import closing, suppress

import numpy as np
from support import KERNELS

from hetsched.errors import DriverError, HistoryError
from hetsched.history.store import Store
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
        with warnings.catch_warnings(record=True, action="always") as caught:
            warnings.simplefilter("ignore", ResourceWarning)  # from other tests' garbage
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


def test_memory_reported_short_at_launch_is_freed_by_eviction(open_runtime, monkeypatch):
    rt, launch = open_runtime(zero_copy=False), Driver.launch
    first, bump = rt.devices[0], rt.program(KERNELS).bump
    target = rt._engine.devices[first.id]

    def tight(self, *args):
        if target.used > 5000:
            raise DriverError("MEM_OBJECT_ALLOCATION_FAILURE", first.id)
        return launch(self, *args)

    monkeypatch.setattr(Driver, "launch", tight)
    arrays = [rt.zeros(1000, np.uint32) for _ in range(3)]
    for a in arrays * 2:
        bump((1000,), None, a, device=first)
    assert [a.get()[0] for a in arrays] == [2, 2, 2]

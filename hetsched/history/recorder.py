"""A runtime's use of the history: written in batches from a thread, and never fatal."""

import contextlib
import io
import itertools
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from time import perf_counter
from typing import TypeVar

import msgspec

from hetsched.core.records import Run
from hetsched.core.values import Device
from hetsched.errors import HetschedError, HetschedWarning, HistoryError
from hetsched.history.exchange import import_history, write_batches
from hetsched.history.records import Batch, Session, Shape, Sketched
from hetsched.history.store import CorruptHistoryError, LockedHistoryError, Store
from hetsched.history.tunings import Trial
from hetsched.home import write_atomically

FLUSH_SECONDS = 1.0
FLUSH_RUNS = 4096
MAX_UNWRITTEN_RUNS = 50_000
"""While the file cannot be written, older runs than these are forgotten."""
READ_TIMEOUT = 0.5
WRITE_TIMEOUT = 2.0
_SPILL_PATTERN = "unwritten-*.jsonl"

_T = TypeVar("_T")


class Recorder:
    def __init__(self, folder: Path, session: Session) -> None:
        self._folder = folder
        self.session = session
        self._reader = Store(folder, READ_TIMEOUT)
        self._writer = Store(folder, WRITE_TIMEOUT)
        self._runs: deque[Run] = deque(maxlen=MAX_UNWRITTEN_RUNS)
        self._sketches: deque[Sketched] = deque(maxlen=MAX_UNWRITTEN_RUNS)
        self._warned = False
        self._locked = False
        self._closing = False
        self._flushed_at = perf_counter()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hetsched-history", daemon=True)
        self._thread.start()

    def shapes(self, kernels: Iterable[str] | None, latest: int) -> list[Shape]:
        return self._guarded(lambda: self._reader.shapes(kernels, latest)) or []

    def sketches(self, kernels: Iterable[str]) -> list[Sketched]:
        return self._guarded(lambda: self._reader.sketches(kernels)) or []

    def trials(self, kernels: Iterable[str]) -> list[Trial]:
        return self._guarded(lambda: self._reader.trials(kernels)) or []

    def measured_sketches(self, device: str, latest: int) -> list[tuple[Sketched, float]]:
        return self._guarded(lambda: self._reader.measured_sketches(device, latest)) or []

    def record_sketch(self, sketched: Sketched) -> None:
        self._sketches.append(sketched)

    def copies(self) -> dict[str, list[tuple[int, float]]]:
        return self._guarded(self._reader.copies) or {}

    def add_device(self, device: Device) -> None:
        devices = tuple(dict.fromkeys((*self.session.devices, device)))
        self.session = msgspec.structs.replace(self.session, devices=devices)

    def note_in_place(self, id: str) -> None:
        in_place = tuple({*self.session.in_place, id})
        self.session = msgspec.structs.replace(self.session, in_place=in_place)

    def record(self, *runs: Run) -> None:
        self._runs += runs
        if len(self._runs) - len(runs) < FLUSH_RUNS <= len(self._runs):
            self._wake.set()

    def hurry(self) -> float:
        """Has what waits written now. Returns how many seconds ago the last such write began."""
        self._wake.set()
        return perf_counter() - self._flushed_at

    def close(self) -> None:
        """Write what is left. If the file is locked, leave it beside for the next writer."""
        self._closing = True
        self._wake.set()
        self._thread.join()
        if self._runs and self._locked:
            text = io.BytesIO()
            write_batches(text, [(self.session, self._runs)])
            with contextlib.suppress(OSError):
                name = _SPILL_PATTERN.replace("*", self.session.uuid)
                write_atomically(self._folder / name, text.getvalue())

    def _run(self) -> None:
        while True:
            self._wake.wait(FLUSH_SECONDS)
            self._wake.clear()
            closing, began = self._closing, perf_counter()
            self._flush()
            self._flushed_at = began
            if closing:
                return

    def _flush(self) -> None:
        runs = list(itertools.starmap(self._runs.popleft, [()] * len(self._runs)))
        if not runs and not self._sketches:
            return
        counted = [self._sketches.popleft() for _ in range(len(self._sketches))]
        batches = [Batch(self.session, runs)] if runs else []
        if self._guarded(lambda: self._writer.add(batches, counted)) is None:
            room = MAX_UNWRITTEN_RUNS - len(self._runs)
            self._runs.extendleft(runs[: -room - 1 : -1])
        else:
            collect_unwritten(self._writer)

    def _guarded(self, action: Callable[[], _T]) -> _T | None:
        try:
            try:
                return action()
            except CorruptHistoryError as error:
                if aside := self._writer.set_aside_if_corrupt():
                    self._warn(f"{error} It is now {aside.name}, and a new history was started.")
                return action()
        except HistoryError as error:
            self._locked = isinstance(error, LockedHistoryError)
            self._warn(f"{error} Launches go on without it.")
            return None

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            # Even where warnings are errors, the history must not fail a launch.
            with contextlib.suppress(HetschedWarning):
                warnings.warn(message, HetschedWarning, stacklevel=2)


def collect_unwritten(store: Store) -> None:
    """Take in the runs of processes that ended while the file was locked."""
    for path in store.path.parent.glob(_SPILL_PATTERN):
        with contextlib.suppress(HetschedError, OSError):
            import_history(store, path)
            path.unlink()

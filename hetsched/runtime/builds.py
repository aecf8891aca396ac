"""One program's builds: started at its first launch, each on its device's own thread."""

import threading
from collections.abc import Iterable
from pathlib import Path
from time import perf_counter

from hetsched.errors import BuildError, DriverError, HetschedError
from hetsched.kernel.source import Source
from hetsched.opencl.driver import Kernel
from hetsched.runtime.engine import Engine
from hetsched.runtime.station import Station
from hetsched.runtime.tasks import Task

_ATTEMPTS = 2


class Builds:
    def __init__(self, engine: Engine, source: Source, names: Iterable[str], cache: Path) -> None:
        self._engine = engine
        self._source, self._names = source, list(names)
        self.cache = cache
        self._ended: dict[str, threading.Event] = {}
        self.results: dict[str, dict[str, Kernel] | HetschedError] = {}
        self.unreported_seconds: dict[str, float] = {}
        """Each build's time, until the first job to use it takes it."""
        self.waiting: dict[Task, None] = {}
        """Tasks that could have more devices once a build ends."""

    def start(self, ids: Iterable[str]) -> None:
        with self._engine.lock:
            for id in ids:
                if id not in self._ended and self._engine.stations[id].driver.is_open:
                    self._ended[id] = threading.Event()
                    self._engine.builders[id].post(self._build, self._engine.stations[id])

    def wait(self, id: str) -> dict[str, Kernel] | HetschedError:
        self.start([id])
        self._ended[id].wait()
        return self.results[id]

    def failure(self, ids: Iterable[str]) -> BuildError | None:
        """The compilers' logs, if each of these devices rejected the source."""
        logs: dict[str, list[str]] = {}
        for id in ids:
            if not isinstance(result := self.results.get(id), BuildError):
                return None
            logs.setdefault(str(result), []).append(id)
        reports = [f"On {' and '.join(ids)}:\n{log}" for log, ids in logs.items()]
        return BuildError("The program does not compile. " + "\n".join(reports)) if logs else None

    def _build(self, station: Station) -> None:
        began = perf_counter()
        result = self._compile(station)
        engine = self._engine
        with engine.lock:
            self.results[station.id] = result
            self.unreported_seconds[station.id] = perf_counter() - began
            self._ended[station.id].set()
            waiting, self.waiting = self.waiting, {}
            engine.tell(engine.broker.refresh, waiting)

    def _compile(self, station: Station) -> dict[str, Kernel] | HetschedError:
        source = self._source
        failure: HetschedError = BuildError("the runtime was closed first")
        for _ in range(0 if self._engine.refusal else _ATTEMPTS):
            try:
                return station.driver.build(
                    source.for_driver(), source.options, self._names, self.cache
                )
            except BuildError as error:
                return error.with_traceback(None)
            except Exception as error:
                failure = DriverError(str(error), station.id)
        return failure

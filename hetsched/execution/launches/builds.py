"""One program's builds: started at its first launch, each on its device's own thread."""

import threading
from collections.abc import Iterable
from pathlib import Path
from time import perf_counter

from hetsched.errors import BuildError, DriverError, HetschedError
from hetsched.execution.jobs.context import Context
from hetsched.execution.jobs.tasks import Task
from hetsched.kernel.source import Source
from hetsched.memory.device import OpenDevice
from hetsched.opencl.driver import Kernel

_ATTEMPTS = 3


class Builds:
    def __init__(self, context: Context, source: Source, names: Iterable[str], cache: Path) -> None:
        self._context = context
        self._source, self._names = source, list(names)
        self.cache = cache
        self._ended: dict[str, threading.Event] = {}
        self.results: dict[str, dict[str, Kernel] | HetschedError] = {}
        self.unreported_seconds: dict[str, float] = {}
        """Each build's time, until the first job to use it takes it."""
        self.waiting: dict[Task, None] = {}
        """Tasks that could have more devices once a build ends."""

    def start(self, ids: Iterable[str]) -> None:
        with self._context.lock:
            for id in ids:
                if id not in self._ended and self._context.devices[id].driver.is_open:
                    # In this order Ctrl-C may have a build asked for twice, but loses none.
                    ended = threading.Event()
                    self._context.builders[id].post(self._build, self._context.devices[id], ended)
                    self._ended[id] = ended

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

    def _build(self, target: OpenDevice, ended: threading.Event) -> None:
        if target.id in self.results:
            return ended.set()
        began = perf_counter()
        result = self._compile(target)
        context = self._context
        with context.lock:
            self.results[target.id] = result
            self.unreported_seconds[target.id] = perf_counter() - began
            ended.set()
            waiting, self.waiting = self.waiting, {}
            context.tell(context.broker.refresh, waiting)

    def _compile(self, target: OpenDevice) -> dict[str, Kernel] | HetschedError:
        source = self._source
        failure: HetschedError = BuildError("the runtime was closed first")
        for _ in range(0 if self._context.refusal else _ATTEMPTS):
            try:
                return target.driver.build(
                    source.for_driver(),
                    source.options,
                    self._names,
                    self.cache,
                    (t.driver for t in target.peers),
                )
            except BuildError as error:
                failure = error.with_traceback(None)
                # PoCL fails without a diagnostic when processes fill its cache at the same time.
                if "error" in str(error).lower():
                    break
            except Exception as error:
                failure = DriverError(str(error), target.id)
        return failure

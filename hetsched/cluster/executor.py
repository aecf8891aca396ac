"""The caller's side: submitting, and resolving each Future exactly once."""

import atexit
import concurrent.futures
import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from hetsched.cluster.dispatcher import Dispatcher
from hetsched.cluster.jobs import ClusterFuture, ClusterJob
from hetsched.cluster.plugin import make_plugin
from hetsched.cluster.programs import ClusterProgram
from hetsched.cluster.remote import FunctionCall
from hetsched.core.policies import find_policy
from hetsched.core.policy import Policy
from hetsched.core.values import Work
from hetsched.errors import ArgumentError, DeviceError, HetschedWarning, UsageError
from hetsched.execution.functions.functions import map_arrays, work_of
from hetsched.execution.jobs.placement import checked_key, checked_priority
from hetsched.execution.jobs.worker import Worker
from hetsched.kernel.source import load_source

_PATROL_SECONDS = 0.5


class Executor(concurrent.futures.Executor):
    """Runs each job on the worker, and there the device, that gets all of the work done soonest.

    Args:
        client: Your `distributed.Client`. It stays yours to close.
        policy: As for `Runtime`.
        wait_seconds: How long a job waits while the cluster has no usable worker, before it fails.
    """

    def __init__(
        self, client: Any, policy: str | type[Policy] = "throughput", *, wait_seconds: float = 30.0
    ) -> None:
        try:
            import distributed
        except ImportError:
            raise UsageError(
                "A cluster needs Dask. Install it with: pip install 'hetsched[cluster]'"
            ) from None
        if (
            not isinstance(client, distributed.Client)
            or client.asynchronous
            or client.status != "running"
        ):
            raise UsageError(
                "Executor needs an open distributed.Client that is not asynchronous, not "
                f"{client!r:.80}."
            )
        if not isinstance(wait_seconds, int | float) or not wait_seconds >= 0:
            raise UsageError(
                f"wait_seconds must be a number of at least zero, not {wait_seconds!r}."
            )
        self._client, self._futures = client, (ClusterFuture, distributed.Future)
        self._lock = threading.Lock()
        self._pending: dict[ClusterJob, None] = {}
        self._closed = False
        self._deliveries: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._dispatcher = Dispatcher(
            client, _without_watts(find_policy(policy, [])), wait_seconds, self._resolve, self._warn
        )
        client.register_plugin(make_plugin())
        client.sync(self._dispatcher.start)
        self._thread = threading.Thread(target=self._deliver, name="hetsched-cluster", daemon=True)
        try:
            while not self._deliveries.empty():
                self._deliveries.get()()
        except BaseException:
            self._post(self._dispatcher.stop)
            raise
        self._callbacks = Worker("cluster-callbacks")
        self._thread.start()
        atexit.register(self.shutdown)

    def submit(  # type: ignore[override]
        self,
        fn: Callable[..., Any],
        /,
        *args: Any,
        priority: int = 0,
        size: float | None = None,
        key: object = None,
        **kwargs: Any,
    ) -> ClusterFuture:
        """Run `fn(queue, *args, **kwargs)` on a worker. The Future holds what it returns.

        The function gets copies. An argument may be a Future of this executor or of Dask.
        `priority`, `size` and `key` are as for `Runtime.submit`.
        """
        if not callable(fn):
            raise ArgumentError(f"submit needs a function, not {fn!r:.60}.")
        arrays: list[np.ndarray] = []
        map_arrays((args, kwargs), lambda array: arrays.append(array) or array)  # type: ignore[func-returns-value]
        label = "" if key is None else checked_key(key)
        # The elements of data on the cluster are not known here, so sizes count bytes.
        own = work_of(
            fn, [*args, *kwargs.values()], 0, sum(a.nbytes for a in arrays), size, label, "cluster"
        )

        def describe(others: Sequence[int]) -> Work:
            nbytes = own.nbytes + sum(others)
            return own._replace(
                nbytes=nbytes, items=own.items if size is not None else max(nbytes / 4, 1.0)
            )

        return self._submit(own.name, FunctionCall(fn, args, kwargs), describe, priority)

    def program(
        self, source: str | os.PathLike[str], options: str | Sequence[str] = ""
    ) -> ClusterProgram:
        """As `Runtime.program`, but a launch leaves its arrays alone and returns new ones."""
        return ClusterProgram(load_source(source, options or ""), self._submit)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._closed, pending = True, list(self._pending)
        for job in pending if cancel_futures else ():
            job.future.cancel()
        self._deliveries.put(lambda: None)
        if wait and threading.current_thread() not in (self._thread, self._callbacks.thread):
            self._thread.join()

    def _submit(
        self, name: str, call: object, describe: Callable[[Sequence[int]], Work], priority: int
    ) -> ClusterFuture:
        job = ClusterJob(name, call, describe, checked_priority(priority), self._futures)
        job.future._callbacks = self._callbacks
        with self._lock:
            if self._closed:
                raise _Closed("The executor has been shut down, and takes no more jobs.")
            self._pending[job] = None
        job.future._when_cancelled = lambda: self._cancelled(job)
        self._post(self._dispatcher.submit, job)
        return job.future

    def _post(self, action: Callable[..., None], *args: object) -> None:
        with contextlib.suppress(
            RuntimeError, AttributeError
        ):  # closed: `_deliver` sees to the jobs
            self._client.loop.add_callback(action, *args)

    def _cancelled(self, job: ClusterJob) -> None:
        self._post(self._dispatcher.cancel, job)
        self._resolve(job, None, None)

    def _resolve(self, job: ClusterJob, value: Any, error: BaseException | None) -> None:
        def deliver() -> None:
            with self._lock:
                if self._pending.pop(job, True):
                    return
            job.end(value, error)

        self._deliveries.put(deliver)

    def _warn(self, message: str) -> None:
        self._deliveries.put(lambda: warnings.warn(message, HetschedWarning, stacklevel=3))

    def _deliver(self) -> None:
        while self._pending or not self._closed:
            try:
                with contextlib.suppress(HetschedWarning):  # one that a filter has made an error
                    self._deliveries.get(timeout=_PATROL_SECONDS)()
            except Empty:
                if self._client.status in ("closing", "closed"):
                    with self._lock:
                        self._closed, pending = True, list(self._pending)
                    for job in pending:
                        self._resolve(
                            job,
                            None,
                            DeviceError(f"The Dask client was closed before {job.name} had ended."),
                        )
        self._post(self._dispatcher.stop)
        self._callbacks.stop()
        atexit.unregister(self.shutdown)


class _Closed(UsageError, RuntimeError):
    """The standard executors raise `RuntimeError` here."""


def _without_watts(policy: type[Policy]) -> type[Policy]:
    if policy.needs_watts:
        raise UsageError("A cluster does not know its devices' watts. Choose another policy.")
    return policy

"""A job on the client's side, and its arguments as they travel."""

import io
import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from hetsched.core.jobs import Job
from hetsched.core.values import Demand, Work
from hetsched.errors import ArgumentError
from hetsched.execution.jobs.worker import Worker
from hetsched.opencl.values import LocalMemory


class Datum(NamedTuple):
    """An argument that is on the cluster already."""

    nbytes: int
    holders: set[str]


class ClusterFuture(Future[Any]):
    """It may be an argument of later jobs, which then use its result where that lies.

    `worker` and `reason` are set when the job is sent, `device_id` and `seconds` when it ends.
    """

    worker: str | None = None
    """Its address in Dask."""
    device_id: str | None = None
    seconds: float | None = None
    reason: str | None = None
    _remote: Any = None
    """Dask's future, which keeps the result on the worker."""
    _datum: Datum
    _when_cancelled: Callable[[], None] | None = None
    _callbacks: Worker

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Callbacks have a thread of their own, so one may submit a job and wait for it."""
        if self.done():
            super().add_done_callback(fn)
        else:
            super().add_done_callback(lambda future: self._callbacks.post(fn, future))

    def cancel(self) -> bool:
        if (cancelled := super().cancel()) and (tell := self._when_cancelled) is not None:
            tell()
        return cancelled


class ClusterJob(Job):
    def __init__(
        self,
        name: str,
        call: object,
        describe: Callable[[Sequence[int]], Work],
        priority: int,
        futures: tuple[type, ...],
    ) -> None:
        """`describe` is given the bytes of each of `inputs`, once those are known."""
        super().__init__(0, priority)
        self.name, self.describe, self.future = name, describe, ClusterFuture()
        self.inputs: list[Any] = []
        """The futures, ours or Dask's, among its arguments."""
        self.payload = self._packed(call, futures)
        self.data: list[Datum] = []
        self.asks: Callable[[ClusterJob], Demand] | None = None
        self.deaths = 0
        self.since = 0.0
        """When it became ready."""
        self._lock, self._begun = threading.Lock(), False

    def begin(self) -> bool:
        """Whether it may run. From then on it cannot be cancelled."""
        with self._lock:
            if not self._begun:
                self._begun = True
                self.future.set_running_or_notify_cancel()
        return self.future.running()

    def end(self, value: Any, error: BaseException | None) -> None:
        self.future._when_cancelled = None
        if self.begin() and error is None:
            self.future.set_result(value)
        elif self.begin():
            self.future.set_exception(error)

    def demand(self) -> Demand | None:
        assert self.asks is not None
        return self.asks(self)

    def _packed(self, call: object, futures: tuple[type, ...]) -> bytes:
        """Pickling it now is the snapshot, and keeps the user's code off Dask's scheduler."""
        import cloudpickle

        inputs = self.inputs

        class Packer(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: object) -> int | None:
                if not isinstance(value, futures):
                    return None
                if not any(value is known for known in inputs):
                    inputs.append(value)
                return next(i for i, known in enumerate(inputs) if value is known)

            def reducer_override(self, value: object) -> Any:
                if isinstance(value, LocalMemory):
                    return _local_memory, (value.size,)
                return super().reducer_override(value)

        try:
            Packer(packed := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(call)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise ArgumentError(
                f"{self.name} or one of its arguments cannot be sent to a worker: {error}. Pass "
                "NumPy arrays and plain values, and make OpenCL objects from the queue."
            ) from None
        return packed.getvalue()


def _local_memory(size: int) -> LocalMemory:
    return LocalMemory(size)


def unpacked(payload: bytes, inputs: Sequence[Any]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, position: int) -> Any:
            return inputs[position]

    return Unpacker(io.BytesIO(payload)).load()

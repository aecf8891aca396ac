"""The quick way for tiny launches: the caller runs them itself, on a decision already made.

Ordering, scheduling and a change of thread cost many times what such a kernel does.
So when the scheduler has placed a tiny launch, the same decision stands for the next
launches like it, for as long as nothing else is pending and their data is in place.
They are recorded like any other. Anything unusual takes the ordinary way.
"""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from hetsched.core.jobs import Grant
from hetsched.core.records import Run, Use
from hetsched.core.values import Work
from hetsched.errors import DriverError
from hetsched.kernel.types import Pointer
from hetsched.opencl.values import LocalMemory
from hetsched.runtime.arguments import Signature
from hetsched.runtime.array import Array
from hetsched.runtime.convoy import UNREAD_BEFORE, Convoy
from hetsched.runtime.future import JobFuture
from hetsched.runtime.grid import Grid
from hetsched.runtime.launch import TINY_SECONDS, WATCH_SECONDS, Launch
from hetsched.runtime.tasks import Task

LAUNCHES_PER_DECISION = 128
PATIENCE_SECONDS = 2e-3
"""How long a launch waits for a few pending jobs to end, so that it can go the quick way."""
_RENEWAL_TRIES = 4
_Ordinary = Callable[[Grid, Sequence[Any]], Launch]
_new = tuple.__new__  # skips a named tuple's argument parsing


class Express:
    """One standing decision, for one kernel and grid."""

    def __init__(
        self, launch: Launch, grant: Grant, signature: Signature, analysis: object
    ) -> None:
        assert grant.device is not None
        self._analysis = analysis
        self.selected = launch.allowed
        self._engine = launch.engine
        self._signature = signature
        self._grid = launch.grid
        self._work = launch.work
        self._left = LAUNCHES_PER_DECISION
        self._renewal_tries = _RENEWAL_TRIES
        self._grant = grant
        self._left_out = launch.left_out
        self._station = station = launch.engine.stations[grant.device.id]
        self.device = station.id
        self._replica_key = (station, None)
        self._kernel = launch.grid.fitting[station.id]
        self._local_size = launch.grid.local_sizes[station.id]
        self._predicted = grant.costs[station.id].prediction.seconds
        self._local_bytes = launch.bound.local_bytes
        self._allowed = tuple(grant.costs)

    @staticmethod
    def suits(signature: Signature) -> bool:
        """Whether a kernel with this signature can go the quick way: no images or samplers."""
        params = [entry[1] for entry in signature.memory] + [p for _, p in signature.special]
        return all(isinstance(param.type, Pointer) for param in params)

    def launch(self, args: Sequence[Any], ordinary: _Ordinary) -> JobFuture | None:
        """Run the launch, or return None if it must take the ordinary way."""
        engine, signature = self._engine, self._signature
        if len(args) != signature.arity:
            return None
        values = list(args)
        for i, pack in signature.packers:
            values[i] = pack(args[i])
        work = self._work_for(args) if signature.steered else self._work
        if work is None or (signature.special and not self._same_local_memory(args)):
            return None
        adopted: list[Task] = []
        try:
            with engine.lock:
                return self._launch_if_free(values, work, args, ordinary, adopted)
        except KeyboardInterrupt:
            self._station.driver.finish()
            for task in adopted:
                engine.interrupt(task)
            raise

    def _launch_if_free(
        self,
        values: list[Any],
        work: Work,
        args: Sequence[Any],
        ordinary: _Ordinary,
        adopted: list[Task],
    ) -> JobFuture | None:
        engine, grid, station = self._engine, self._grid, self._station
        self._left -= 1
        stands = self._left >= 0 and self.device not in engine.set_aside
        convoy = engine.convoy
        if convoy is None or convoy.station is not station or engine.refusal or not stands:
            convoy = None
            idle = engine.is_idle(PATIENCE_SECONDS)
            if not idle or not stands:
                # Until it is renewed, a lapsed decision keeps launches from piling up.
                self._renewal_tries -= 1
                if not (idle and grid.was_tiny and self._renewal_tries > 0):
                    grid.express = None
                return None
        if not engine.broker.may_use(self.device):
            # The convoy's grant is to be released before the next is asked for.
            engine.is_idle(PATIENCE_SECONDS)
            return None
        if (uses := self._resident(values, work, args)) is None:
            return None
        start = perf_counter()
        try:
            event = station.driver.launch(
                self._kernel, values, grid.global_size, self._local_size, grid.offset
            )
        except DriverError:
            grid.express = None
            return None
        future = JobFuture._started(engine, work.name, self._grant, self._left_out, start)
        future._launch = (
            self._analysis,
            grid,
            work,
            tuple([v for v in values if type(v) is bytes]),
        )
        engine.unread_launches += 1
        if convoy is None and engine.unread_launches > UNREAD_BEFORE:
            adopted.append(convoy := Convoy(engine, station, work))
            engine.adopt(convoy)
            engine.convoy = convoy if convoy.failure is None else None
        if convoy is not None:
            for i, param, _ in self._signature.memory:
                convoy.hold(args[i], param.written)
            convoy.members.append((future, event, engine.next_id(), work, uses, self._record))
        elif (seconds := station.driver.watch(event, WATCH_SECONDS)) is None:
            adopted.append(ordinary(grid, args).already_started(station, event, start))
            return engine.adopt(adopted[0])
        else:
            self._record(future, engine.next_id(), work, uses, start, perf_counter(), seconds)
            future._state = "FINISHED"
        return future

    def _resident(
        self, values: list[Any], work: Work, args: Sequence[Any]
    ) -> tuple[Use, ...] | None:
        """Put the arrays' buffers in `values` and mark them written, if all are on the device."""
        nbytes, uses, written = 0, [], []
        for i, param, passed in self._signature.memory:
            array = args[i]
            if type(array) is not Array or array.dtype not in passed:
                return None
            storage, region = array._storage, array._region
            replica = region.replicas.get(self._replica_key)
            if replica is None or not replica.valid or storage.spoiled.ranges:
                return None
            if region is not storage.whole and _shares_storage(array, args):
                return None
            values[i] = replica.memory
            nbytes += array.nbytes
            uses.append(_new(Use, (region.id, array.nbytes, param.written)))
            if param.written:
                written.append((storage, region, replica))
        if nbytes != work.nbytes:
            return None
        for storage, region, replica in written:
            storage.written_on_device(region, replica)
        return tuple(uses)

    def _record(
        self,
        future: JobFuture,
        id: int,
        work: Work,
        uses: tuple[Use, ...],
        start: float,
        end: float,
        seconds: float,
    ) -> None:
        broker = self._engine.broker
        if not 0.0 < seconds <= end - start + 1e-4:
            seconds = 0.0
        future._end(end, seconds or end - start)
        moments = (start - broker.epoch, start - broker.epoch, end - broker.epoch)
        fields = (seconds, 0.0, 0.0, 0, self._predicted, 0, (), uses, self._allowed, "")
        run = _new(Run, (id, work, self._station.device.key, "", *moments, *fields))
        if 0.0 < seconds < TINY_SECONDS:
            broker.record(run, self.device)
        else:
            broker.learn(run, self.device)
            self._left -= LAUNCHES_PER_DECISION // 4

    def _work_for(self, args: Sequence[Any]) -> Work | None:
        """This launch's work, unless its loops are longer than those that the decision was for."""
        work = self._work
        trips, scalars = self._signature.steering(args)
        if trips == work.trips and scalars == work.scalars:
            return work
        if any(abs(new) > 2 * abs(old) for new, old in zip(trips, work.trips, strict=True)):
            return None
        return work._replace(trips=trips, scalars=scalars)

    def _same_local_memory(self, args: Sequence[Any]) -> bool:
        given = [args[i] for i, _ in self._signature.special]
        if not all(isinstance(value, LocalMemory) and value.size for value in given):
            return False
        return bool(sum(value.size for value in given) == self._local_bytes)


def _shares_storage(array: Array, args: Sequence[Any]) -> bool:
    return sum(type(arg) is Array and arg._storage is array._storage for arg in args) > 1

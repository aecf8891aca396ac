"""Arguments that are on the cluster already: scattered data, and earlier results."""

import asyncio
import concurrent.futures
import contextlib
import weakref
from collections.abc import Collection, Iterable
from typing import Any

from cachetools import LRUCache

from hetsched.cluster.jobs import ClusterFuture, ClusterJob, Datum
from hetsched.cluster.remote import Outcome
from hetsched.cluster.slots import Member
from hetsched.errors import DependencyError

_REMEMBERED = 4096


class Inputs:
    """An earlier result is on the client too, so unlike scattered data it outlives its worker."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._located: LRUCache[object, asyncio.Task[Datum]] = LRUCache(_REMEMBERED)
        self._results: weakref.WeakSet[ClusterFuture] = weakref.WeakSet()

    async def ready(self, job: ClusterJob, given: Any) -> Datum:
        if isinstance(given, ClusterFuture):
            await _resolved(given)
            cause = concurrent.futures.CancelledError() if given.cancelled() else given.exception()
            if cause is not None:
                raise DependencyError(
                    f"{job.name} needs the result of an earlier job that failed or was cancelled "
                    f"({type(cause).__name__}: {cause})."
                ) from cause
            return given._datum if self._is_held(given) else Datum(given._datum.nbytes, set())
        if given.key not in self._located:
            self._located[given.key] = asyncio.create_task(self._locate(given))
        datum = await asyncio.shield(self._located[given.key])
        if given.status in ("cancelled", "error") or (given.status == "lost" and not datum.holders):
            self._located.pop(given.key, None)
            raise DependencyError(
                f"{job.name} needs Dask's {given.key}, whose status is '{given.status}'. Data that "
                "was scattered is lost with its worker: scatter it again, or with broadcast=True."
            )
        return datum

    async def _locate(self, given: Any) -> Datum:
        await ended(given)
        with contextlib.suppress(OSError, KeyError):
            scheduler, keys = self._client.scheduler, [given.key]
            holders = (await scheduler.who_has(keys=keys))[given.key]
            return Datum(
                (await scheduler.nbytes(keys=keys, summary=False))[given.key], set(holders)
            )
        return Datum(0, set())

    def argument(self, given: Any) -> Any:
        if not isinstance(given, ClusterFuture):
            return given
        return given._remote if self._is_held(given) else _Value(given.result())

    def _is_held(self, future: ClusterFuture) -> bool:
        """Whether a worker has its result. Another executor's may have died unnoticed."""
        return future._remote is not None and future in self._results

    def ran(self, job: ClusterJob, worker: Member, outcome: Outcome, remote: Any) -> None:
        future = job.future
        future.device_id, future.seconds = outcome.device, outcome.seconds
        future._datum = Datum(outcome.nbytes, set())
        if not outcome.packed:
            future._remote = remote
            future._datum.holders.add(worker.address)
            worker.results.add(future)
            self._results.add(future)
        for given, datum in zip(job.inputs, job.data, strict=True):
            if not isinstance(given, ClusterFuture) or self._is_held(given):
                datum.holders.add(worker.address)  # Dask keeps the copy that it fetched

    def is_stranded(self, job: ClusterJob, lost: Collection[str], at: str) -> bool:
        """Whether it may wait for an earlier result that Dask can never make again."""
        return any(
            isinstance(given, ClusterFuture)
            and self._is_held(given)
            and given.worker in lost
            and at not in given._datum.holders
            for given in job.inputs
        )

    def lose(self, gone: Iterable[Member]) -> None:
        for member in gone:
            self._located.clear()
            for future in member.results:
                future._remote = None
                future._datum.holders.clear()


class _Value(Outcome):
    def __init__(self, value: Any) -> None:
        self.value, self.nbytes = value, 0


async def ended(remote: Any) -> None:
    """Wait for one of Dask's futures, whatever becomes of it."""
    from distributed import wait

    with contextlib.suppress(Exception, concurrent.futures.CancelledError):
        await wait(remote)


async def _resolved(future: ClusterFuture) -> None:
    if not future.done():
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        concurrent.futures.Future.add_done_callback(
            future, lambda _: loop.is_closed() or loop.call_soon_threadsafe(event.set)
        )
        await event.wait()

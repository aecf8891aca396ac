"""Drives the scheduler from Dask's events. All of it runs on the client's own event loop."""

import asyncio
import concurrent.futures
import contextlib
import math
import pickle
import uuid
from collections.abc import Callable, Coroutine
from time import perf_counter
from typing import Any

from hetsched.cluster import remote
from hetsched.cluster.inputs import Inputs, ended
from hetsched.cluster.jobs import ClusterJob
from hetsched.cluster.knowledge import Knowledge
from hetsched.cluster.members import Members
from hetsched.cluster.slots import SMALL_BYTES, Member, Parcel, Slot
from hetsched.core.fleet import Fleet
from hetsched.core.jobs import Grant
from hetsched.core.policy import Policy
from hetsched.core.values import Demand, Option
from hetsched.errors import DependencyError, DeviceError

MAX_DEATHS = 3
POLL_SECONDS = 0.25
_RECALL_SECONDS = 5.0
_LONGEST_LEAD = 0.25

Resolve = Callable[[ClusterJob, Any, BaseException | None], None]


class Dispatcher:
    def __init__(
        self,
        client: Any,
        policy: type[Policy],
        patience: float,
        resolve: Resolve,
        warn: Callable[[str], None],
    ) -> None:
        import dask.config
        from dask.utils import parse_bytes

        self._client, self._patience, self._resolve = client, patience, resolve
        self._knowledge = Knowledge(parse_bytes(dask.config.get("distributed.scheduler.bandwidth")))
        self._fleet = Fleet([], policy, self._knowledge.predictor)
        self._members = Members(client, self._change_members, warn)
        self._inputs = Inputs(client)
        self._slots: dict[str, Slot] = {}
        self._packing: dict[Slot, None] = {}
        self._spent: list[Any] = []
        """Small results are let go together, since Dask delays a message that follows another."""
        self._waiting: dict[ClusterJob, None] = {}
        self._recalled: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._prefix, self._count = uuid.uuid4().hex[:12], 0
        self._lead = 0.01
        """The round trip of a task, without its work."""
        self._decision: asyncio.Handle | None = None

    async def start(self) -> None:
        await self._members.look()
        await asyncio.gather(*self._members.greetings.values())
        self._members.settle([])
        self._spawn(self._watch())

    def stop(self) -> None:
        for task in (*self._tasks, *self._members.greetings.values()):
            task.cancel()

    def submit(self, job: ClusterJob) -> None:
        job.asks = self._demand
        self._spawn(self._prepare(job), job)

    def cancel(self, job: ClusterJob) -> None:
        if job in self._waiting:
            self._fleet.cancel(job, perf_counter())
            self._decide_soon()

    def _spawn(self, work: Coroutine[Any, Any, None], *jobs: ClusterJob) -> "asyncio.Task[None]":
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            for job in jobs if not task.cancelled() and task.exception() else ():
                self._resolve(job, None, task.exception())

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(done)
        return task

    # Before a job asks for a worker

    async def _prepare(self, job: ClusterJob) -> None:
        job.data = [await self._inputs.ready(job, given) for given in job.inputs]
        job.work = job.describe([datum.nbytes for datum in job.data])
        if (kernel := job.work.kernel) not in self._recalled:
            self._recalled[kernel] = self._spawn(self._recall(kernel))
        await asyncio.shield(self._recalled[kernel])
        self._enter(job)

    async def _recall(self, kernel: str) -> None:
        """A few workers of each kind speak for the rest."""
        kinds: dict[remote.Description, list[str]] = {}
        for address, member in self._members.usable.items():
            kinds.setdefault(member.description, []).append(address)
        addresses = [address for own in kinds.values() for address in own[:4]]
        with contextlib.suppress(Exception):  # without it, predictions merely start cold
            if addresses:
                asked = self._client.run(
                    remote.recall, kernel, workers=addresses, on_error="ignore"
                )
                answers = await asyncio.wait_for(asked, _RECALL_SECONDS)
                self._knowledge.recall(
                    {
                        kind: [s for a in own for s in answers.get(a, ())]
                        for kind, own in kinds.items()
                    }
                )

    def _enter(self, job: ClusterJob) -> None:
        job.done, job.since = False, perf_counter()
        job.cancelled = job.future.cancelled()
        self._waiting[job] = None
        self._fleet.submit(job, (), job.since)
        self._decide_soon()

    def _demand(self, job: ClusterJob) -> Demand:
        members = self._members.usable
        held = sorted(job.data, key=lambda datum: -datum.nbytes)
        job.near = [
            s.device.id for d in held for a in d.holders if a in members for s in members[a].slots
        ]
        pools_with = [
            {
                self._slots[id].device.key
                for id in job.near
                if self._slots[id].worker.address in d.holders
            }
            for d in held
        ]
        options = []
        for id, pool in self._fleet.pools.items():
            address = self._slots[id].worker.address
            missing = (
                datum.nbytes
                for datum, keys in zip(held, pools_with, strict=True)
                if not (address in datum.holders or (len(pool) > 1 and pool[0].key in keys))
            )
            options.append(Option(id, sum(missing)))
        return Demand(job.work, tuple(options))

    # Grants

    def _decide_soon(self) -> None:
        """Events that come together are planned together."""
        if isinstance(self._decision, asyncio.TimerHandle):
            self._decision.cancel()
            self._decision = None
        self._decision = self._decision or asyncio.get_running_loop().call_soon(self._decide)

    def _decide(self) -> None:
        self._decision = None
        try:
            while grants := self._fleet.decide(perf_counter()):
                for grant in grants:
                    self._take(grant)
        except Exception as error:  # the policy's
            self._fail_waiting(error, perf_counter())
        while self._packing:
            self._send_packed(next(iter(self._packing)))
        if self._decision is None and (wake_at := self._fleet.wake_at) is not None:
            self._decision = asyncio.get_running_loop().call_later(
                wake_at - perf_counter(), self._decide
            )

    def _take(self, grant: Grant) -> None:
        job = grant.job
        assert isinstance(job, ClusterJob)
        self._waiting.pop(job, None)
        future = job.future
        if grant.device is None or not job.begin():
            return self._fleet.finish(job, perf_counter())
        slot = self._slots[grant.device.id]
        future.worker, future.reason = slot.worker.address, f"{grant.reason()}."
        cost = grant.costs[slot.device.id]
        known = cost.samples or cost.prediction.high < max(3 * cost.seconds, self._lead)
        seconds = cost.seconds if known and cost.kernel_samples and not job.deaths else math.inf
        small = len(job.payload) < SMALL_BYTES and self._knowledge.returns_little(job.work)
        if seconds == math.inf or job.inputs or not small:
            self._send_packed(slot)
            if job.deaths and slot.sent:
                slot.held_back.append(Parcel([job], seconds))
            else:
                self._send(Parcel([job], seconds), slot)
            return
        slot.packing.jobs.append(job)
        slot.packing.seconds += seconds
        self._packing[slot] = None
        if slot.packing.has_room(len(self._waiting) / len(self._slots), self._lead):
            self._fleet.finish(job, perf_counter())
        else:
            self._send_packed(slot)

    def _send_packed(self, slot: Slot) -> None:
        if slot in self._packing:
            del self._packing[slot]
            parcel, slot.packing = slot.packing, Parcel()
            self._send(parcel, slot, packed=True)

    def _send(self, parcel: Parcel, slot: Slot, packed: bool = False) -> None:
        worker, (first, *_) = slot.worker, parcel.jobs
        new = {job.work.kernel for job in parcel.jobs} - worker.taught
        lessons = [s for kernel in new for s in self._knowledge.lessons(kernel, worker.description)]
        worker.taught |= new
        self._count += 1
        parcel.remote = self._client.submit(
            remote.run_all if packed else remote.run,
            pickle.dumps(([(job.payload, job.work) for job in parcel.jobs], lessons)),
            *(self._inputs.argument(given) for given in first.inputs),
            key=f"hetsched-{self._prefix}{self._count:x}",
            workers=[worker.address],
            allow_other_workers=False,
            priority=-self._count,
            pure=False,
        )
        now, alone = perf_counter(), not slot.sent
        slot.started = now + self._lead / 2 if alone else slot.started
        slot.sent.append(parcel)
        timed_from = now if alone and not first.inputs else None
        parcel.follower = self._spawn(self._follow(parcel, slot, timed_from), *parcel.jobs)
        self._look_ahead(slot)

    def _look_ahead(self, slot: Slot) -> None:
        if slot.timer is not None:
            slot.timer.cancel()
        if (grant := self._fleet.running.get(slot.device.id)) is None:
            return
        now = perf_counter()
        if (ahead := slot.wants_more_in(now, self._lead)) <= 0:
            self._fleet.finish(grant.job, now)
            return self._decide_soon()
        if ahead < math.inf:
            slot.timer = asyncio.get_running_loop().call_later(ahead, self._look_ahead, slot)
        if 0 < (left := slot.left(now)) < math.inf:
            self._fleet.expect_end(slot.device.id, now + left)

    async def _follow(self, parcel: Parcel, slot: Slot, timed_from: float | None) -> None:
        from distributed import KilledWorker

        await ended(parcel.remote)
        end = perf_counter()
        self._leave(parcel, slot)
        slot.fetching.append(parcel)
        outcomes: list[remote.Outcome | BaseException]
        try:
            # Dask joins fetches, and cancelling one would cancel all.
            outcomes = remote.opened(await asyncio.shield(parcel.remote))
        except concurrent.futures.CancelledError:
            why = "Dask cancelled {}, or lost data that was scattered for it."
            outcomes = [DependencyError(why.format(job.name)) for job in parcel.jobs]
        except KilledWorker:
            outcomes = list(map(_killer, parcel.jobs))
        except Exception as error:
            error.add_note(f"Dask could not run {parcel.jobs[0].name}, or bring its result back.")
            outcomes = [error] * len(parcel.jobs)
        slot.fetching.remove(parcel)
        if all(getattr(outcome, "nbytes", 0) < SMALL_BYTES for outcome in outcomes):
            self._spent.append(parcel.remote)
        if timed_from is not None:
            trip = (
                end - timed_from - sum(getattr(outcome, "held", math.inf) for outcome in outcomes)
            )
            self._lead += (
                (min(trip, _LONGEST_LEAD, 3 * self._lead) - self._lead) / 4 if trip > 0 else 0
            )
        for job, outcome in zip(parcel.jobs, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                self._resolve(job, None, outcome)
                continue
            self._knowledge.learn(job.work, slot.device.key, outcome)
            self._inputs.ran(job, slot.worker, outcome, parcel.remote)
            self._resolve(job, outcome.value, None)

    def _leave(self, parcel: Parcel, slot: Slot) -> None:
        slot.sent.remove(parcel)
        slot.started = perf_counter() - self._lead / 2
        if slot.held_back and not slot.sent:
            self._send(slot.held_back.pop(0), slot)
        self._look_ahead(slot)

    # Workers

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            self._spent.clear()
            with contextlib.suppress(
                OSError, AttributeError
            ):  # the client is reconnecting or closing
                await self._members.look()
            if perf_counter() - self._members.last_had_one > self._patience and not self._slots:
                skipped = "".join(f" {a}: {why}." for a, why in self._members.skipped.items())
                message = f"The cluster has had no usable worker for {self._patience:g} s.{skipped}"
                self._fail_waiting(DeviceError(message), perf_counter() - self._patience)

    def _fail_waiting(self, error: Exception, before: float) -> None:
        for job in [job for job in self._waiting if job.since <= before]:
            self._fleet.cancel(job, perf_counter())
            del self._waiting[job]
            self._resolve(job, None, error)
            self._decide_soon()

    def _change_members(self, joined: list[Member], gone: list[Member]) -> None:
        lost = {member.address for member in gone}
        again: list[ClusterJob] = []
        for slot in list(self._slots.values()):
            again += self._withdrawn(slot, lost)
        self._inputs.lose(gone)
        new = {slot.device.id: slot for member in joined for slot in member.slots}
        old = [id for id, slot in self._slots.items() if slot.worker in gone]
        self._slots = {id: slot for id, slot in self._slots.items() if id not in old} | new
        for slot in new.values():
            self._knowledge.meet(slot.device)
        self._fleet.change_devices([slot.device for slot in new.values()], old, perf_counter())
        self._recalled = {} if joined else self._recalled
        for job in again:
            if job.deaths >= MAX_DEATHS:
                self._resolve(job, None, _killer(job))
            else:
                self._spawn(self._prepare(job), job)
        self._decide_soon()

    def _withdrawn(self, slot: Slot, lost: set[str]) -> list[ClusterJob]:
        """The slot's jobs that can never end there, now that those workers are gone."""
        dead, again = slot.worker.address in lost, list[ClusterJob]()
        for parcel in [*(slot.held_back if dead else ()), *slot.sent, *slot.fetching]:
            if not dead and not self._inputs.is_stranded(parcel.jobs[0], lost, slot.worker.address):
                continue
            if parcel.follower is not None:
                parcel.follower.cancel()
                parcel.remote.release()
            for job in parcel.jobs:
                job.deaths += dead and parcel in slot.sent
                if job.grant is not None:
                    self._fleet.finish(job, perf_counter())
            again += parcel.jobs
            if parcel in slot.fetching:
                slot.fetching.remove(parcel)
            elif not dead:
                self._leave(parcel, slot)
        if dead and slot.timer is not None:
            slot.timer.cancel()
        return again


def _killer(job: ClusterJob) -> DeviceError:
    return DeviceError(
        f"{job.name} was running each time that a worker died, {MAX_DEATHS} times, so it is given "
        "up. It may write out of bounds or use too much memory: try it in a local Runtime."
    )

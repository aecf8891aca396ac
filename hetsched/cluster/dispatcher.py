"""Drives the scheduler from Dask's events. All of it runs on the client's own event loop.

A job is bound to a worker only when that is about to fall idle: its slot is given back to the
scheduler one round trip before its predicted end, so that the next job arrives just in time.
"""

import asyncio
import concurrent.futures
import contextlib
import pickle
import uuid
from collections.abc import Callable, Coroutine
from time import perf_counter
from typing import Any

from hetsched.cluster import remote
from hetsched.cluster.inputs import Inputs
from hetsched.cluster.jobs import ClusterJob
from hetsched.cluster.knowledge import Knowledge
from hetsched.cluster.members import Member, Members, Slot
from hetsched.core.fleet import Fleet
from hetsched.core.jobs import Grant
from hetsched.core.policy import Policy
from hetsched.core.values import Demand, Option
from hetsched.errors import DependencyError, DeviceError

MAX_DEATHS = 3
POLL_SECONDS = 0.25
_RECALL_SECONDS = 5.0
_MOST_AHEAD = 64
_TASK_SECONDS = 0.5e-3
"""What Dask itself takes of a worker for each task."""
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

    def _spawn(
        self, work: Coroutine[Any, Any, None], job: ClusterJob | None = None
    ) -> "asyncio.Task[None]":
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if job is not None and not task.cancelled() and (error := task.exception()):
                self._resolve(job, None, error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)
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
        if job.deaths and slot.sent:
            slot.held_back = job  # a suspect runs alone, so that it takes no other with it
        else:
            self._send(job, slot)

    def _send(self, job: ClusterJob, slot: Slot) -> None:
        assert job.grant is not None
        worker, kernel, cost = slot.worker, job.work.kernel, job.grant.costs[slot.device.id]
        lessons = (
            [] if kernel in worker.taught else self._knowledge.lessons(kernel, worker.description)
        )
        worker.taught.add(kernel)
        self._count += 1
        job.remote = self._client.submit(
            remote.run,
            pickle.dumps((job.payload, job.work, lessons)),
            *(self._inputs.argument(given) for given in job.inputs),
            key=f"hetsched-{self._prefix}{self._count:x}",
            workers=[worker.address],
            allow_other_workers=False,
            priority=-self._count,
            pure=False,
        )
        now, alone = perf_counter(), not slot.sent
        slot.started = now + self._lead / 2 if alone else slot.started
        trusted = cost.kernel_samples and not job.deaths
        slot.sent[job] = cost.seconds + _TASK_SECONDS if trusted else float("inf")
        job.follower = self._spawn(
            self._follow(job, slot, now if alone and not job.inputs else None), job
        )
        self._look_ahead(slot)

    def _look_ahead(self, slot: Slot) -> None:
        """Give the slot back once what it has been sent is about to run out."""
        if slot.timer is not None:
            slot.timer.cancel()
        if (grant := self._fleet.running.get(slot.device.id)) is None or slot.held_back:
            return
        now, (first, *rest) = perf_counter(), slot.sent.values() or [0.0]
        ahead = max(slot.started + first - now, 0.0) + sum(rest) - self._lead
        if len(slot.sent) >= _MOST_AHEAD or sum(rest) > self._lead or ahead == float("inf"):
            return
        if ahead > 0:
            slot.timer = asyncio.get_running_loop().call_later(ahead, self._look_ahead, slot)
        else:
            self._fleet.finish(grant.job, now)
            self._decide_soon()

    async def _follow(self, job: ClusterJob, slot: Slot, sent_alone: float | None) -> None:
        from distributed import KilledWorker, wait

        error: BaseException | None = None
        outcome, task = None, job.remote
        with contextlib.suppress(Exception, concurrent.futures.CancelledError):
            await wait(task)
        ended = perf_counter()
        self._leave(job, slot)
        slot.fetching[job] = None
        try:
            outcome = await task
        except concurrent.futures.CancelledError:
            error = DependencyError(
                f"Dask cancelled {job.name}, or lost data that was scattered for it."
            )
        except KilledWorker:
            error = _killer(job)
        except Exception as raised:
            error = raised
        del slot.fetching[job]
        if outcome is not None:
            if sent_alone is not None:
                trip = min(
                    max(ended - sent_alone - outcome.held, 0.0), _LONGEST_LEAD, 3 * self._lead
                )
                self._lead += (trip - self._lead) / 4
            self._knowledge.learn(job.work, slot.device.key, outcome)
            self._inputs.ran(job, slot.worker, outcome)
        self._resolve(job, outcome and outcome.value, error)

    def _leave(self, job: ClusterJob, slot: Slot) -> None:
        del slot.sent[job]
        slot.started = perf_counter() - self._lead / 2
        if job.grant is not None:
            self._fleet.finish(job, perf_counter())
            self._decide_soon()
        if slot.held_back is not None and not slot.sent:
            suspect, slot.held_back = slot.held_back, None
            self._send(suspect, slot)
        self._look_ahead(slot)

    # Workers

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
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
            dead = slot.worker in gone
            for job in [*slot.sent, *slot.fetching]:
                if dead or self._inputs.is_stranded(job, lost, slot.worker.address):
                    job.deaths += dead and job in slot.sent
                    again.append(self._withdraw(job, slot, dead))
            if dead and slot.held_back is not None:
                self._fleet.finish(slot.held_back, perf_counter())
                again.append(slot.held_back)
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

    def _withdraw(self, job: ClusterJob, slot: Slot, dead: bool) -> ClusterJob:
        job.follower.cancel()
        job.remote.release()
        slot.fetching.pop(job, None)
        if job in slot.sent and not dead:
            self._leave(job, slot)
        elif job.grant is not None:
            self._fleet.finish(job, perf_counter())
        if dead and slot.timer is not None:
            slot.timer.cancel()
        return job


def _killer(job: ClusterJob) -> DeviceError:
    return DeviceError(
        f"{job.name} was running each time that a worker died, {MAX_DEATHS} times, so it is given "
        "up. It may write out of bounds or use too much memory: try it in a local Runtime."
    )

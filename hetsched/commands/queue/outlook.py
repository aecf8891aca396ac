"""The runner's forecast, as the file that the queue's commands read."""

import contextlib
import heapq
import math
import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from hetsched.commands.admission import PLANNED_JOBS, Admission
from hetsched.commands.job import CommandJob
from hetsched.commands.membership import Membership
from hetsched.commands.queue.backlog import Backlog
from hetsched.commands.queue.forecast import Pending, forecast
from hetsched.core.bookings import Place
from hetsched.core.policies import BUILT_IN
from hetsched.core.values import Demand
from hetsched.daemon import control
from hetsched.daemon.bars import drained
from hetsched.errors import HetschedError
from hetsched.history.jobs import Entry
from hetsched.predict.priors import UNTIMED


def outlook(
    member: Membership,
    admission: Admission,
    backlog: Backlog,
    job_of: Callable[[Entry], CommandJob],
) -> tuple[dict[str, Any], float]:
    """Also for how many seconds it holds: until a job should have ended."""
    now, broker, devices = time.time(), admission.broker, member.machine.devices
    barred = drained(member.address.host_folder, devices)
    jobs = _foreseen(admission, backlog, job_of)
    pending = [_pending(admission, backlog, job, barred, now) for job in jobs]
    policy, places = (
        BUILT_IN.get(broker.policy, BUILT_IN["throughput"]),
        admission.platform.programs_at_once,
    )
    expected = forecast(list(filter(None, pending)), devices, policy, broker.own.users, places)
    # Time is shared evenly, so each other user with work stretches every wait once more.
    others = _other_users(member)
    rows = {
        id: [now + e.start + delay, now + e.end + delay, e.device, e.reason]
        for id, e in expected.items()
        for delay in [max(e.start, 0.0) * others]
    }
    about = {"made": now, "is_cut_short": len(jobs) >= len(admission.running) + PLANNED_JOBS}
    return about | {"jobs": rows}, min((e.end for e in expected.values()), default=math.inf)


def _foreseen(
    admission: Admission, backlog: Backlog, job_of: Callable[[Entry], CommandJob]
) -> list[CommandJob]:
    """The running jobs, the most urgent ready ones, and then those that wait only for these."""
    ready = sorted(admission.next_in_line(PLANNED_JOBS), key=lambda job: job.urgency)
    found = {job.id: job for job in (*admission.running, *ready[:PLANNED_JOBS])}
    candidates = deque(
        id for _, id in heapq.nsmallest(PLANNED_JOBS, backlog.timed[: 4 * PLANNED_JOBS])
    )
    leaders, most = deque(found), len(admission.running) + PLANNED_JOBS
    while len(found) < most and (candidates or leaders):
        if not candidates:
            candidates += heapq.nsmallest(
                PLANNED_JOBS, backlog.followers.get(leaders.popleft(), ())
            )
        elif (entry := backlog.unfinished.get(id := candidates.popleft())) and id not in found:
            awaited = (own for own in entry.request.awaited if own in backlog.unfinished)
            if not entry.request.held and all(own in found for own in awaited):
                found[id] = job_of(entry)
                leaders.append(id)
    return list(found.values())


def _pending(
    admission: Admission, backlog: Backlog, job: CommandJob, barred: list[str], now: float
) -> Pending | None:
    request, broker, is_running = job.request, admission.broker, job in admission.running
    entry = backlog.unfinished.get(job.id)
    try:
        if not hasattr(job, "work"):
            broker.study(job)
        demand: Demand | float
        if request.per_launch:
            program = broker.learning.program(job)
            seconds = program.seconds(job.exactly(program.outputs)[0])
            demand = float(seconds or request.time or UNTIMED.seconds)
        elif is_running and job.option:
            demand = Demand(job.work, (job.option,))
        else:
            options = job.alternatives.options
            demand = Demand(job.work, tuple(o for o in options if o.device not in barred))
    except (HetschedError, OSError, AttributeError):  # an earlier job may yet make its program
        return None
    started = None if not is_running else entry.started - now if entry and entry.started else 0.0
    place = Place(job.place.cards, job.place.cores) if is_running and job.place else None
    moments = (request.deadline or math.inf) - now, request.awaited, (request.at or now) - now
    state = started and min(started, 0.0), place, entry.submitted - now if entry else 0.0
    return Pending(job.id, demand, request.priority, *moments, *state)


def _other_users(member: Membership) -> int:
    with contextlib.suppress(HetschedError):
        address = member.address.in_use(member.address.host_folder)
        if address.shared and (state := control.status(address)) is not None:
            return sum(u["uid"] != os.getuid() and bool(u["waiting"]) for u in state["users"])
    return 0

"""A snapshot of the daemon, for `daemon status` and `top`."""

import contextlib
import functools
import itertools
import pwd
import time
from time import perf_counter
from typing import Any

from hetsched.core.values import PIECES, Device, format_seconds
from hetsched.daemon.clients import Ticket, User
from hetsched.daemon.coordinator import Coordinator
from hetsched.daemon.timeline import Spell

MAX_LISTED = 200
_HIDDEN = "(another user's)"


def snapshot(coordinator: Coordinator, viewer: User, with_timeline: bool) -> dict[str, Any]:
    """Of other users' jobs, the viewer learns only whose they are and how long they take."""
    scheduler = coordinator.scheduler
    view, grants = scheduler.update_view(now := perf_counter()), scheduler.running
    tickets = (ticket for client in coordinator.clients for ticket in client.tickets.values())
    split = {(t.client, t.work) for t in tickets if any(o.variant == PIECES for o in t.options)}
    coordinator.update_bars()
    devices = []
    for id, device in view.devices.items():
        grant = grants.get(id)
        job = grant.job if grant else None
        running = None
        if grant is not None and isinstance(job, Ticket):
            elapsed = now - grant.time + job.request.elapsed_seconds
            times = {"elapsed_seconds": elapsed, "ends_in_seconds": view.wait(id)}
            running = (
                _described(job, viewer)
                | times
                | {
                    "predicted_seconds": job.predicted,
                    "reason": grant.reason() if job.client.user is viewer else "",
                }
                | {"in_pieces": (job.client, job.work) in split}
            )
        devices.append(
            {"id": id, "kind": device.kind, "name": device.name, "cores": device.cores}
            | {"state": "busy" if grant else "shut out" if id in view.held else "free"}
            | {"booked_bytes": job.memory if job else 0, "job": running}
            | {"barred": coordinator.bars.reasons.get(id)}
            | _programs_on(coordinator, device, viewer)
            | {"resident_bytes": coordinator.resident(id)}
            | {"busy_seconds": coordinator.timeline.busy_seconds.get(id, 0.0)}
            | {"slowdown": viewer.broker.predictor.slowdown(device.key)}
            | {
                "watts": coordinator.power.watts.get(id),
                "watts_source": coordinator.power.sources.get(id),
            }
        )
    clients = list(coordinator.clients)
    state = {
        "devices": devices,
        "clients": [
            {
                "pid": c.pid,
                "name": c.name if c.user is viewer else _HIDDEN,
                "user": user_name(c.user.uid),
            }
            | {"waiting": len(c.waiting), "suspended": c.suspended}
            for c in clients
        ],
        "users": [_use(coordinator, user, now) for user in coordinator.users.all],
        "waiting": _waiting(coordinator, viewer, now),
        "waiting_jobs": sum(len(client.waiting) for client in clients),
        "finished_jobs": coordinator.finished,
    }
    return state | ({"timeline": _timeline(coordinator, viewer, now)} if with_timeline else {})


def _programs_on(coordinator: Coordinator, device: Device, viewer: User) -> dict[str, Any]:
    """Those that hold some of its hardware, and the one that has reserved it."""
    packer = coordinator.scheduler.packer
    holders = (booking.job for booking in packer.bookings.on(device))
    reserving = (packer.closed.get(unit) for unit in device.resources)
    return {
        "programs": [_described(job, viewer) for job in holders if isinstance(job, Ticket)],
        "reserved_for": next(
            (_described(job, viewer) for job in reserving if isinstance(job, Ticket)), None
        ),
    }


@functools.cache
def user_name(uid: int) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def _use(coordinator: Coordinator, user: User, now: float) -> dict[str, Any]:
    running = [
        now - ticket.started for ticket in coordinator.running() if ticket.client.user is user
    ]
    waiting = sum(len(client.waiting) for client in coordinator.clients if client.user is user)
    who = {"user": user_name(user.uid), "uid": user.uid}
    return who | {
        "device_seconds": user.device_seconds + sum(running),
        "running": len(running),
        "waiting": waiting,
    }


def _timeline(coordinator: Coordinator, viewer: User, now: float) -> list[dict[str, Any]]:
    """Moments are seconds since the epoch."""
    offset = time.time() - now
    spells = [(id, spell) for id, own in coordinator.timeline.spells.items() for spell in own]
    spells += [
        (id, Spell(t.client.user.uid, t.work.name, t.title or t.owner, since, now))
        for t in coordinator.running()
        for since in [t.started - t.request.elapsed_seconds]
        for id in t.devices
    ]
    return [
        {"device": id, "user": user_name(s.uid), "start": s.start + offset, "end": s.end + offset}
        | (
            {"name": s.name, "title": s.title}
            if s.uid == viewer.uid
            else {"name": _HIDDEN, "title": ""}
        )
        for id, s in spells
    ]


def _described(ticket: Ticket, viewer: User) -> dict[str, Any]:
    who = {"pid": ticket.client.pid, "user": user_name(ticket.client.user.uid)}
    if ticket.client.user is not viewer:
        return {"name": _HIDDEN, "title": "", "size": 0, "priority": 0, "client": ""} | who
    what = {"name": ticket.work.name, "title": ticket.title, "size": ticket.work.items}
    return what | {"priority": ticket.request.priority, "client": ticket.client.name} | who


def _waiting(coordinator: Coordinator, viewer: User, now: float) -> list[dict[str, Any]]:
    """Ends are those of taking the jobs in order, which the policy may better."""
    view = coordinator.scheduler.view
    tickets = [t for c in coordinator.clients for t in itertools.islice(c.waiting, MAX_LISTED)]
    tickets.sort(key=lambda ticket: (-ticket.request.priority, ticket.id))
    turns = {user: itertools.count() for user in coordinator.users.all}
    tickets.sort(key=lambda ticket: next(turns[ticket.client.user]))
    free_at = {id: view.wait(id) for id in view.devices}
    entries = []
    for ticket in tickets[:MAX_LISTED]:
        price = ticket.client.user.broker.price
        seconds = {
            o.device: price(ticket.work, view.devices[o.device], o).seconds for o in ticket.options
        }
        best = min(seconds, key=lambda id: free_at[id] + seconds[id])
        end, chosen = free_at[best] + seconds[best], view.devices[best]
        needs = next(o.needs for o in ticket.options if o.device == best)
        part = (
            min(needs.cores / len(chosen.cores), 1) if needs and needs.cores and chosen.cores else 1
        )
        free = free_at[best] + part * seconds[best]
        for id, device in view.devices.items():
            if device.resources & chosen.resources:
                free_at[id] = max(free_at[id], free)
        prices = ", ".join(f"{format_seconds(own)} on {id}" for id, own in seconds.items())
        reason = "its client is suspended" if ticket.client.suspended else f"predicted {prices}"
        times = {"waited_seconds": now - ticket.arrival, "ends_in_seconds": end}
        reason *= ticket.client.user is viewer
        entries.append(
            _described(ticket, viewer) | times | {"likely_device": best, "reason": reason}
        )
    return entries

"""A snapshot of the daemon, for `daemon status` and `top`."""

import itertools
from time import perf_counter
from typing import Any

from hetsched.core.values import PIECES, format_seconds
from hetsched.daemon.clients import Ticket
from hetsched.daemon.coordinator import Coordinator

MAX_LISTED = 200


def snapshot(coordinator: Coordinator) -> dict[str, Any]:
    scheduler = coordinator.scheduler
    view, grants = scheduler.update_view(now := perf_counter()), scheduler.running
    tickets = (ticket for client in coordinator.clients for ticket in client.tickets.values())
    split = {(t.client, t.work) for t in tickets if any(o.variant == PIECES for o in t.options)}
    devices = []
    for id, device in view.devices.items():
        grant = grants.get(id)
        job = grant.job if grant else None
        running = None
        if grant is not None and isinstance(job, Ticket):
            times = {"elapsed_seconds": now - grant.time, "ends_in_seconds": view.wait(id)}
            running = (
                _described(job)
                | times
                | {"predicted_seconds": job.predicted, "reason": grant.reason()}
                | {"in_pieces": (job.client, job.work) in split}
            )
        devices.append(
            {"id": id, "kind": device.kind, "name": device.name, "cores": device.cores}
            | {"state": "busy" if grant else "shut out" if id in view.held else "free"}
            | {"booked_bytes": job.memory if job else 0, "job": running}
            | {"resident_bytes": coordinator.resident(id)}
        )
    clients = list(coordinator.clients)
    return {
        "devices": devices,
        "clients": [
            {"pid": c.pid, "name": c.name, "waiting": len(c.waiting), "suspended": c.suspended}
            for c in clients
        ],
        "waiting": _waiting(coordinator, now),
        "waiting_jobs": sum(len(client.waiting) for client in clients),
        "finished_jobs": coordinator.finished,
    }


def _described(ticket: Ticket) -> dict[str, Any]:
    who = {"client": ticket.client.name, "pid": ticket.client.pid}
    return {
        "name": ticket.work.name,
        "size": ticket.work.items,
        "priority": ticket.request.priority,
    } | who


def _waiting(coordinator: Coordinator, now: float) -> list[dict[str, Any]]:
    """Ends are those of taking the jobs in order, which the policy may better."""
    view = coordinator.scheduler.view
    tickets = [t for c in coordinator.clients for t in itertools.islice(c.waiting, MAX_LISTED)]
    tickets.sort(key=lambda ticket: (-ticket.priority, ticket.id))
    free_at = {id: view.wait(id) for id in view.devices}
    entries = []
    for ticket in tickets[:MAX_LISTED]:
        price = coordinator.broker.price
        seconds = {
            o.device: price(ticket.work, view.devices[o.device], o).seconds for o in ticket.options
        }
        best = min(seconds, key=lambda id: free_at[id] + seconds[id])
        end = free_at[best] + seconds[best]
        for id, device in view.devices.items():
            if device.resources & view.devices[best].resources:
                free_at[id] = max(free_at[id], end)
        prices = ", ".join(f"{format_seconds(time)} on {id}" for id, time in seconds.items())
        reason = "its client is suspended" if ticket.client.suspended else f"predicted {prices}"
        times = {"waited_seconds": now - ticket.arrival, "ends_in_seconds": end}
        entries.append(_described(ticket) | times | {"likely_device": best, "reason": reason})
    return entries

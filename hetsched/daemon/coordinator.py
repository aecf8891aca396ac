"""What the daemon does with its clients' messages. It knows nothing of sockets."""

import itertools
import logging
import math
import os
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import TypeVar

from hetsched.broker import processes, protocol
from hetsched.core import sharing
from hetsched.core.bookings import Place
from hetsched.core.jobs import Grant
from hetsched.core.records import Run, Use
from hetsched.core.splitting import HELPING
from hetsched.core.values import PIECES, Demand, Device, Option, Work
from hetsched.daemon.bars import Bars
from hetsched.daemon.clients import Client, Ticket, User
from hetsched.daemon.timeline import Timeline
from hetsched.daemon.users import Users
from hetsched.errors import DaemonError
from hetsched.history.summary import device_label
from hetsched.predict.priors import Prior

FAIR_SLACK = 1.0
"""A client that is so many device seconds behind another that still waits goes next."""
STOPPED_SECONDS = 1.0
OVERDUE_FACTOR = 10.0
_REMEMBERED_KERNELS = 4096
_TEACHES_SECONDS = 50e-6

_T = TypeVar("_T", bound=Ticket)
log = logging.getLogger("hetsched.daemon")


class Coordinator:
    """`handle` raises `DaemonError` for a client that must be dropped."""

    def __init__(
        self, devices: Sequence[Device], policy: str, folder: Path, overdue: float
    ) -> None:
        self.users = Users(devices, policy, folder)
        self.scheduler, self.power = self.users.scheduler, self.users.all[0].broker.power
        self.timeline, self.bars = Timeline(), Bars(folder)
        self.keeps_history = True
        """False where it only follows what a daemon decides, which records that itself."""
        self._programs: dict[Ticket, None] = {}
        """Those that wait."""
        self.clients: dict[Client, None] = {}
        self.finished = 0
        self._own = {device.id: device.id for device in devices}
        self._by_key = {device.key: device for device in devices}
        self._overdue = overdue
        self._ids = itertools.count(1)
        self._last_run = 0
        self._competing: dict[Client, None] = {}
        self._unrecorded: deque[tuple[Ticket, protocol.Report, Work, float]] = deque()

    def join(self, client: Client) -> None:
        client.devices = dict(self._own)
        self.clients[client] = None

    def leave(self, client: Client) -> None:
        self.clients.pop(client, None)
        for ticket in list(client.tickets.values()):
            if ticket.token and ticket.grant is not None:
                ticket.orphaned = True
            else:
                self.end(ticket)

    @property
    def is_contended(self) -> bool:
        return bool(self._competing)

    def heard(self, client: Client) -> None:
        if client.suspended:
            self._suspend(client, False)

    def handle(self, client: Client, message: protocol.Message) -> None:
        self.heard(client)
        if isinstance(message, protocol.Release | protocol.Ping) and message.resident is not None:
            known = message.resident.keys() & client.devices.keys()
            client.resident = {client.devices[id]: message.resident[id] for id in known}
        if isinstance(message, protocol.Request):
            self._request(client, message)
        elif isinstance(message, protocol.Release):
            if (ticket := client.tickets.get(message.id)) is not None:
                self._release(ticket, message.runs, message.lingers)
        elif isinstance(message, protocol.Devices):
            for device in message.devices:
                client.devices[device.id] = self.known(
                    device, client, device.id in message.in_place
                ).id
        elif isinstance(message, protocol.Ping):
            client.send(protocol.Pong())
        else:
            raise DaemonError("hello was said twice")

    def decide(self) -> None:
        """Call after each batch of messages, and at `scheduler.wake_at`."""
        clients, now = list(self._competing), perf_counter()
        if self._programs:
            self.update_bars()
        if len(self.users.all) > 1:
            first = self.users.take_turns((client.user for client in clients), self.running(), now)
            clients = [client for client in clients if client.user is first]
        self.scheduler.favoured = _furthest_behind(clients) if len(clients) > 1 else None
        for grant in self.scheduler.decide(now):
            assert isinstance(grant.job, Ticket)
            if grant.device is None:
                self.scheduler.finish(grant.job, grant.time)
            else:
                self._announce(grant.job, grant, grant.device.id)

    def update_bars(self) -> None:
        now, ours = perf_counter(), {client.pid for client in self.clients}
        if self.bars.update(self.scheduler.view.devices, self.scheduler.running, ours, now):
            for ticket in sorted(self._programs, key=lambda ticket: ticket.id):
                ticket.barred = self.bars.reasons
                self.scheduler.refresh(ticket, now)

    def running(self) -> list[Ticket]:
        jobs = (
            *(g.job for g in self.scheduler.running.values()),
            *self.scheduler.packer.bookings.of,
        )
        return [job for job in dict.fromkeys(jobs) if isinstance(job, Ticket)]

    def close(self) -> None:
        for user in self.users.all:
            user.broker.close()

    def patrol(self) -> None:
        """Call a few times a second, to free the devices that nobody will release."""
        now = perf_counter()
        tickets = self.running()
        living = processes.in_use([ticket.token for ticket in tickets if ticket.orphaned])
        for client in {ticket.client for ticket in self._programs}:
            if not client.suspended and processes.is_stopped(client.pid):
                self._suspend(client, True)  # it would sit on every grant that came
        for ticket in tickets:
            if ticket.orphaned and ticket.token not in living:
                self.end(ticket)
            elif ticket.is_program:
                continue  # however late it is, its processes are still on the device
            elif self._competing and (why := self._lapse(ticket, now)):
                log.warning("%s's grant of %s has expired: %s", ticket.client, ticket.device, why)
                self.scheduler.finish(ticket, now)
                self._suspend(ticket.client, True)
                ticket.client.send(protocol.Expired(ticket.request.id, why))

    def _lapse(self, ticket: Ticket, now: float) -> str:
        if ticket.orphaned or not processes.is_stopped(ticket.client.pid):
            ticket.stopped_since = None
        elif now - (since := ticket.stopped_since or now) >= STOPPED_SECONDS:
            return "the process is stopped"
        else:
            ticket.stopped_since = since
        assert ticket.grant is not None
        cost = ticket.grant.costs[ticket.device]
        limit = max(
            self._overdue * (1 if cost.samples else OVERDUE_FACTOR),
            OVERDUE_FACTOR * cost.prediction.high,
        )
        return f"it has been held for over {limit:.0f} s" if now - ticket.started > limit else ""

    def _suspend(self, client: Client, suspended: bool) -> None:
        client.suspended = suspended
        for ticket in client.waiting:
            self.scheduler.refresh(ticket, perf_counter())
        self._note_competing(client)

    # Requests

    def known(self, device: Device, client: Client, in_place: bool) -> Device:
        """Clients that see the same device on the same cores share one entry for it."""
        device = self._as_filed(device)
        if device.key not in self._by_key:
            if len(self._by_key) >= protocol.MAX_DEVICES or not device.resources:
                raise DaemonError(
                    f"a device needs resources, and there may be {protocol.MAX_DEVICES} at most"
                )
            names = itertools.chain(
                [device.id, device_label(device.key)],
                (f"{device.id}#{i}" for i in itertools.count(2)),
            )
            id = next(name for name in names if name not in self.scheduler.view.devices)
            self._by_key[device.key] = replace(device, id=id)
            for user in self.users.all:
                user.broker.add_device(self._by_key[device.key])
        if in_place:
            client.user.broker.recorder.note_in_place(self._by_key[device.key].id)
        return self._by_key[device.key]

    def _as_filed(self, device: Device) -> Device:
        """Twin cards are numbered among those that a process sees, so keys alone can mislead."""
        if not (chip := device.chip):
            return device
        for known in self._by_key.values():
            if (known.chip, known.model) == (chip, device.model):
                return known
        if (namesake := self._by_key.get(device.key)) is not None and namesake.chip:
            return replace(device, key=f"{device.key}|{chip}")
        return device

    def new_ticket(self, kind: type[_T], client: Client, request: protocol.Request) -> _T:
        if request.id in client.tickets:
            raise DaemonError(f"the request id {request.id} is in use")
        if len(client.tickets) >= protocol.MAX_OPEN_REQUESTS:
            raise DaemonError(f"over the limit of {protocol.MAX_OPEN_REQUESTS} open requests")
        return kind(next(self._ids), client, request, perf_counter())

    def _request(self, client: Client, request: protocol.Request) -> None:
        ticket, devices = self.new_ticket(Ticket, client, request), self.scheduler.view.devices
        self.check(client.user, ticket.work)
        broker = client.user.broker
        if request.replaces is not None and (replaced := client.tickets.get(request.replaces)):
            ticket.id, ticket.arrival = replaced.id, replaced.arrival
            ticket.ready_at = replaced.ready_at
            self.end(replaced)
        for held in self.running() if request.running and request.token else ():
            if held.token == request.token and held.client.user is client.user:
                self.end(held)  # its client's successor takes it over
        options = []
        for spec in request.options or map(protocol.OptionSpec, client.devices):
            id = _device_of(client, spec.device)
            needs = spec.needs.as_needs() if spec.needs else None
            if needs and needs.cores > len(needs.among):
                raise DaemonError("an option needs more cores than it may have")
            if request.running or request.memory <= (devices[id].global_mem_size or request.memory):
                options.append(
                    Option(id, spec.move_bytes, spec.variant, spec.later_seconds, needs=needs)
                )
                ticket.names[id] = spec.device
            if spec.expected and ticket.work not in broker.predictor.priors.sizes(
                ticket.work.kernel, devices[id].key
            ):
                broker.expect(ticket.work, devices[id].key, Prior(*spec.expected))
        if not options:
            return client.send(
                protocol.Refused(request.id, f"No device has {request.memory:,} bytes of memory.")
            )
        # Others' arrays may stay for ever, so where none has room the job takes its chance.
        roomy = [o for o in options if request.memory <= self._room(o.device, client)]
        is_wide = any(option.needs and option.needs.cards > 1 for option in options)
        ticket.options = tuple(options if is_wide else roomy or options)
        if request.running and (place := request.place) is not None:
            cards = tuple(_device_of(client, id) for id in place.cards)
            return self.seat(ticket, "it was running already", Place(cards, place.cores))
        if ticket.is_program and not request.running:
            self._programs[ticket], ticket.barred = None, self.bars.reasons
        self.admit(ticket)

    def admit(self, ticket: Ticket) -> None:
        client, now = ticket.client, perf_counter()
        client.tickets[ticket.request.id] = ticket
        client.waiting[ticket] = None
        self._note_competing(client)
        self.scheduler.submit(ticket, (), now)
        self._lend(ticket)

    def seat(self, ticket: Ticket, why: str, place: Place | None = None) -> None:
        """Give an idle device to a client that has not asked for it, or the place that it has."""
        ticket.client.tickets[ticket.request.id] = ticket
        grant = self.scheduler.seat(ticket, why, perf_counter(), place)
        ticket.take(grant, ticket.options[0].device)
        ticket.booking = self.scheduler.packer.bookings.of.get(ticket)

    def _lend(self, ticket: Ticket) -> None:
        """A process that was started inside a lease must not wait for that very lease."""
        for id, held in self.scheduler.running.items():
            lender = held.job
            if (
                isinstance(lender, Ticket)
                and lender.request.lent_since
                and (options := tuple(o for o in ticket.demand().options if o.device == id))
                and processes.is_descendant(
                    ticket.client.pid, lender.client.pid, lender.request.lent_since
                )
            ):
                self.scheduler.cancel(ticket, now := perf_counter())
                costs = self.scheduler.prices(Demand(ticket.work, options))
                return self._announce(
                    ticket, Grant(ticket, held.device, now, "its parent holds it", costs), id
                )

    def resident(self, device: str, apart_from: Client | None = None) -> int:
        return sum(c.resident.get(device, 0) for c in self.clients if c is not apart_from)

    def _room(self, device: str, client: Client) -> float:
        total = self.scheduler.view.devices[device].global_mem_size or math.inf
        return total - self.resident(device, client)

    def check(self, user: User, work: Work) -> None:
        """Fetch a new kernel's history. Its sizes must all have the same parts, to be fitted."""
        arity, arities, broker = (len(work.trips), len(work.scalars)), user.arities, user.broker
        if work.kernel not in arities:
            if len(arities) > _REMEMBERED_KERNELS:
                arities.clear()
                broker.forget_kernels()
            broker.restore(shapes := broker.read_history([work.kernel]))
            stored = (shape.work for shape in shapes if shape.work.kernel == work.kernel)
            known = next(stored, work)
            arities[work.kernel] = (len(known.trips), len(known.scalars))
        if arity != arities[work.kernel]:
            raise DaemonError(f"the kernel {work.kernel!r} had another number of trips or scalars")

    def _announce(self, ticket: Ticket, grant: Grant, device: str) -> None:
        client = ticket.client
        ticket.take(grant, device)
        ticket.booking = self.scheduler.packer.bookings.of.get(ticket)
        del client.waiting[ticket]
        self._programs.pop(ticket, None)
        self._note_competing(client)
        if not ticket.request.running:
            client.send(ticket.answer(grant, self.is_contended))

    def _note_competing(self, client: Client) -> None:
        if not client.waiting or client.suspended:
            self._competing.pop(client, None)
        elif client not in self._competing:
            # Time spent away earns no credit, and time served alone is no debt.
            served = [other.served for other in self._competing]
            if served:
                client.served = min(
                    max(client.served, max(served) - 2 * FAIR_SLACK)
                    if client.recorded
                    else min(served),
                    max(served),
                )
            self._competing[client] = None

    # Releases

    def _release(self, ticket: Ticket, reports: Sequence[protocol.Report], lingers: bool) -> None:
        if ticket.request.running and not ticket.device:
            ticket.device, ticket.started = ticket.options[0].device, ticket.arrival
        work, now, user = ticket.work, perf_counter(), ticket.client.user
        for position, report in enumerate(reports if ticket.device else ()):
            if report.work is not None:
                self.check(user, work := report.work.as_work())
            # A stream of tiny launches teaches nothing after its first.
            if position and 0 < report.seconds < _TEACHES_SECONDS:
                self._unrecorded.append((ticket, report, work, now))
            else:
                self.record()
                user.broker.learn(run := self._run(ticket, report, work, now), ticket.device)
                user.broker.record([run] * self.keeps_history, ticket.device)
            self.finished += report.repeats
        if lingers and ticket.token and ticket.grant is not None:
            ticket.orphaned = True
        else:
            self.end(ticket)

    def record(self, most: float = math.inf) -> bool:
        """Store runs that were put off so that no grant waits for them. True if more are left."""
        for _ in range(int(min(most, len(self._unrecorded)))):
            later = self._unrecorded.popleft()
            later[0].client.user.broker.recorder.record(self._run(*later))
        return bool(self._unrecorded)

    def run_ids(self, count: int) -> int:
        """The first of so many new ones."""
        self._last_run += count
        return self._last_run - count + 1

    def _run(self, ticket: Ticket, r: protocol.Report, work: Work, now: float) -> Run:
        client, id = ticket.client, self.run_ids(r.repeats)
        end = max(now - r.ago - client.user.broker.epoch, 0.0)
        start = max(end - (r.held or now - ticket.started), 0.0)
        arrival = max(
            start - (ticket.started - ticket.arrival if r.waited is None else r.waited), 0.0
        )
        after = (
            tuple(client.recorded[job] for job in r.after if job in client.recorded)
            if r.after
            else ()
        )
        client.recorded[r.job + r.repeats - 1] = self._last_run
        uses = tuple(
            [
                Use(a and (client.number << 40 | a % 2**40), abs(n) % 2**63, w)
                for a, n, w in r.arrays
            ]
        )
        key = self.scheduler.view.devices[ticket.device].key
        variant = ticket.variant if r.variant is None else r.variant
        seconds, needs = r.seconds and max(r.seconds, 1e-9), None
        if (booking := ticket.booking) is not None and not booking.needs.is_one_device:
            self.scheduler.packer.bookings.count_sharing(now)
            variant, seconds = sharing.as_filed(booking, variant, seconds, now)
            needs = booking.needs._replace(among=(), busy_cores=0, estimate=0.0)
        predicted = ticket.predicted if r.predicted_seconds is None else r.predicted_seconds
        times = (
            arrival,
            start,
            end,
            seconds,
            r.transfer_seconds,
            r.build_seconds,
        )
        priority, allowed = ticket.request.priority, tuple(ticket.names)
        if variant == PIECES:  # a helper's request is not its launch's
            priority, allowed = priority * (priority != HELPING), ()
        rest = (priority, after, uses, allowed, ticket.owner, r.repeats)
        is_ours = client.user.uid == os.getuid()  # the others' histories are in our folder
        notes = (
            ticket.reason,
            ticket.title * is_ours,
            r.error if is_ours else "it failed" * bool(r.error),
        )
        return Run(id, work, key, variant, *times, r.moved_bytes, predicted, *rest, *notes, needs)

    def end(self, ticket: Ticket) -> None:
        client, now = ticket.client, perf_counter()
        del client.tickets[ticket.request.id]
        if ticket.grant is not None:
            if ticket.grant.device is not None:
                client.served += ticket.weight * (now - ticket.started)
                client.user.device_seconds += ticket.weight * (now - ticket.started)
                self.power.worked(ticket.device, now - ticket.started, now)
                self.timeline.add(ticket, now)
                self.bars.forget([ticket.grant.device.chip])
            self.scheduler.finish(ticket, now)
        elif ticket in client.waiting:
            del client.waiting[ticket]
            self._programs.pop(ticket, None)
            self._note_competing(client)
            self.scheduler.cancel(ticket, now)


def _device_of(client: Client, name: str) -> str:
    if (id := client.devices.get(name)) is None:
        raise DaemonError(f"the device {name!r} is not one of {', '.join(client.devices)}")
    return id


def _furthest_behind(clients: Sequence[Client]) -> Ticket | None:
    last = min(clients, key=lambda client: client.served)
    lead = max(client.served for client in clients) - last.served
    return next(iter(last.waiting)) if lead > FAIR_SLACK else None

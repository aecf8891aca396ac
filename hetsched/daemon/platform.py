"""Serving programs that run on hetsched's OpenCL platform, with leases for their queues."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from time import perf_counter

from msgspec.structs import replace

from hetsched.broker import protocol, records
from hetsched.core import holding
from hetsched.core.jobs import Grant
from hetsched.core.values import PIECES, Option
from hetsched.daemon import scouting
from hetsched.daemon.attachments import Attachment, Queue, Shape
from hetsched.daemon.clients import Client, Ticket
from hetsched.daemon.coordinator import Coordinator
from hetsched.daemon.filing import Filing, Heard, variant_of
from hetsched.daemon.programs import Program
from hetsched.errors import DaemonError

_FIRST_HELP = 1 << 62
"""Helpers' leases are numbered from here, far from the client's own numbers."""
_HELPS = "it was idle, and took a share of the work"
_SECOND_THOUGHTS_SECONDS = 0.05
"""So often a request that still waits is weighed again."""


class _LeaseTicket(Ticket):
    attachment: Attachment
    queue: Queue


class _QueueTicket(_LeaseTicket):
    preemptible = True
    message: protocol.Launches
    outlook: holding.Outlook
    platforms: "Platforms"
    weighed = 0.0

    def answer(self, grant: Grant, contended: bool) -> records.Lease:
        return self.platforms.lease(self, grant, contended)


class Platforms:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._scheduler = coordinator, coordinator.scheduler
        self.filing = Filing(coordinator)
        self._attached: dict[Client, Attachment] = {}
        self._waiting: dict[_QueueTicket, None] = {}
        self._recallable: dict[_LeaseTicket, None] = {}
        self._helps = itertools.count(_FIRST_HELP)

    def handle(self, client: Client, message: protocol.FromPlatform) -> None:
        self._coordinator.heard(client)
        if isinstance(message, protocol.Attach):
            self._attached[client] = Attachment(self._coordinator, client, message)
        elif isinstance(message, protocol.Described):
            client.user.descriptions[message.digest] = message
        elif (attachment := self._attached.get(client)) is None:
            raise DaemonError("a platform must first attach")
        elif isinstance(message, protocol.Program):
            program = Program(message.id, message.digest, client.user.descriptions)
            attachment.programs[message.id] = program
        elif isinstance(message, protocol.Need):
            view = self._scheduler.update_view(perf_counter())
            client.send(
                records.Prepare(message.program, scouting.first_device(attachment, message, view))
            )
        elif isinstance(message, protocol.Launches):
            self._request(attachment, message)
        elif isinstance(message, protocol.Built):
            self._hear_build(attachment, message)
        elif isinstance(message, protocol.LeftOut):
            reasons = attachment.program(message.program).left_out.setdefault(
                message.name[:256], {}
            )
            reasons |= dict.fromkeys(
                attachment.among(1 << message.device), protocol.from_bytes(message.why[:256])
            )
        elif isinstance(ticket := client.tickets.get(message.id), _LeaseTicket):
            self._hear_runs(ticket, message.runs)
            if message.last:
                self._coordinator.end(ticket)

    def leave(self, client: Client) -> None:
        self._attached.pop(client, None)

    def tend(self, most_runs: int) -> bool:
        """Call after each round of decisions. True if more runs could be filed at once."""
        contended, now = self._coordinator.is_contended, perf_counter()
        for held in [t for t in self._recallable if t.done or contended]:
            del self._recallable[held]
            if not held.done:
                seconds = holding.SHARED_SECONDS * isinstance(held, _QueueTicket)
                terms = _ns(seconds), _ns(holding.SHARED_IDLE_SECONDS)
                held.client.send(records.Recall(held.request.id, *terms))
        for ticket in list(self._waiting):
            if ticket not in ticket.client.waiting:
                del self._waiting[ticket]
            elif now - ticket.weighed > _SECOND_THOUGHTS_SECONDS:
                ticket.weighed = now
                with contextlib.suppress(DaemonError):  # then its first weighing stands
                    self._weigh(ticket)
                    self._scheduler.refresh(ticket, now)
        return self.filing.file(most_runs)

    @property
    def wake_at(self) -> float | None:
        return min((t.weighed + _SECOND_THOUGHTS_SECONDS for t in self._waiting), default=None)

    def _hear_build(self, attachment: Attachment, built: protocol.Built) -> None:
        """Requests that are waiting may now have that device too."""
        program, bit = attachment.program(built.program), 1 << built.device
        if not built.succeeded or not (ids := attachment.among(bit)):
            return
        if not program.build_seconds:
            program.build_seconds = max(built.ns, 1) / 1e9
            attachment.unfiled_builds += program.build_seconds
            scouting.prepare_early(attachment, program, ids[0])
        for ticket in (t for t in self._waiting if t.attachment is attachment):
            for launched in (each for each in ticket.message.next if each.program == program.id):
                launched.built, launched.untried = launched.built | bit, launched.untried & ~bit
                ticket.message.able |= bit * (launched is ticket.message.next[0])
                ticket.weighed = 0.0

    # Requests

    def _launches(
        self, attachment: Attachment, all: Iterable[protocol.Launched], scale: float
    ) -> list[holding.Launches]:
        """One for each kernel, at the size of its last."""
        counts: dict[int, float] = {}
        last = {}
        for each in all:
            count = each.count * scale * each.share_ppm / 10**6
            counts[each.kernel], last[each.kernel] = counts.get(each.kernel, 0.0) + count, each
        found = []
        for kernel, each in last.items():
            self._coordinator.check(
                attachment.user, work := attachment.program(each.program).work(each)
            )
            splits = attachment.splits(each)
            found.append(
                holding.Launches(kernel, work, counts[kernel], attachment.among(each.built), splits)
            )
        return found

    def _request(self, attachment: Attachment, message: protocol.Launches) -> None:
        request = replace(attachment.request, id=message.id)
        ticket = self._coordinator.new_ticket(_QueueTicket, attachment.client, request)
        ticket.message, ticket.attachment, ticket.platforms = message, attachment, self
        ticket.deadline = attachment.deadline
        ticket.queue = attachment.queues.setdefault(message.queue, Queue())
        self._weigh(ticket)
        self._waiting[ticket] = None
        self._coordinator.admit(ticket)

    def _weigh(self, ticket: _QueueTicket) -> None:
        attachment, message = ticket.attachment, ticket.message
        view = self._scheduler.update_view(now := perf_counter())
        scale = max(message.waiting / sum(each.count for each in message.next), 1.0)
        first, *rest = self._launches(attachment, message.next, scale)
        if not (able := attachment.among(message.able)):
            raise DaemonError(
                "it serves none of the devices that can run this program. Start the program again"
            )
        # A launch does not try a device that a probe could, unless it or another queue would wait.
        tried = [id for id in able if attachment.price(first.work, Option(id)).kernel_samples]
        idle = [id for id in tried or [ticket.queue.device] if id in able and not view.wait(id)]
        if idle and all(other is ticket or other.grant or other.done for other in self._waiting):
            able = [id for id in able if id in tried or not attachment.are_apart(id, idle[0])]
        missing = {
            id: n for id, n in zip(attachment.ids, message.missing, strict=False) if id in able
        }
        ticket.outlook = holding.Outlook(
            [first._replace(devices=able), *rest], missing, ticket.queue, attachment.price
        )
        ticket.work, ticket.options, ticket.weighed = first.work, ticket.outlook.options, now
        ticket.names = {id: id for id in able}
        ticket.divides = all(each.splits for each in (first, *rest))
        wait = now - ticket.arrival + min(map(view.wait, able))
        scouting.consider_builds(attachment, message.next, ticket.outlook.seconds, wait)

    def lease(self, ticket: _QueueTicket, grant: Grant, contended: bool) -> records.Lease:
        """Also sends what must come before it."""
        attachment, message, outlook = ticket.attachment, ticket.message, ticket.outlook
        attachment.program(message.next[0].program).waited_seconds += grant.time - ticket.arrival
        free = [] if contended or ticket.grant is None else self._free_beside(ticket)
        for launched in message.next:
            scouting.advise(attachment, launched, free)
        helpers: list[str] = []
        for id in free:
            is_apart = all(attachment.are_apart(id, other) for other in helpers)
            if is_apart and outlook.could_use_help(message.waiting):
                helpers.append(id)
                with contextlib.suppress(DaemonError):  # it has too many requests open
                    self._offer_help(ticket, id)
        terms = outlook.terms(grant, ticket.device, contended, bool(helpers))
        ticket.queue.recent = ()
        if not contended:
            self._recallable[ticket] = None
        times = terms.seconds, terms.idle_seconds, holding.SPARE_SECONDS, holding.LONGEST_SECONDS
        seconds, idle, spare, stands = map(_ns, times)
        pairs = [
            n
            for k in outlook.kernels
            for n in (k, _ns(terms.covered[k]) if k in terms.covered else 0)
        ]
        position = attachment.ids.index(ticket.device)
        return records.Lease(ticket.request.id, position, seconds, idle, spare, stands, pairs)

    def _free_beside(self, ticket: _LeaseTicket) -> list[str]:
        """The client's other devices that nobody else holds."""
        held = [
            id
            for id, grant in self._scheduler.running.items()
            if not isinstance(job := grant.job, Ticket)
            or job.client is not ticket.client
            or job.preemptible
        ]
        attachment, packer = ticket.attachment, self._scheduler.packer
        wanted = packer.bookings.holders.keys() | packer.closed.keys()
        return [
            id
            for id in attachment.ids
            if id
            and all(attachment.are_apart(id, h) for h in held)
            and wanted.isdisjoint(attachment.devices[id].resources)
        ]

    def _offer_help(self, lead: _QueueTicket, id: str) -> None:
        if id in self._scheduler.running:
            return  # it still ends a piece under the last lease
        request = replace(lead.request, id=next(self._helps))
        ticket = self._coordinator.new_ticket(_LeaseTicket, lead.client, request)
        ticket.attachment, ticket.queue, ticket.work = lead.attachment, lead.queue, lead.work
        ticket.options, ticket.names = (Option(id, variant=PIECES),), {id: id}
        self._coordinator.seat(ticket, _HELPS)
        self._recallable[ticket] = None
        lead.client.send(records.Help(request.id, lead.attachment.ids.index(id), lead.request.id))

    def _hear_runs(self, ticket: _LeaseTicket, runs: Sequence[protocol.Launched]) -> None:
        """Each shape's last run is learned at once. The rest must not hold up the next lease."""
        attachment, queue, now = ticket.attachment, ticket.queue, perf_counter()
        runs = [each for each in runs if attachment.among(1 << each.device)]
        if not ticket.device or not runs:
            return
        real = self._launches(attachment, (each for each in runs if not each.is_probe), 1.0)
        queue.recent = list({each.kernel: each for each in (*queue.recent, *real)}.values())
        last = {(each.shape, each.device): each for each in runs}
        for each in runs:
            program, learned = attachment.program(each.program), None
            if not each.is_probe:
                program.busy_seconds += each.seconds
                attachment.busy_seconds += each.seconds
                attachment.shapes.setdefault(each.shape, Shape()).busy_seconds += each.seconds
                queue.steady_seconds += each.seconds
                self._coordinator.finished += each.count * isinstance(ticket, _QueueTicket)
            if last[each.shape, each.device] is each:
                self._coordinator.check(attachment.user, learned := program.work(each))
                key = attachment.devices[attachment.ids[each.device]].key
                attachment.user.broker.predictor.observe(
                    learned, key, variant_of(each), max(each.ns, 1) / 1e9
                )
            self.filing.add(Heard(ticket, attachment, queue, program, each, now, learned))
        long = [each for each in last.values() if each.ns >= holding.WORTH_SHARING_SECONDS * 1e9]
        free = [] if self._coordinator.is_contended or not long else self._free_beside(ticket)
        scouting.consider_builds(attachment, long, 0.0, 0.0)
        for each in long:
            scouting.advise(attachment, each, free)


def _ns(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)

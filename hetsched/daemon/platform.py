"""Serving programs that run on hetsched's OpenCL platform: leases for their queues, builds for
further devices, and filing their times.
"""

import concurrent.futures
import itertools
import math
import os
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from hetsched.broker import protocol
from hetsched.core import leases
from hetsched.core.jobs import Grant
from hetsched.core.records import Run
from hetsched.core.values import Cost, Option, Work
from hetsched.daemon.clients import Client, Ticket, User
from hetsched.daemon.coordinator import Coordinator
from hetsched.daemon.programs import Program, from_bytes
from hetsched.daemon.reader import Reader
from hetsched.errors import DaemonError
from hetsched.predict.predictor import MAX_SHAPES

_REMEMBERED = 4096
"""Programs and queues of one client. One that was forgotten is scheduled as a stranger."""
_MAX_UNFILED = 50_000
"""Runs that wait for their programs to be read. Older ones are dropped."""
_CLOSING_SECONDS = 5.0
"""For programs that are still being read. Their runs are then filed by their text."""


@dataclass
class _Queue(leases.Tenancy):
    last_run: int = 0


@dataclass
class _Attachment:
    ids: list[str]
    """The daemon's id for each of the client's devices; empty for one that it does not serve."""
    user: User
    request: protocol.Request
    """What all of its requests share."""
    deadline: float
    programs: LRUCache[int, Program] = field(default_factory=lambda: LRUCache(_REMEMBERED))
    queues: LRUCache[int, _Queue] = field(default_factory=lambda: LRUCache(_REMEMBERED))

    def among(self, bits: int) -> list[str]:
        return [id for position, id in enumerate(self.ids) if id and bits >> position & 1]

    def program(self, id: int) -> Program:
        return self.programs.get(id) or self.programs.setdefault(
            id, Program(protocol.Program(id), None)
        )


class _QueueTicket(Ticket):
    preemptible = True
    message: protocol.Launches
    attachment: _Attachment
    queue: _Queue
    outlook: leases.Outlook
    recallable: dict["_QueueTicket", None]

    def answer(self, grant: Grant, contended: bool) -> protocol.Message:
        terms = self.outlook.terms(grant, self.device, contended)
        if not contended:
            self.recallable[self] = None
        self.attachment.program(self.message.next[0].program).waited_seconds += (
            grant.time - self.arrival
        )
        self.queue.recent = ()
        pairs = (
            (k, _ns(terms.covered[k]) if k in terms.covered else 0) for k in self.outlook.kernels
        )
        times = terms.seconds, terms.idle_seconds, leases.SPARE_SECONDS, leases.LONGEST_SECONDS
        seconds, idle, spare, stands = map(_ns, times)
        position = self.attachment.ids.index(self.device)
        kernels = list(itertools.chain.from_iterable(pairs))
        return protocol.Lease(self.request.id, position, seconds, idle, spare, stands, kernels)


class _Unfiled(NamedTuple):
    ticket: _QueueTicket
    program: Program
    launched: protocol.Launched
    heard: float
    learned: Work | None


class Platforms:
    def __init__(self, coordinator: Coordinator, folder: Path) -> None:
        self._coordinator = coordinator
        self._devices = coordinator.scheduler.view.devices
        self._reader = Reader(folder)
        self._attached: dict[Client, _Attachment] = {}
        self._being_read: dict[Program, Client] = {}
        self._unfiled: deque[_Unfiled] = deque(maxlen=_MAX_UNFILED)
        self._recallable: dict[_QueueTicket, None] = {}

    def handle(self, client: Client, message: protocol.FromPlatform) -> None:
        self._coordinator.heard(client)
        if isinstance(message, protocol.Attach):
            known = {device.key: id for id, device in self._devices.items()}
            ids, title = (
                [known.get(key, "") for key in message.devices],
                from_bytes(message.title)[:256],
            )
            request = protocol.Request(
                0, protocol.WorkSpec(""), priority=message.priority, title=title
            )
            self._attached[client] = _Attachment(
                ids, client.user, request, message.deadline_ns / 1e9 or math.inf
            )
        elif (attachment := self._attached.get(client)) is None:
            raise DaemonError("a platform must first attach")
        elif isinstance(message, protocol.Program):
            # Reading another user's source would open the headers that it names, with our rights.
            reader = None if client.user.account else self._reader
            program = attachment.programs[message.id] = Program(message, reader)
            if program.reading is not None:
                self._being_read[program] = client
                self._take_readings()
        elif isinstance(message, protocol.Launches):
            self._take_readings()
            self._request(client, attachment, message)
        elif isinstance(message, protocol.Built):
            self._widen(client, message)
        elif isinstance(ticket := client.tickets.get(message.id), _QueueTicket):
            self._hear_runs(ticket, message.runs)
            if message.last:
                self._coordinator.end(ticket)

    def leave(self, client: Client) -> None:
        self._attached.pop(client, None)

    def tend(self, most_runs: int) -> bool:
        """Call after each round of decisions. True if more runs could be filed at once."""
        self._take_readings()
        contended = self._coordinator.is_contended
        for ticket in [t for t in self._recallable if t.done or contended]:
            del self._recallable[ticket]
            if not ticket.done:
                terms = _ns(leases.SHARED_SECONDS), _ns(leases.SHARED_IDLE_SECONDS)
                ticket.client.send(protocol.Recall(ticket.request.id, *terms))
        for _ in range(most_runs):
            if not self._unfiled or self._unfiled[0].program in self._being_read:
                return False
            self._file(*self._unfiled.popleft())
        return True

    def close(self) -> None:
        readings = [program.reading for program in self._being_read if program.reading]
        concurrent.futures.wait(readings, _CLOSING_SECONDS)
        self._take_readings()
        self._being_read.clear()
        self.tend(_MAX_UNFILED)
        self._reader.close()

    # Programs

    def _take_readings(self) -> None:
        for program, client in list(self._being_read.items()):
            if program.reading is None or not program.reading.done():
                continue
            del self._being_read[program]
            program.kernels = program.reading.result()
            for name, kernel in program.kernels.items():
                steering = sum(1 << position for position, *_ in kernel.steering) % 2**64
                client.send(
                    protocol.Analysis(
                        program.id, name, kernel.arguments, kernel.read_only, steering
                    )
                )

    def _earlier_gain(self, user: User, program: Program, here: str, there: str) -> float:
        keys = self._devices[here].key, self._devices[there].key
        if keys not in program.earlier_gains and program.kernels:
            kernels = [kernel.key for kernel in program.kernels.values()]
            shapes = {
                (s.work, s.device): s
                for s in user.broker.recorder.shapes(kernels, MAX_SHAPES)
                if s.recent
            }
            pairs = (
                (own, shapes.get((work, keys[1])))
                for (work, key), own in shapes.items()
                if key == keys[0]
            )
            program.earlier_gains[keys] = sum(
                (own.runs + other.runs) * max(min(own.recent) - min(other.recent), 0.0)
                for own, other in pairs
                if other
            )
        return program.earlier_gains.get(keys, 0.0)

    def _consider_builds(self, ticket: _QueueTicket) -> None:
        attachment, view = (
            ticket.attachment,
            self._coordinator.scheduler.update_view(perf_counter()),
        )
        wait = min(view.wait(option.device) for option in ticket.options)
        for launched in ticket.message.next:
            program, built = attachment.program(launched.program), attachment.among(launched.built)
            for id in attachment.among(launched.untried) if built and program.is_portable else ():
                work = program.work(launched)
                here = min(
                    (self._price(ticket.client.user, work, Option(own)) for own in built),
                    key=lambda cost: cost.seconds,
                )
                # Another runtime on the same cores is no way round a wait.
                apart = (
                    not self._devices[id].resources & self._devices[here.option.device].resources
                )
                if leases.is_worth_building(
                    launched.build_ns / 1e9,
                    program.busy_seconds + ticket.outlook.seconds,
                    (program.waited_seconds + wait) * apart,
                    here,
                    self._price(ticket.client.user, work, Option(id)),
                    self._earlier_gain(attachment.user, program, here.option.device, id),
                ):
                    ticket.client.send(protocol.Prepare(program.id, attachment.ids.index(id)))

    def _widen(self, client: Client, built: protocol.Built) -> None:
        """Requests that are waiting may now have that device too."""
        for ticket in client.waiting:
            if isinstance(ticket, _QueueTicket):
                for launched in (
                    each for each in ticket.message.next if each.program == built.program
                ):
                    launched.built |= 1 << built.device
                ticket.message.able |= ticket.message.next[0].built & 1 << built.device
                self._weigh(ticket)
                self._coordinator.scheduler.refresh(ticket, perf_counter())

    # Leases

    def _price(self, user: User, work: Work, option: Option) -> Cost:
        return user.broker.price(work, self._devices[option.device], option)

    def _launches(
        self, attachment: _Attachment, all: Iterable[protocol.Launched], scale: float
    ) -> list[leases.Launches]:
        """One for each kernel, at the size of its last."""
        counts: dict[int, float] = {}
        last = {}
        for each in all:
            counts[each.kernel], last[each.kernel] = (
                counts.get(each.kernel, 0.0) + each.count * scale,
                each,
            )
        found = []
        for kernel, each in last.items():
            self._coordinator.check(
                attachment.user, work := attachment.program(each.program).work(each)
            )
            found.append(
                leases.Launches(kernel, work, counts[kernel], attachment.among(each.built))
            )
        return found

    def _request(self, client: Client, attachment: _Attachment, message: protocol.Launches) -> None:
        request = replace(attachment.request, id=message.id)
        ticket = self._coordinator.new_ticket(_QueueTicket, client, request)
        ticket.message, ticket.attachment, ticket.recallable = message, attachment, self._recallable
        ticket.deadline = attachment.deadline
        ticket.queue = attachment.queues.setdefault(message.queue, _Queue())
        self._weigh(ticket)
        self._consider_builds(ticket)
        self._coordinator.admit(ticket)

    def _weigh(self, ticket: _QueueTicket) -> None:
        attachment, message = ticket.attachment, ticket.message
        scale = max(message.waiting / sum(each.count for each in message.next), 1.0)
        first, *rest = self._launches(attachment, message.next, scale)
        able = attachment.among(message.able)
        if not able:
            raise DaemonError(
                "it serves none of the devices that can run this program. Start the program again"
            )
        if not attachment.program(message.next[0].program).is_portable:
            able = [ticket.queue.device if ticket.queue.device in able else able[0]]
        missing = {
            id: n for id, n in zip(attachment.ids, message.missing, strict=False) if id in able
        }
        ticket.outlook = leases.Outlook(
            [first._replace(devices=able), *rest],
            missing,
            ticket.queue,
            partial(self._price, attachment.user),
        )
        ticket.work, ticket.options = first.work, ticket.outlook.options
        ticket.names = {id: id for id in able}

    def _hear_runs(self, ticket: _QueueTicket, runs: Sequence[protocol.Launched]) -> None:
        """Each kernel's last run is learned at once. The rest must not hold up the next lease."""
        if not ticket.device:
            return
        attachment, now, key = ticket.attachment, perf_counter(), self._devices[ticket.device].key
        recent = self._launches(attachment, runs, 1.0)
        ticket.queue.recent = recent
        works = {each.kernel: each.work for each in recent}
        last = {each.kernel: each for each in runs}
        for each in runs:
            program, seconds = attachment.program(each.program), each.count * each.ns / 1e9
            program.busy_seconds += seconds
            ticket.queue.steady_seconds += seconds
            self._coordinator.finished += each.count
            learned = works[each.kernel] if last[each.kernel] is each else None
            if learned:
                attachment.user.broker.predictor.observe(learned, key, "", max(each.ns, 1) / 1e9)
            self._unfiled.append(_Unfiled(ticket, program, each, now, learned))

    def _file(
        self,
        ticket: _QueueTicket,
        program: Program,
        launched: protocol.Launched,
        heard: float,
        learned: Work | None,
    ) -> None:
        work, key, predictor = (
            program.work(launched),
            self._devices[ticket.device].key,
            ticket.client.user.broker.predictor,
        )
        try:
            self._coordinator.check(ticket.client.user, work)
        except DaemonError:
            return  # another client has filed other work under this kernel's name
        seconds, moving = max(launched.ns, 1) / 1e9, launched.moving_ns / 1e9
        predicted = (
            ticket.predicted
            if work == ticket.work
            else self._price(ticket.client.user, work, Option(ticket.device)).prediction.seconds
        )
        if work != learned:
            predictor.observe(work, key, "", seconds)
        predictor.observe_costs(key, launched.moved_bytes, moving, 0.0)
        start = max(
            heard - launched.began_ns_ago / 1e9 - moving - ticket.client.user.broker.epoch, 0.0
        )
        arrival = min(max(ticket.arrival - ticket.client.user.broker.epoch, 0.0), start)
        id, queue = self._coordinator.run_ids(launched.count), ticket.queue
        after, queue.last_run = (queue.last_run,) * bool(queue.last_run), id + launched.count - 1
        times = arrival, start, start + moving + launched.count * seconds, seconds, moving, 0.0
        rest = after, (), tuple(filter(None, ticket.attachment.ids)), ticket.owner, launched.count
        ticket.client.user.broker.recorder.record(
            Run(
                id,
                work,
                key,
                "",
                *times,
                launched.moved_bytes,
                predicted,
                ticket.request.priority,
                *rest,
                ticket.grant.why if ticket.grant else "",
                ticket.title * (ticket.client.user.uid == os.getuid()),
            )
        )


def _ns(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)

"""A process on the platform, as the daemon knows it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from cachetools import LRUCache

from hetsched.broker import protocol
from hetsched.core import holding
from hetsched.core.values import Cost, Device, Option, Work
from hetsched.daemon.clients import Client
from hetsched.daemon.coordinator import Coordinator
from hetsched.daemon.programs import Program
from hetsched.opencl.cores import THREAD_LIMITS

_REMEMBERED = 4096
"""Programs, queues and shapes of one client. One that was forgotten is treated as a stranger."""


@dataclass
class Queue(holding.Tenancy):
    last_run: int = 0


@dataclass
class Shape:
    """Of the launches of one kernel with the same sizes."""

    busy_seconds: float = 0.0
    told: frozenset[str] = frozenset()
    """The devices whose times the client has."""
    probed_at: float = 0.0
    """Its `busy_seconds` when a probe was last asked for."""


class Attachment:
    def __init__(self, coordinator: Coordinator, client: Client, message: protocol.Attach) -> None:
        self.client, self.user = client, client.user
        self.devices: Mapping[str, Device] = coordinator.scheduler.view.devices
        known = {device.key: device for device in self.devices.values()}
        self.ids = [
            coordinator.known(_with_threads(known[seat.key], seat.threads), client, False).id
            if seat.key in known
            else ""
            for seat in message.seats
        ]
        """The daemon's id for each of the client's devices; empty if it does not serve that."""
        title = protocol.from_bytes(message.title)[:256]
        self.request = protocol.Request(
            0, protocol.WorkSpec(""), priority=message.priority, title=title
        )
        """What all of its requests share."""
        self.deadline = message.deadline_ns / 1e9 or math.inf
        self.busy_seconds, self.may_split = 0.0, message.may_split
        self.unfiled_builds = 0.0
        """Seconds of the builds that the program waited for. They go into its next run's record."""
        self.laid_until: dict[str, float] = {}
        """By device. Kernels that took turns are reported in sums, which are filed end to end."""
        self.programs = LRUCache[int, Program](_REMEMBERED)
        self.queues = LRUCache[int, Queue](_REMEMBERED)
        self.shapes = LRUCache[int, Shape](_REMEMBERED)

    def among(self, bits: int) -> list[str]:
        return [id for position, id in enumerate(self.ids) if id and bits >> position & 1]

    def program(self, id: int) -> Program:
        return self.programs.get(id) or self.programs.setdefault(id, Program(id, "", {}))

    def splits(self, launched: protocol.Launched) -> bool:
        return self.may_split and self.program(launched.program).kernel(launched.name).splits

    def price(self, work: Work, option: Option) -> Cost:
        return self.user.broker.price(work, self.devices[option.device], option)

    def are_apart(self, a: str, b: str) -> bool:
        """Whether they can work at once, unlike two runtimes on the same cores."""
        return not self.devices[a].resources & self.devices[b].resources


def _with_threads(device: Device, threads: int) -> Device:
    """A program's variables may limit a CPU runtime's threads, which makes it another device."""
    if device.vendor not in THREAD_LIMITS or not 0 < threads <= len(device.cores):
        return device
    limit = f" with {threads} threads" * (threads != len(device.cores))
    key = re.sub(r" with \d+ threads$", "", device.key) + limit
    return replace(device, key=key, model=f"{device.model.rpartition('|')[0]}|{threads} cores")

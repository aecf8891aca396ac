"""Filing the runs of the platform's clients, once their kernels' identities are known."""

import os
from collections import deque
from time import perf_counter
from typing import NamedTuple

from hetsched.broker import protocol
from hetsched.core.records import MAX_NOTE_CHARACTERS, PROBED, TUNED, Run
from hetsched.core.values import PIECES, Option, Work
from hetsched.daemon.attachments import Attachment, Queue
from hetsched.daemon.clients import Ticket
from hetsched.daemon.coordinator import Coordinator
from hetsched.daemon.programs import Program
from hetsched.errors import DaemonError

_MAX_UNFILED = 50_000
"""Runs that wait for their programs to be described. Older ones are dropped."""
_PATIENCE_SECONDS = 120.0
"""For a description. A planner on a busy machine may be that far behind."""


class Heard(NamedTuple):
    ticket: Ticket
    attachment: Attachment
    queue: Queue
    program: Program
    launched: protocol.Launched
    time: float
    learned: Work | None
    """What the predictor has been told of it already."""


def variant_of(launched: protocol.Launched) -> str:
    return PIECES if launched.share_ppm < 10**6 else ""


class Filing:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._unfiled = deque[Heard](maxlen=_MAX_UNFILED)
        self.add = self._unfiled.append

    @property
    def is_behind(self) -> bool:
        return bool(self._unfiled)

    @property
    def seconds_behind(self) -> float:
        return perf_counter() - self._unfiled[0].time if self._unfiled else 0.0

    def file(self, most: int = _MAX_UNFILED, patience: float = _PATIENCE_SECONDS) -> bool:
        """True if more runs could be filed at once."""
        for _ in range(most):
            if not self._unfiled:
                return False
            first = self._unfiled[0]
            if first.program.kernels is None and perf_counter() - first.time < patience:
                return False
            self._file(self._unfiled.popleft())
        return True

    def _file(self, heard: Heard) -> None:
        ticket, attachment, queue, program, launched, time, learned = heard
        work, id, broker = (
            program.work(launched),
            attachment.ids[launched.device],
            attachment.user.broker,
        )
        try:
            self._coordinator.check(attachment.user, work)
        except DaemonError:
            return  # another client has filed other work under this kernel's name
        key, variant = attachment.devices[id].key, variant_of(launched)
        seconds, moving = max(launched.ns, 1) / 1e9, launched.moving_ns / 1e9
        predicted = ticket.predicted
        if (work, id) != (ticket.work, ticket.device):
            predicted = attachment.price(work, Option(id)).prediction.seconds
        if work != learned:
            broker.predictor.observe(work, key, variant, seconds)
        broker.predictor.observe_costs(key, launched.moved_bytes, moving, 0.0)
        start = max(time - launched.began_ns_ago / 1e9 - moving - broker.epoch, 0.0)
        length, laid_until = moving + launched.seconds, attachment.laid_until.get(id, 0.0)
        if launched.count > 1 or start < laid_until:
            start = max(start, min(laid_until, time - broker.epoch - length))
            attachment.laid_until[id] = start + length
        first = self._coordinator.run_ids(launched.count)
        after = (queue.last_run,) * bool(queue.last_run and not variant)
        if not launched.is_probe:
            queue.last_run = first + launched.count - 1
        why = (
            TUNED * (launched.tuned_on >> launched.device & 1)
            + ticket.reason
            + program.reasons(launched.name)
        )
        built, attachment.unfiled_builds = attachment.unfiled_builds, 0.0
        run = Run(
            first,
            work,
            key,
            variant,
            arrival=min(max(ticket.arrival - broker.epoch, 0.0), start),
            start=start,
            end=start + length,
            kernel_seconds=seconds,
            transfer_seconds=moving / launched.count,
            build_seconds=built,
            moved_bytes=launched.moved_bytes // launched.count,
            predicted_seconds=predicted,
            priority=ticket.request.priority,
            after=after,
            uses=(),
            allowed=() if variant else tuple(filter(None, attachment.ids)),
            owner=ticket.owner,
            repeats=launched.count,
            why=PROBED if launched.is_probe else why[:MAX_NOTE_CHARACTERS],
            title=ticket.title * (attachment.user.uid == os.getuid()),
        )
        broker.recorder.record(run)

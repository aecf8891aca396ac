"""Writing an invocation of `run` or `batch` into the journal, however it ends."""

import contextlib
import secrets
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from hetsched import titles
from hetsched.broker.protocol import named_kernel
from hetsched.commands.foreground import ForegroundJob
from hetsched.errors import HetschedError
from hetsched.history import journal
from hetsched.history.requests import Request
from hetsched.home import host_folder
from hetsched.textfile import printable

_MOST_CHARACTERS, _MOST_NOTES = 2000, 20


@contextlib.contextmanager
def journalled(
    alone: Sequence[str],
) -> Iterator[Callable[[Iterable[Request]], list[ForegroundJob]]]:
    """`alone` are hetsched's arguments for running the same on one device, called DEVICE.

    It gives the function that makes the invocation's jobs.
    """
    folder, began = host_folder(), time.monotonic()
    texts = [
        printable(shlex.join(["hetsched", *words])).replace("\n", " ")[:_MOST_CHARACTERS]
        for words in (sys.argv[1:], alone)
    ]
    title, alone_title = (titles.public(f"hetsched {alone[0]}", text) for text in texts)
    invocation = journal.Invocation(secrets.token_hex(4), title, alone_title, time.time())
    jobs: list[ForegroundJob] = []

    def jobs_of(requests: Iterable[Request]) -> list[ForegroundJob]:
        jobs.extend(ForegroundJob(id, request) for id, request in enumerate(requests, 1))
        for job in jobs:
            job.invocation = invocation.id
        return jobs

    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    titles.keep(folder, texts)
    journal.write(folder, invocation)
    status = None
    try:
        yield jobs_of
        status = jobs[0].status if alone[0] == "run" else int(any(job.status != 0 for job in jobs))
    except HetschedError as error:
        status = getattr(error, "status", 2)
        raise
    finally:
        ended = replace(invocation, seconds=time.monotonic() - began, status=status)
        journal.write(folder, _with_outcome(ended, [job for job in jobs if job.usage]))


def _with_outcome(invocation: journal.Invocation, ran: list[ForegroundJob]) -> journal.Invocation:
    if not ran:
        return invocation
    same = [(j.command.kernel, j.request.argv, j.request.variables, j.request.folder) for j in ran]
    notes = dict.fromkeys(printable(note) for job in ran for note in job.notes)
    return replace(
        invocation,
        work=named_kernel(repr(same)),
        working_seconds=max(j.began + j.seconds for j in ran) - min(j.began for j in ran),
        offered=tuple(dict.fromkeys(id for job in ran for id in job.offered)),
        used=tuple(dict.fromkeys(id for job in ran for id in job.device.split(",") if id)),
        per_launch=any(job.request.per_launch for job in ran),
        notes=tuple(notes)[:_MOST_NOTES],
        launches=sum(job.launches or 0 for job in ran if job.request.per_launch),
    )

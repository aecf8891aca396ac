"""What a user does with the queue. Each of these also gets a stalled queue going again."""

import contextlib
import re
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hetsched import titles
from hetsched.commands import options
from hetsched.commands.batch_file import naming
from hetsched.commands.queue import forkers, notices, orphans, queues, standing
from hetsched.commands.queue.files import QueueFiles, own_variables
from hetsched.commands.queue.listing import read_forecast
from hetsched.errors import HetschedError, HetschedWarning, UsageError
from hetsched.history.jobs import CANCELLED, DONE, FAILED, RUNNING, UNFINISHED, WAITING, Entry
from hetsched.history.requests import Request

_POLL_SECONDS = 0.05
_POLLS_PER_CHECK = 20
"""While waiting, the runner and the keepers are checked once in so many polls."""
_CLEANED = "`hetsched clean` removed it before its end was seen, so its success is not known."
_LOG_CHUNK = 1 << 16


def submit(files: QueueFiles, requests: Sequence[Request], source: Path | None = None) -> list[int]:
    """They are on disk when this returns. `source` is the file of their lines."""
    files.prepare()
    if files.store.unfinished() + len(requests) > options.MAX_JOBS:
        raise UsageError(
            f"The queue takes {options.MAX_JOBS:,} unfinished jobs. Wait for some, or cancel some."
        )
    variables, own = own_variables(), standing.Standing.own()
    firsts = [request for request in requests if not (request.member and request.member[0])]
    _check(files, firsts, variables, own, source)
    ids = files.store.add(requests, standing.stored(variables, own), files.is_slurm)
    with _later():
        _leave_forker(files, own)
        files.wake_runner()
    return ids


def _check(
    files: QueueFiles,
    requests: Sequence[Request],
    variables: dict[str, str],
    its: standing.Standing,
    source: Path | None = None,
) -> None:
    """Raises if one of them can never be met."""
    machine = None
    for request in requests:
        with naming(source, request.line):
            if files.is_slurm:
                from hetsched.commands.queue.slurm import survey

                survey.check(files, request)
            elif request.slurm or request.sbatch:
                raise UsageError("--slurm and --sbatch need `hetsched submit --slurm`.")
            elif request.asks_for_hardware or request.per_launch:
                from hetsched.commands.alternatives import check
                from hetsched.commands.queue import hardware

                machine = machine or hardware.machine_of(files)
                check(machine, request, variables, its.cores)


def _leave_forker(files: QueueFiles, own: standing.Standing) -> None:
    if not files.is_slurm and not forkers.able(files, own):
        with files.writing():
            forkers.own(files, own)


@contextlib.contextmanager
def _later() -> Iterator[None]:
    """For what the next command tries again."""
    try:
        yield
    except HetschedError as error:
        warnings.warn(f"The queue is standing still. {error}", HetschedWarning, stacklevel=3)


def _get_going(files: QueueFiles) -> None:
    orphans.tend(files)
    if files.store.unfinished():
        files.wake_runner()


def resume(files: QueueFiles) -> None:
    files.store.unfinished()  # a file that cannot even be read is an error
    with _later():
        _get_going(files)


def wait(
    files: QueueFiles, ids: Sequence[int], tell: Callable[[int, int], None] | None = None
) -> list[Entry]:
    """For those; or else for all that are unfinished now, with the failures that no wait has seen.

    Returns them as they ended. `tell` is given how many are left, and of how many.
    """
    if ids:
        entries = {entry.id: entry for entry in files.store.entries(ids)}
    else:
        found = files.store.entries(states=[*UNFINISHED, FAILED])
        entries = {entry.id: entry for entry in found if entry.reported < entry.attempt}
    revision = max((entry.revision for entry in entries.values()), default=0)
    left = {id for id, entry in entries.items() if entry.state in UNFINISHED}
    polls, total, is_news = _polls(files), len(left), True
    while left:
        if tell and is_news:
            tell(len(left), total)
        is_news = checked = next(polls)
        for entry in files.store.entries(since=revision):
            revision = max(revision, entry.revision)
            if entry.id in left and entry.state not in UNFINISHED:
                entries[entry.id], is_news = entry, True
                left.remove(entry.id)
        if checked:  # one may have ended and been cleaned away between two polls
            for id in left - files.store.ids():
                entries[id] = entries[id]._replace(state=FAILED, reason=_CLEANED)
                left.remove(id)
    return list(entries.values())


def _polls(files: QueueFiles) -> Iterator[bool]:
    """Gives True after each check."""
    with files.writing():
        if "error" in read_forecast(files):  # an earlier runner's
            files.forecast.unlink(missing_ok=True)
    while True:
        _get_going(files)
        for poll in range(_POLLS_PER_CHECK):
            time.sleep(_POLL_SECONDS)
            yield poll == _POLLS_PER_CHECK - 1
        if error := read_forecast(files).get("error"):
            files.forecast.unlink(missing_ok=True)
            raise UsageError(f"The runner could not start: {error} The jobs stay in the queue.")


def log(files: QueueFiles, id: int, follow: bool) -> Iterator[bytes]:
    """Of its latest attempt. With `follow`, until it has ended."""
    position, polls = 0, _polls(files)
    while True:
        ((_, (entry,)),) = queues.select([files], [str(id)])
        with (
            contextlib.suppress(FileNotFoundError),
            files.log(id, entry.attempt).open("rb") as file,
        ):
            file.seek(position)
            while data := file.read(_LOG_CHUNK):
                position += len(data)
                yield data
        if not follow or entry.state not in UNFINISHED:
            return
        next(polls)


def cancel(files: QueueFiles, entries: Sequence[Entry]) -> list[int]:
    """Returns when their processes have ended, with the ids of those that were unfinished."""
    jobs, store = [(entry.id, entry.attempt) for entry in entries], files.store
    ending = {"state": CANCELLED, "ended": time.time(), "reason": "It was cancelled."}
    with files.called_off(entries):
        ids = store.change(jobs, [WAITING], **ending)
    running = store.change(jobs, [RUNNING], cancelling=1)
    files.ring()
    notices.send(files, entries)
    while any(entry.cancelling for entry in store.entries(running, [RUNNING])):
        orphans.tend(files)  # which also tells their keepers
        if files.is_slurm:
            files.wake_runner()
        time.sleep(_POLL_SECONDS)
    resume(files)
    return sorted(ids + running)


def retry(files: QueueFiles, entries: Sequence[Entry]) -> list[int]:
    """They keep their ids, and their earlier logs."""
    if unfinished := [entry for entry in entries if entry.state in UNFINISHED]:
        raise UsageError(f"Job {unfinished[0].id} is still {unfinished[0].state}. Cancel it first.")
    ids = files.store.requeue([entry.id for entry in entries])
    with _later():
        _leave_forker(files, standing.Standing.own())
        files.wake_runner()
    return ids


def edit(files: QueueFiles, entries: Sequence[Entry], given: options.Options) -> list[int]:
    """Those that are waiting. Nothing is changed if one of them could then never run."""
    waiting = [entry for entry in entries if entry.state == WAITING]
    edited = {entry.id: options.applied(entry.request, given) for entry in waiting}
    if any(given.get(name) is not None for name in ("gpus", "cpus", "memory", "devices")):
        for id in {entry.environment for entry in waiting}:
            own = [edited[entry.id] for entry in waiting if entry.environment == id]
            _check(files, own, *standing.restored(files.store.environment(id)))
    with files.called_off([entry for entry in waiting if edited[entry.id] != entry.request]):
        ids = files.store.edit(list(edited), lambda entry: options.applied(entry.request, given))
    resume(files)
    return ids


def clean(files: QueueFiles, older_than: float, failed_too: bool) -> list[int]:
    """Remove ended jobs and their logs. A failed one stays while a job that follows it does."""
    from hetsched.history.store import Store

    entries, before = files.store.entries(), time.time() - older_than
    untold = {e.array.start for e in entries if e.request.notify and e.state in UNFINISHED}
    old = {
        e.id: e
        for e in entries
        if e.ended and e.ended <= before and (failed_too or e.state == DONE)
        if e.array.start not in untold
    }
    for entry in reversed(entries):
        for id in entry.request.after if entry.id not in old else ():
            if id in old and old[id].state != DONE:
                del old[id]
    with files.writing():
        for id, entry in old.items():  # first, since a full disk has no room for the change
            for attempt in range(1, entry.attempt + 1):
                files.log(id, attempt).unlink(missing_ok=True)
        removed = files.store.remove([(id, e.attempt) for id, e in old.items()]) if old else []
        files.ring()
        kept = {str(entry.id) for entry in entries} - set(map(str, removed))

        def is_stale(when: float, text: str) -> bool:
            return job[1] not in kept if (job := re.match(r"#(\d+)", text)) else when <= before + 1

        titles.forget(files.host_folder, is_stale)
    Store(files.host_folder).forget_texts()
    return removed

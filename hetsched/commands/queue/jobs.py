"""What a user does with the queue. Each of these also gets a stalled queue going again."""

import contextlib
import json
import os
import re
import signal
import time
from collections.abc import Iterator, Sequence
from typing import Any

from hetsched import titles
from hetsched.broker import processes
from hetsched.commands.batch_file import assignments
from hetsched.commands.job import title_of
from hetsched.commands.queue.files import QueueFiles, boot_id, living_pid
from hetsched.environment import unconfined
from hetsched.errors import UsageError
from hetsched.history.jobs import (
    CANCELLED,
    DONE,
    FAILED,
    RUNNING,
    UNFINISHED,
    WAITING,
    Entry,
    Request,
)

MAX_UNFINISHED = 100_000
_POLL_SECONDS = 0.05
_POLLS_PER_CHECK = 20
"""While waiting, the runner and the keepers are checked once in so many polls."""
_LOG_CHUNK = 1 << 16


def title(entry: Entry) -> str:
    request = entry.request
    line = f" line {request.line}" if request.line else ""
    name = f" {request.name}" if request.name else ""
    return title_of(request.argv, f"#{entry.id}{name}{line}: {assignments(request.variables)}")


def outcome(entry: Entry) -> str:
    """Its title and state, with the cause if it has failed."""
    cause = f"Its exit status was {entry.exit_status}." if entry.exit_status else entry.reason
    return f"{title(entry)} ({entry.state})" + f": {cause}" * (entry.state == FAILED)


def submit(files: QueueFiles, requests: Sequence[Request]) -> list[int]:
    """They are on disk when this returns."""
    files.prepare()
    chosen(files, {id for request in requests for id in request.after})
    if files.store.unfinished() + len(requests) > MAX_UNFINISHED:
        raise UsageError(
            f"The queue takes {MAX_UNFINISHED:,} unfinished jobs. Wait for some, or cancel some."
        )
    environment = {
        name: value for name, value in unconfined().items() if name != processes.GRANT_VARIABLE
    }
    ids = files.store.add(requests, environment)
    files.wake_runner()
    return ids


def chosen(files: QueueFiles, ids: Sequence[int] | set[int]) -> list[Entry]:
    entries = files.store.entries(ids) if ids else []
    if unknown := set(ids) - {entry.id for entry in entries}:
        raise UsageError(f"You have no job {min(unknown)}. `hetsched queue --all` lists yours.")
    return entries


def fail_orphans(files: QueueFiles) -> None:
    """Running jobs whose keepers are gone. What such a job has left running is killed."""
    for entry in files.store.entries(states=[RUNNING]):
        if living_pid(entry.keeper) is None:
            rebooted = not entry.keeper.startswith(boot_id())
            cause = (
                "The machine was restarted while it ran." if rebooted else "Its keeper was killed."
            )
            ending = {"state": FAILED, "ended": time.time(), "reason": cause}
            if (
                files.store.change([(entry.id, entry.attempt)], [RUNNING], **ending)
                and not rebooted
            ):
                processes.signal_heirs(entry.token, signal.SIGKILL)


def resume(files: QueueFiles) -> None:
    fail_orphans(files)
    if files.store.unfinished():
        files.wake_runner()


def read_forecast(files: QueueFiles, revision: int = 0, patience: float = 0.0) -> dict[str, Any]:
    """Waits so long for one that knows of that revision."""
    give_up = time.monotonic() + patience
    while True:
        found = {}
        with contextlib.suppress(OSError, ValueError):
            found = json.loads(files.forecast.read_bytes())
        if found.get("revision", 0) >= revision or time.monotonic() >= give_up:
            return found
        time.sleep(_POLL_SECONDS / 2)


def described(
    files: QueueFiles, entries: Sequence[Entry], forecast: dict[str, Any]
) -> list[dict[str, Any]]:
    expected, unfinished = (
        forecast.get("jobs", {}),
        {e.id for e in entries if e.state in UNFINISHED},
    )
    unknown = (
        f"The runner could not start: {forecast['error']}"
        if "error" in forecast
        else "It has not been planned yet."
    )
    rows, logs = [], str(files.logs)
    for entry in entries:
        request, reason = entry.request, entry.reason
        start, end, device, why = (entry.id in unfinished and expected.get(str(entry.id))) or (
            None,
            None,
            None,
            unknown,
        )
        if entry.state == WAITING:
            after = [str(id) for id in request.after if id in unfinished]
            reason = (
                f"It comes after job {', '.join(after)}."
                if after
                else "It waits for its turn on the platform."
                if request.per_launch
                else why
            )
        rows.append(
            {
                "id": entry.id,
                "name": request.name or None,
                "line": request.line,
                "command": request.argv,
                "variables": request.variables,
                "folder": request.folder,
                "state": entry.state,
                "device": entry.device,
                "exit_status": entry.exit_status,
                "reason": reason,
                "after": request.after,
                "priority": request.priority,
                "attempt": entry.attempt,
                "launches": entry.launches,
                "log": f"{logs}/{files.log_name(entry.id, entry.attempt)}",
                "submitted": entry.submitted,
                "started": entry.started,
                "ended": entry.ended,
                "seconds": entry.started and entry.ended and entry.ended - entry.started,
                "deadline": request.deadline,
                "expected_start": start and (entry.started or start),
                "expected_end": end,
                "expected_device": device,
            }
        )
    return rows


def wait(files: QueueFiles, ids: Sequence[int]) -> list[Entry]:
    """For those; or else for all that are unfinished now, with the failures that no wait has seen.

    Returns them as they ended.
    """
    if ids:
        entries = {entry.id: entry for entry in chosen(files, ids)}
    else:
        found = files.store.entries(states=[*UNFINISHED, FAILED])
        entries = {entry.id: entry for entry in found if entry.reported < entry.attempt}
    revision = min((entry.revision for entry in entries.values()), default=0)
    left = {id for id, entry in entries.items() if entry.state in UNFINISHED}
    polls = _polls(files)
    while left:
        checked = next(polls)
        for entry in files.store.entries(since=revision):
            revision = max(revision, entry.revision)
            if entry.id in left and entry.state not in UNFINISHED:
                entries[entry.id] = entry
                left.remove(entry.id)
        if checked:  # one may have ended and been cleaned away between two polls
            left &= {entry.id for entry in files.store.entries(left)}
    return list(entries.values())


def _polls(files: QueueFiles) -> Iterator[bool]:
    """Gives True after each check."""
    if "error" in read_forecast(files):  # an earlier runner's
        files.forecast.unlink(missing_ok=True)
    while True:
        resume(files)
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
        (entry,) = chosen(files, [id])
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
    ids = store.change(
        jobs, [WAITING], state=CANCELLED, ended=time.time(), reason="It was cancelled."
    )
    running = store.change(jobs, [RUNNING], cancelling=1)
    for entry in store.entries(running):
        if (pid := living_pid(entry.keeper)) is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
    files.ring()
    if running:
        wait(files, running)
    return sorted(ids + running)


def retry(files: QueueFiles, entries: Sequence[Entry]) -> list[int]:
    """They keep their ids, and their earlier logs."""
    if unfinished := [entry for entry in entries if entry.state in UNFINISHED]:
        raise UsageError(f"Job {unfinished[0].id} is still {unfinished[0].state}. Cancel it first.")
    ids = files.store.requeue(entry.id for entry in entries)
    files.wake_runner()
    return ids


def clean(files: QueueFiles, older_than: float, failed_too: bool) -> list[int]:
    """Remove ended jobs and their logs. A failed one stays while a job that follows it does."""
    from hetsched.history.store import Store

    entries, before = files.store.entries(), time.time() - older_than
    old = {
        e.id: e
        for e in entries
        if e.ended and e.ended <= before and (failed_too or e.state == DONE)
    }
    for entry in reversed(entries):
        for id in entry.request.after if entry.id not in old else ():
            if id in old and old[id].state != DONE:
                del old[id]
    removed = files.store.remove(old) if old else []
    for id in removed:
        for attempt in range(1, old[id].attempt + 1):
            files.log(id, attempt).unlink(missing_ok=True)
    kept = {str(entry.id) for entry in entries} - set(map(str, removed))

    def is_stale(when: float, text: str) -> bool:
        return job[1] not in kept if (job := re.match(r"#(\d+)", text)) else when <= before + 1

    titles.forget(files.host_folder, is_stale)
    Store(files.host_folder).forget_texts()
    return removed

"""The durable queue's commands."""

import gc
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hetsched.cli import run
from hetsched.cli.output import JsonFlag, console, note, print_json
from hetsched.errors import UsageError

if TYPE_CHECKING:
    from hetsched.commands.queue.files import QueueFiles

_Id = Annotated[int, typer.Argument(min=1, max=2**62, metavar="ID")]
_Ids = Annotated[list[int] | None, typer.Argument(metavar="[ID]...")]
_PLANNING_SECONDS = 30.0
"""For a forecast that was asked for. A first one waits for the daemon's smoke tests."""
_GLANCE_SECONDS = 0.1
"""For a forecast that knows of the latest change. Otherwise the last one is shown."""


def _files() -> "QueueFiles":
    from hetsched.commands.queue.files import QueueFiles
    from hetsched.home import host_folder

    return QueueFiles(host_folder())


def submit(
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND...")] = None,
    file: Annotated[Path | None, typer.Option(help="A batch file: one job for each line.")] = None,
    name: Annotated[str, typer.Option(help="Shown beside its command.")] = "",
    after: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Jobs that must succeed first. Repeat it, or use commas."),
    ] = None,
    deadline: Annotated[
        str | None, typer.Option(help="When it should have ended: 18:00, or 2h.")
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(help="End it after running so long: 90s, 15m.")
    ] = None,
    size: run.SizeOption = None,
    selection: run.AllowedOption = None,
    priority: run.PriorityOption = 0,
    memory: run.MemoryOption = 0,
    pretend: run.PretendOption = None,
    per_launch: run.PerLaunchOption = False,
    fill: run.FillOption = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Say where and when it is expected to run.")
    ] = False,
) -> None:
    """Queue a command, print its id, and return. It runs whether or not you stay logged in."""
    from datetime import datetime

    from hetsched.commands.queue import jobs, requests, times
    from hetsched.history.jobs import Request
    from hetsched.report.queue import clock_time

    if bool(command) == bool(file):
        raise UsageError("Give either a command after --, or --file.")
    words = [word.strip() for text in after or () for word in text.split(",")]
    if bad := [
        word for word in words if not (word.isascii() and word.isdecimal() and len(word) < 19)
    ]:
        raise UsageError(f"--after takes the ids of jobs, not {bad[0]!r}.")
    limit = None if timeout is None else times.duration(timeout, "--timeout")
    if limit == 0:
        raise UsageError("--timeout must be above zero. Leave it out for no limit.")
    try:
        folder = Path.cwd()
    except FileNotFoundError:
        raise UsageError("This folder no longer exists. Change to one that does.") from None
    os.umask(umask := os.umask(0o077))
    shared = Request(
        command or (),
        str(folder),
        name=name,
        after=sorted(set(map(int, words))),
        priority=priority,
        deadline=None if deadline is None else times.moment(deadline, datetime.now()).timestamp(),
        timeout=limit,
        size=size,
        memory=memory,
        devices=selection or os.environ.get("HETSCHED_DEVICES", ""),
        pretend=pretend,
        per_launch=per_launch,
        umask=umask,
        fill=fill,
    )
    ids = jobs.submit(files := _files(), requests.checked(shared, file))
    print(*ids, sep="\n", flush=True)
    if deadline is None and not verbose:
        return
    if per_launch:
        return note("Jobs on the platform have no expected end, so no deadline can be checked.")
    entries = files.store.entries(ids)
    forecast = jobs.read_forecast(files, entries[0].revision, _PLANNING_SECONDS)
    planned = [job for job in jobs.described(files, entries, forecast) if job["expected_end"]]
    if verbose and planned:
        job = max(planned, key=lambda job: job["expected_end"])
        note(
            f"Job {job['id']} is expected to end at {clock_time(job['expected_end'])}, on "
            f"{job['expected_device']}."
        )
    if late := [job for job in planned if job["expected_end"] > (job["deadline"] or float("inf"))]:
        more = f" {len(late) - 1:,} more are late too." if late[1:] else ""
        note(
            f"warning: job {late[0]['id']} is unlikely to meet its deadline of "
            f"{clock_time(late[0]['deadline'])}. "
            f"It is expected to end at {clock_time(late[0]['expected_end'])}.{more}"
        )


def queue(
    everything: Annotated[
        bool, typer.Option("--all", help="List every job, as --json does.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Show your jobs: their states, devices, expected starts and ends, and why."""
    from hetsched.commands.queue import jobs

    gc.disable()  # it would take half of the time with 10,000 jobs, and find nothing
    jobs.resume(files := _files())
    entries = files.store.entries()
    unplanned = max((entry.revision for entry in entries if entry.state == "waiting"), default=0)
    rows = jobs.described(files, entries, jobs.read_forecast(files, unplanned, _GLANCE_SECONDS))
    if json:
        return print_json({"jobs": rows}, indent=None)
    from hetsched.report import queue as report
    from hetsched.report.terminal import table

    shown = rows if everything else report.most_telling(rows)
    if shown:
        console().print(table(report.HEADINGS, map(report.row, shown), len(report.HEADINGS)), "")
    print(report.summary(rows) + " --all lists every job." * (len(shown) < len(rows)))


def log(
    id: _Id,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the job has ended.")
    ] = False,
) -> None:
    """Print a job's output. Its id, command and state go to stderr."""
    from hetsched.commands.queue import jobs

    jobs.resume(files := _files())
    (entry,) = jobs.chosen(files, [id])
    note(jobs.outcome(entry))
    for data in jobs.log(files, id, follow):
        sys.stdout.buffer.write(data)
        sys.stdout.flush()


def wait(ids: _Ids = None) -> None:
    """Wait for those jobs, or for all. The exit status is 1 if one fails, or has failed unseen."""
    from hetsched.commands.queue import jobs

    failed = [entry for entry in jobs.wait(_files(), ids or []) if entry.state != "done"]
    for entry in failed:
        note(jobs.outcome(entry))
    if failed:
        _files().store.mark_reported((entry.id, entry.attempt) for entry in failed)
    raise typer.Exit(bool(failed))


def cancel(
    ids: _Ids = None,
    everything: Annotated[bool, typer.Option("--all", help="Every unfinished job.")] = False,
) -> None:
    """Cancel jobs. One that is running is ended, with all of its processes."""
    from hetsched.commands.queue import jobs
    from hetsched.history.jobs import UNFINISHED

    if bool(ids) == everything:
        raise UsageError("Give either the ids of the jobs to cancel, or --all.")
    files = _files()
    entries = jobs.chosen(files, ids) if ids else files.store.entries(states=UNFINISHED)
    cancelled = jobs.cancel(files, entries) if entries else []
    for id in sorted({entry.id for entry in entries} - set(cancelled)):
        note(f"Job {id} had ended already.")
    print(f"Cancelled {_count(cancelled)}.")


def retry(
    ids: _Ids = None,
    failed: Annotated[bool, typer.Option("--failed", help="Every job that has failed.")] = False,
) -> None:
    """Queue ended jobs again, under the same ids."""
    from hetsched.commands.queue import jobs

    if bool(ids) == failed:
        raise UsageError("Give either the ids of the jobs to retry, or --failed.")
    jobs.fail_orphans(files := _files())
    entries = jobs.chosen(files, ids) if ids else files.store.entries(states=["failed"])
    print(f"Queued {_count(jobs.retry(files, entries) if entries else [])} again.")


def clean(
    older_than: Annotated[str, typer.Option(help="Only those that ended so long ago: 7d.")] = "0",
    keep_failed: Annotated[
        bool, typer.Option("--keep-failed", help="Only those that succeeded.")
    ] = False,
) -> None:
    """Remove ended jobs and their logs."""
    from hetsched.commands.queue import jobs, times

    removed = jobs.clean(_files(), times.duration(older_than, "--older-than"), not keep_failed)
    print(f"Removed {_count(removed)}.")


def runner() -> None:
    """Run the queue until stopped, as for systemd. Otherwise a runner is started when needed."""
    import math
    import time

    from hetsched.commands.queue.runner import serve

    (files := _files()).prepare()
    while (lock := files.take_lock()) is None:
        time.sleep(1)  # another is at work, and ends when the queue is empty
    serve(files, lock, math.inf)


def _count(ids: list[int]) -> str:
    return f"job {ids[0]}" if len(ids) == 1 else f"{len(ids):,} jobs"

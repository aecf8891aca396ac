"""`hetsched submit`, and changing what was submitted: `edit`, `hold` and `release`."""

import array
import contextlib
import fcntl
import os
import termios
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hetsched.cli import options as o
from hetsched.cli.output import note
from hetsched.cli.queue import Ids, count, open_files, selected
from hetsched.errors import UsageError

if TYPE_CHECKING:
    from hetsched.commands.queue.files import QueueFiles

_PLANNING_SECONDS = 30.0
"""For a forecast that was asked for. A first one waits for the daemon's smoke tests."""
_Jobs = list[str] | None


def submit(
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND...")] = None,
    file: Annotated[Path | None, typer.Option(help="A batch file: one job for each line.")] = None,
    name: Annotated[str | None, typer.Option(help="Shown beside its command.")] = None,
    gpus: o.Gpus = None,
    cpus: o.Cpus = None,
    memory: o.Memory = None,
    share: o.Share = False,
    time: o.Time = None,
    array: Annotated[
        str | None,
        typer.Option(metavar="RANGE", help="A job for each HETSCHED_INDEX: 1-30, or 0-90:10."),
    ] = None,
    after: Annotated[
        _Jobs, typer.Option(metavar="IDS", help="Jobs that must succeed first: 7, or 1-30,35.")
    ] = None,
    after_any: Annotated[
        _Jobs, typer.Option(metavar="IDS", help="Jobs that must end first, however they do.")
    ] = None,
    at: o.At = None,
    hold: Annotated[bool, typer.Option("--hold", help="Wait for `hetsched release`.")] = False,
    deadline: o.Deadline = None,
    timeout: o.Timeout = None,
    notify: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Run by a shell when the job or its array has ended."),
    ] = None,
    size: o.Size = None,
    devices: o.Allowed = None,
    priority: o.Priority = None,
    pretend: o.Pretend = None,
    per_launch: o.PerLaunch = False,
    fill: o.Fill = False,
    slurm: o.Slurm = None,
    sbatch: o.Sbatch = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Say where and when it is expected to run.")
    ] = False,
) -> None:
    """Queue a command, print its id, and return. It runs whether or not you stay logged in."""
    given = {k: v for k, v in locals().items() if k not in ("command", "file", "verbose")}
    from hetsched.commands import batch_file
    from hetsched.commands.queue import jobs, queues

    if bool(command) == bool(file):
        raise UsageError("Give either a command after --, or --file.")
    given["slurm"] = queues.wants_slurm(slurm)
    ids_of = partial(queues.ids_of, files := open_files(given["slurm"]))
    if file:
        requests = batch_file.read_batch(file, given, ids_of)
    else:
        requests = batch_file.of_command(command or [], given, ids_of)
    ids = jobs.submit(files, requests, file)
    print(*ids, sep="\n", flush=True)
    if command and _has_input():
        note(
            "warning: a job gets no standard input, and what is waiting on submit's was not passed "
            "on. If it is meant for the job, save it, and submit sh -c 'COMMAND < FILE'."
        )
    if (verbose or any(request.deadline for request in requests)) and not hold:
        _tell_of_plan(files, ids, verbose)


def _has_input() -> bool:
    """It is not read, since it may be that of a loop which submits a job for each line."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(0, termios.FIONREAD, waiting := array.array("i", [0]))
        return waiting[0] > 0 and not os.isatty(0)
    return False


def _tell_of_plan(files: "QueueFiles", ids: list[int], verbose: bool) -> None:
    from hetsched.commands.queue import listing
    from hetsched.history.jobs import UNFINISHED
    from hetsched.report.queue import clock_time

    entries, own = files.store.entries(states=UNFINISHED), set(ids)
    revision = min((entry.revision for entry in entries if entry.id in own), default=0)
    rows = listing.described(
        files, entries, listing.read_forecast(files, revision, _PLANNING_SECONDS)
    )
    planned = [job for job in rows if job["id"] in own and job["expected_end"]]
    if verbose and planned:
        job = max(planned, key=lambda job: job["expected_end"])
        where = f", on {job['expected_device']}" if job["expected_device"] else ""
        note(f"Job {job['id']} is expected to end at {clock_time(job['expected_end'])}{where}.")
    if late := [job for job in planned if job["expected_end"] > (job["deadline"] or float("inf"))]:
        more = f" {len(late) - 1:,} more are late too." if late[1:] else ""
        note(
            f"warning: job {late[0]['id']} is unlikely to meet its deadline of "
            f"{clock_time(late[0]['deadline'])}. "
            f"It is expected to end at {clock_time(late[0]['expected_end'])}.{more}"
        )


def edit(
    ids: Ids,
    priority: o.Priority = None,
    deadline: o.Deadline = None,
    gpus: o.Gpus = None,
    cpus: o.Cpus = None,
    memory: o.Memory = None,
    share: Annotated[
        bool | None, typer.Option("--share/--no-share", help="Whether it may share a card.")
    ] = None,
    time: o.Time = None,
    timeout: o.Timeout = None,
    at: o.At = None,
    devices: o.Allowed = None,
) -> None:
    """Change waiting jobs. They keep their ids, and so their turns."""
    given = {name: value for name, value in locals().items() if name != "ids"}
    if all(value is None for value in given.values()):
        raise UsageError(
            "Say what to change, as in --priority 5. `hetsched edit --help` lists all."
        )
    _change(ids, given, "Changed")


def hold(ids: Ids) -> None:
    """Keep waiting jobs from starting."""
    _change(ids, {"hold": True}, "Held")


def release(ids: Ids) -> None:
    """Let held jobs start."""
    _change(ids, {"hold": False}, "Released")


def _change(ids: list[str], given: dict[str, Any], verb: str) -> None:
    from hetsched.commands.queue import jobs

    chosen = selected(ids)
    changed = {id for files, entries in chosen for id in jobs.edit(files, entries, given)}
    missed = [entry for _, entries in chosen for entry in entries if entry.id not in changed]
    if not changed:
        raise UsageError(
            f"Only a waiting job can be changed, and job {missed[0].id} has started or ended."
        )
    if missed:
        note(f"Left alone {count([entry.id for entry in missed])}, which had started or ended.")
    print(f"{verb} {count(sorted(changed))}.")

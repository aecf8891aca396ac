"""Watching the durable queue, and ending or removing its jobs."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from hetsched.cli.options import Slurm
from hetsched.cli.output import JsonFlag, console, note, print_json
from hetsched.errors import UsageError

if TYPE_CHECKING:
    from hetsched.commands.queue.files import QueueFiles
    from hetsched.commands.queue.queues import Selection
    from hetsched.history.jobs import Entry

_HELP = "Ids or ranges, such as 7 or 1-30."
Ids = Annotated[list[str], typer.Argument(metavar="ID...", help=_HELP)]
_OptionalIds = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help=_HELP)]
_Device = Annotated[str, typer.Argument(metavar="DEVICE", help="An id, a kind or a vendor.")]
_GLANCE_SECONDS = 0.1
"""For a forecast that knows of the latest change. Otherwise the last one is shown."""
_TOLD_FAILURES = 20


def open_files(slurm: bool = False) -> "QueueFiles":
    from hetsched.commands.queue import queues

    gc.disable()  # it would take half of the time with 10,000 jobs, and find nothing
    return queues.one(slurm)


def open_all() -> list["QueueFiles"]:
    from hetsched.commands.queue import queues

    gc.disable()
    return queues.every()


def selected(texts: list[str] | None, states: Sequence[str] = ()) -> "Selection":
    """Without `texts`, every job in those states."""
    from hetsched.commands.queue import queues

    if texts:
        return queues.select(open_all(), texts)
    return [(files, own) for files in open_all() if (own := files.store.entries(states=states))]


def count(ids: list[int]) -> str:
    return f"job {ids[0]}" if len(ids) == 1 else f"{len(ids):,} jobs"


def queue(
    everything: Annotated[
        bool, typer.Option("--all", help="List every job, as --json does.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Show your jobs: their states, devices, and expected starts and ends."""
    from hetsched.commands.queue import jobs, listing

    rows = []
    for files in open_all():
        jobs.resume(files)
        entries = files.store.entries()
        unplanned = max((e.revision for e in entries if e.state == "waiting"), default=0)
        forecast = listing.read_forecast(files, unplanned, _GLANCE_SECONDS)
        rows += listing.described(files, entries, forecast)
    if json:
        return print_json({"jobs": rows}, indent=None)
    from hetsched.report import queue as report

    lines = rows if everything else report.folded(rows)
    shown = lines if everything else report.most_telling(lines)
    if shown:
        print(*report.lines(shown, console().width), "", sep="\n")
    print(report.summary(rows) + " --all lists every job." * (len(shown) < len(rows)))


def why(ids: Ids) -> None:
    """Say, for each device, what a job waits for or why it cannot go there."""
    from hetsched.commands.queue import jobs

    for files in open_all():
        jobs.resume(files)
    for files, entries in selected(ids):
        _explain(files, entries)


def _explain(files: "QueueFiles", entries: list["Entry"]) -> None:
    from hetsched.commands.queue import hardware, listing
    from hetsched.commands.queue.slurm import survey
    from hetsched.history.jobs import UNFINISHED
    from hetsched.report.queue import clock_time
    from hetsched.textfile import printable

    by_device = survey.by_kind if files.is_slurm else hardware.by_device
    others = {entry.id: entry for entry in (*files.store.entries(states=UNFINISHED), *entries)}
    revision = max((entry.revision for entry in entries if entry.state == "waiting"), default=0)
    forecast = listing.read_forecast(files, revision, 20 * _GLANCE_SECONDS)
    rows = {row["id"]: row for row in listing.described(files, list(others.values()), forecast)}
    unfinished = {id for id, entry in others.items() if entry.state in UNFINISHED}
    for entry in entries:
        lines, row = [listing.outcome(entry)], rows[entry.id]
        if entry.state == "waiting":
            lines += filter(None, [listing.holdup(entry, unfinished)])
            lines += (f"  {id}: {why}" for id, why in by_device(files, entry).items())
            if row["expected_start"]:
                where = f" on {row['expected_device']}" if row["expected_device"] else ""
                lines.append(
                    f"It is expected to start at {clock_time(row['expected_start'])}{where}."
                )
        elif entry.state in ("running", "done"):
            lines.append(f"  {entry.reason}")
        print(printable("\n".join(lines)))


def log(
    ids: Ids,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the job has ended.")
    ] = False,
) -> None:
    """Print a job's output. Its id, command and state go to stderr."""
    from hetsched.commands.queue import jobs, listing

    for files in open_all():
        jobs.resume(files)
    for files, entry in ((files, e) for files, entries in selected(ids) for e in entries):
        note(listing.outcome(entry))
        for data in jobs.log(files, entry.id, follow):
            sys.stdout.buffer.write(data)
            sys.stdout.flush()
        if follow and not entry.ended:
            for ended in files.store.entries([entry.id], ["failed", "cancelled"]):
                note(listing.outcome(ended))


def wait(ids: _OptionalIds = None) -> None:
    """Wait for those jobs, or for all. The exit status is 1 if one fails, or has failed unseen."""
    from hetsched.commands.queue import jobs, listing

    wanted = selected(ids) if ids else [(files, []) for files in open_all()]
    gc.enable()
    failed = []
    for files, _ in wanted[1:]:
        jobs.resume(files)
    for files, entries in wanted:
        with _progress(files, own := [entry.id for entry in entries]) as tell:
            ended = jobs.wait(files, own, tell)
        failed += [(files, entry) for entry in ended if entry.state in ("failed", "cancelled")]
    for _, entry in failed[:_TOLD_FAILURES]:
        note(listing.outcome(entry))
    if len(failed) > _TOLD_FAILURES:
        note(f"{len(failed) - _TOLD_FAILURES:,} more did not succeed. See `hetsched queue`.")
    for files in {files for files, _ in failed}:
        files.store.mark_reported([(e.id, e.attempt) for own, e in failed if own is files])
    raise typer.Exit(bool(failed))


@contextlib.contextmanager
def _progress(files: "QueueFiles", ids: list[int]) -> Iterator[Callable[[int, int], None] | None]:
    """Only on a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from hetsched.commands.queue import listing
    from hetsched.progress import progress
    from hetsched.report.queue import clock_time

    share, wanted = [0.0], set(map(str, ids))

    def tell(left: int, total: int) -> None:
        rows, share[0] = listing.read_forecast(files).get("jobs", {}), 1 - left / total
        ends = [row[1] for id, row in rows.items() if id in wanted or not wanted]
        end = f", the last expected at {clock_time(max(ends))}" if len(ends) >= left else ""
        step(f"{total - left:,} of {total:,} ended{end}")

    with progress(1.0, done=lambda: share[0]) as step:
        yield tell


def cancel(
    ids: _OptionalIds = None,
    everything: Annotated[bool, typer.Option("--all", help="Every unfinished job.")] = False,
) -> None:
    """Cancel jobs. One that is running is ended, with all of its processes."""
    from hetsched.commands.queue import jobs
    from hetsched.history.jobs import UNFINISHED

    if bool(ids) == everything:
        raise UsageError("Give either the ids of the jobs to cancel, or --all.")
    chosen = selected(ids, UNFINISHED)
    cancelled = [id for files, entries in chosen for id in jobs.cancel(files, entries)]
    if ended := sorted({entry.id for _, own in chosen for entry in own} - set(cancelled)):
        note(f"{count(ended).capitalize()} had ended already.")
    print(f"Cancelled {count(cancelled)}.")


def retry(
    ids: _OptionalIds = None,
    failed: Annotated[bool, typer.Option("--failed", help="Every job that has failed.")] = False,
) -> None:
    """Queue ended jobs again, under the same ids."""
    from hetsched.commands.queue import jobs, orphans

    if bool(ids) == failed:
        raise UsageError("Give either the ids of the jobs to retry, or --failed.")
    orphans.tend(open_files())
    queued = [id for files, own in selected(ids, ["failed"]) for id in jobs.retry(files, own)]
    print(f"Queued {count(queued)} again.")


def clean(
    older_than: Annotated[str, typer.Option(help="Only those that ended so long ago: 7d.")] = "0",
    keep_failed: Annotated[
        bool, typer.Option("--keep-failed", help="Only those that succeeded.")
    ] = False,
) -> None:
    """Remove ended jobs and their logs."""
    from hetsched.commands import quantities
    from hetsched.commands.queue import jobs

    age = quantities.duration(older_than, "--older-than")
    removed = [id for files in open_all() for id in jobs.clean(files, age, not keep_failed)]
    print(f"Removed {count(removed)}.")


def drain(device: _Device) -> None:
    """Start no more jobs on a device. Those that are running there go on."""
    print(f"Drained {_set_drained(device, True)}. `hetsched resume` undoes this.")


def resume(device: _Device) -> None:
    """Let jobs start on a drained device again."""
    print(f"Resumed {_set_drained(device, False)}.")


def _set_drained(selection: str, is_drained: bool) -> str:
    import os

    from hetsched.broker.address import Address
    from hetsched.commands.queue import hardware
    from hetsched.daemon.bars import set_drained

    files = open_files()
    if Address.in_use(files.host_folder).owner != os.getuid():
        raise UsageError(
            "The daemon is shared, and only the user who started it can drain a device."
        )
    if not selection.strip(", "):
        raise UsageError("Name a device. `hetsched daemon status` lists them.")
    set_drained(
        files.host_folder, devices := hardware.machine_of(files).select(selection), is_drained
    )
    files.ring()
    return ", ".join(device.id for device in devices)


def runner(slurm: Slurm = None) -> None:
    """Run the queue until stopped, as for systemd. Otherwise a runner is started when needed."""
    import math
    import time

    from hetsched.commands.queue import queues, runner, serving
    from hetsched.commands.queue.slurm import runner as over_slurm
    from hetsched.commands.queue.slurm.files import SlurmFiles

    (files := open_files(queues.wants_slurm(slurm))).prepare()
    gc.enable()
    while (lock := files.take_lock()) is None:
        time.sleep(1)  # another is at work, and ends when the queue is empty
    if isinstance(files, SlurmFiles):
        serving.serve(files, over_slurm.Runner, lock, math.inf)
    else:
        serving.serve(files, runner.Runner, lock, math.inf)

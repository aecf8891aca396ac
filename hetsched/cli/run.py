"""`hetsched run`, `batch` and `env`."""

import contextlib
import os
import re
import shlex
import signal
import sys
from pathlib import Path
from time import perf_counter, strftime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hetsched.cli import commands
from hetsched.cli import options as o
from hetsched.cli.output import JsonFlag, console, note, print_json
from hetsched.errors import CommandError, UsageError
from hetsched.progress import progress

if TYPE_CHECKING:
    from hetsched.commands.foreground import ForegroundJob

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    gpus: o.Gpus = None,
    cpus: o.Cpus = None,
    memory: o.Memory = None,
    share: o.Share = False,
    time: o.Time = None,
    size: o.Size = None,
    devices: o.Allowed = None,
    priority: o.Priority = None,
    pretend: o.Pretend = None,
    per_launch: o.PerLaunch = False,
    fill: o.Fill = False,
    no_split: o.NoSplit = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Check a sample of its launches on one device.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Say where it ran, and why.")
    ] = False,
) -> None:
    """Run any program on the cards or cores that the daemon grants it."""
    given = {
        k: v for k, v in locals().items() if k not in ("command", "no_split", "verify", "verbose")
    }
    from hetsched.broker.processes import GRANT_VARIABLE
    from hetsched.commands import batch_file
    from hetsched.commands.foreground import Foreground
    from hetsched.commands.journalling import journalled
    from hetsched.commands.setting import replace_this_process

    if os.environ.get(GRANT_VARIABLE):
        (request,) = batch_file.of_command(command, given)
        if devices:
            raise UsageError(
                "Inside another `hetsched run` there is only its device. Leave out --devices."
            )
        os.environ |= request.variables
        replace_this_process(request.argv, fill)
    received: list[int] = []
    if verify and not per_launch:
        raise UsageError("--verify checks the platform's launches. Add --per-launch.")
    alone = [*_alone("run", pretend, fill), "--", *command]
    with journalled(alone) as jobs_of, contextlib.ExitStack() as stack:
        (job,) = jobs_of(batch_file.of_command(command, given))
        settings = {"SPLIT": "0"} if no_split else {}
        if verify:
            from hetsched.commands.profile import capture_folder

            settings |= {"CAPTURE": str(stack.enter_context(capture_folder())), "VERIFY": "1"}
        starter = stack.enter_context(Foreground(job.command.name, settings))

        def forward(number: int, _: object) -> None:
            received.append(number)
            # A terminal's Ctrl-C has reached the program already, and must not come twice.
            typed = number in (signal.SIGINT, signal.SIGQUIT) and _in_foreground()
            starter.forward(
                0 if typed else number, stop=number not in (signal.SIGUSR1, signal.SIGUSR2)
            )

        _handle_signals(forward)
        for _ in starter.run([job]):
            if job.error:
                raise CommandError(job.error, job.status or 126)
            _tell_of(job, verbose, was_signalled=bool(received))
        if verify and not received:
            _handle_signals(signal.default_int_handler)
            is_same = commands.verify(starter.admission.platform.folder, Path(settings["CAPTURE"]))
            job.status = job.status or int(not is_same)
    _exit_like(-received[-1] if job.status is None else job.status)


def _alone(command: str, pretend: o.Pretend, fill: bool) -> list[str]:
    """The start of the same command for one device, with the options that its programs need."""
    needed = (["--pretend", pretend.value] if pretend else []) + ["--fill"] * fill
    return [command, "--devices", "DEVICE", *needed]


def _tell_of(job: "ForegroundJob", verbose: bool, was_signalled: bool) -> None:
    if verbose:
        for line in job.notes:
            note(f"hetsched: {line}.")
        count = "an unknown number of" if job.launches is None else job.launches
        kernels = f", {count} kernels" * (job.request.per_launch or job.calls_opencl)
        note(f"hetsched: {job.seconds:.3g} s{kernels} on {job.reason}.")
    if job.status == 0 and job.launches == 0 and job.calls_opencl and not job.request.per_launch:
        note(f"hetsched: {job.command.name} opened OpenCL, but launched no kernel on {job.device}.")
    if job.lingers and not was_signalled:
        note(f"hetsched: it left processes behind, which keep {job.device} until they end.")


def batch(
    file: Annotated[Path, typer.Argument(help="One command a line.")],
    logs: Annotated[
        Path | None, typer.Option(help="The folder for each job's output. Default: a new one.")
    ] = None,
    gpus: o.Gpus = None,
    cpus: o.Cpus = None,
    memory: o.Memory = None,
    share: o.Share = False,
    time: o.Time = None,
    devices: o.Allowed = None,
    pretend: o.Pretend = None,
    per_launch: o.PerLaunch = False,
    fill: o.Fill = False,
    no_split: o.NoSplit = False,
    json: JsonFlag = False,
) -> None:
    """Run a list of commands, planned together. The exit status is 1 if any failed."""
    given = {k: v for k, v in locals().items() if k not in ("file", "logs", "no_split", "json")}
    from hetsched.broker.processes import GRANT_VARIABLE
    from hetsched.commands.alternatives import check
    from hetsched.commands.batch_file import naming, read_batch
    from hetsched.commands.foreground import Foreground
    from hetsched.commands.journalling import journalled
    from hetsched.core.values import format_seconds
    from hetsched.report.terminal import table

    if os.environ.get(GRANT_VARIABLE):
        raise UsageError("A batch cannot run inside `hetsched run`, which holds a device itself.")
    received: list[int] = []
    alone = [*_alone("batch", pretend, fill), str(file)]
    with journalled(alone) as jobs_of, contextlib.ExitStack() as stack:
        jobs, settings = jobs_of(read_batch(file, given)), {"SPLIT": "0"} if no_split else {}
        starter = stack.enter_context(Foreground(f"batch {file.name}", settings))
        step = stack.enter_context(progress(len(jobs) + 1))
        for job in jobs:
            with naming(file, job.request.line):
                check(starter.member.machine, job.request, os.environ, job.cores)
        logs = _log_folder(logs, file)
        for job in jobs:
            line, index = job.request.line, job.request.array_index
            name = re.sub(r"[^A-Za-z0-9_.]+", "-", job.command.name)[:60]
            job.log = logs / f"{line:04}-{name}{'' if index is None else f'-{index}'}.log"
            job.label = f"line {line}{'' if index is None else f' index {index}'}: "

        def forward(number: int, _: object) -> None:
            received.append(number)
            starter.forward(number)

        _handle_signals(forward)
        step(f"Running {len(jobs)} commands")
        began = perf_counter()
        for count, job in enumerate(starter.run(jobs), 1):
            step(f"{count}/{len(jobs)}: {job.text} on {job.device}, {_verdict(job)}")
        seconds = perf_counter() - began
    entries: list[dict[str, Any]] = [
        {
            "line": job.request.line,
            "command": job.command.argv,
            "device": job.device or None,
            "exit_status": job.status,
        }
        | {
            "seconds": job.seconds,
            "launches": job.launches,
            "log": str(job.log),
            "reason": job.error or job.reason,
        }
        for job in jobs
    ]
    failed = sum(job.status != 0 for job in jobs)
    if json:
        print_json({"seconds": seconds, "failed": failed, "jobs": entries})
    else:
        rows = [
            [
                e["line"],
                shlex.join(e["command"])[:60],
                e["device"] or "",
                _verdict(job),
                format_seconds(e["seconds"]),
            ]
            for e, job in zip(entries, jobs, strict=True)
        ]
        good, took = len(jobs) - failed, format_seconds(seconds)
        summary = f"\n{good} of {len(jobs)} succeeded, in {took}. Logs: {logs}"
        console().print(
            table(["line", "command", "device", "result", "time"], rows, 4), summary, sep="\n"
        )
    _exit_like(-received[-1] if received else int(failed > 0))


def env(
    selection: o.Allowed = None,
    pretend: o.Pretend = None,
    no_split: o.NoSplit = False,
    undo: Annotated[bool, typer.Option("--undo", help="Go back to the real devices.")] = False,
) -> None:
    """Print the shell commands that put every later program on hetsched's OpenCL platform.

    Use it as: eval "$(hetsched env)"
    """
    from hetsched.commands import per_launch
    from hetsched.commands.membership import Membership
    from hetsched.commands.platform_setup import platform_variables
    from hetsched.environment import PREFIX, reversible, undone

    changes = dict(undone)
    if not undo:
        per_launch.check_installed()
        member = Membership("env", lasting=True)
        member.link.close()
        devices = per_launch.platform_devices(member.machine, selection, os.environ)
        variables = platform_variables(member.address, devices, member.machine.access, pretend)
        # A library that finds a GPU may take a path that is far slower on a CPU.
        own = {f"{PREFIX}REAL_TYPES": "1", f"{PREFIX}SPLIT": "0" if no_split else None}
        changes |= reversible(variables | own)
    for name, value in changes.items():
        print(f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}")


def _verdict(job: "ForegroundJob") -> str:
    if (status := job.status) is None:
        return "not run"
    if status:
        return f"signal {-status}" if status < 0 else f"exit status {status}"
    return "launched nothing" if job.launches == 0 and job.calls_opencl else "ok"


def _log_folder(given: Path | None, file: Path) -> Path:
    import tempfile

    try:
        if given is None:
            prefix = f"{file.stem[:60]}-logs-{strftime('%Y%m%d-%H%M%S')}-"
            return Path(os.path.relpath(tempfile.mkdtemp(prefix=prefix, dir=".")))
        given.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot make a folder for the logs: {error.strerror}. Give one with --logs."
        ) from None
    return given


def _handle_signals(handler: Any) -> None:
    for name in _FORWARDED:
        # One that is ignored, as under nohup, stays so for the program too.
        if signal.getsignal(number := getattr(signal, name)) is not signal.SIG_IGN:
            signal.signal(number, handler)


def _in_foreground() -> bool:
    try:
        with Path("/dev/tty").open() as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _exit_like(status: int) -> None:
    """A negative status is a signal. One that dumps core is given as a shell would give it."""
    if -status in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        sys.stdout.flush()
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    raise typer.Exit(128 - status if status < 0 else status)

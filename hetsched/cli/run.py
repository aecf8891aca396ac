"""`hetsched run`, `batch` and `env`."""

import contextlib
import enum
import os
import re
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hetsched import titles
from hetsched.cli import commands
from hetsched.cli.output import JsonFlag, console, note, print_json
from hetsched.errors import CommandError, UsageError
from hetsched.home import host_folder
from hetsched.progress import progress

if TYPE_CHECKING:
    from hetsched.commands.starter import Starter

RUN_SETTINGS = {"allow_interspersed_args": False}
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


class Kind(enum.StrEnum):
    cpu = "cpu"
    gpu = "gpu"
    accelerator = "accelerator"


AllowedOption = Annotated[
    str | None, typer.Option("--devices", help="Which of the daemon's devices it may have.")
]
SizeOption = Annotated[
    float | None, typer.Option(help="The amount of work. Default: the bytes of the files named.")
]
PriorityOption = Annotated[int, typer.Option(min=-(2**62), max=2**62, help="Higher goes first.")]
MemoryOption = Annotated[
    int, typer.Option(min=0, max=2**62, metavar="BYTES", help="The device memory that it needs.")
]
PretendOption = Annotated[
    Kind | None, typer.Option(help="The type that the device reports itself to be.")
]
FillOption = Annotated[
    bool,
    typer.Option("--fill", help="Replace {device}, {threads} and the like in its arguments."),
]
PerLaunchOption = Annotated[
    bool,
    typer.Option("--per-launch", help="Place each launch, and hold no device in between."),
]


NoSplitOption = Annotated[
    bool, typer.Option("--no-split", help="On the platform, keep each launch on one device.")
]


def _starter(
    name: str, selection: str | None, pretend: Kind | None, per_launch: bool, **settings: str
) -> "Starter":
    if per_launch:
        from hetsched.commands.per_launch import PerLaunch

        return PerLaunch(name, selection, pretend, {k: v for k, v in settings.items() if v})
    from hetsched.commands.placer import Placer

    return Placer(name, selection, pretend)


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    size: SizeOption = None,
    selection: AllowedOption = None,
    priority: PriorityOption = 0,
    memory: MemoryOption = 0,
    pretend: PretendOption = None,
    per_launch: PerLaunchOption = False,
    no_split: NoSplitOption = False,
    fill: FillOption = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Check a sample of its launches on one device.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Say where it ran, and why.")
    ] = False,
) -> None:
    """Run any OpenCL program on the device that the daemon grants it."""
    from hetsched.broker.processes import GRANT_VARIABLE
    from hetsched.commands.identity import Command
    from hetsched.commands.job import CommandJob
    from hetsched.commands.setting import replace_this_process

    job = CommandJob(Command(command, size), priority, memory)
    if os.environ.get(GRANT_VARIABLE):
        if selection:
            raise UsageError(
                "Inside another `hetsched run` there is only its device. Leave out --devices."
            )
        replace_this_process(command, fill)
    job.fill = fill
    received = []
    if verify and not per_launch:
        raise UsageError("--verify checks the platform's launches. Add --per-launch.")
    with contextlib.ExitStack() as stack:
        settings = {"SPLIT": "0" * no_split}
        if verify:
            from hetsched.commands.profile import capture_folder

            settings |= {"CAPTURE": str(stack.enter_context(capture_folder())), "VERIFY": "1"}
        placer = stack.enter_context(
            _starter(job.command.name, selection, pretend, per_launch, **settings)
        )
        titles.keep(host_folder(), [job.text])

        def forward(number: int, _: object) -> None:
            received.append(number)
            # A terminal's Ctrl-C has reached the program already, and must not come twice.
            typed = number in (signal.SIGINT, signal.SIGQUIT) and _in_foreground()
            placer.forward(
                0 if typed else number, stop=number not in (signal.SIGUSR1, signal.SIGUSR2)
            )

        _handle_signals(forward)
        for _ in placer.run([job]):
            if job.error:
                raise CommandError(job.error, 126)
            if verbose:
                for line in job.notes:
                    note(f"hetsched: {line}.")
                count = "an unknown number of" if job.launches is None else job.launches
                note(f"hetsched: {job.seconds:.3g} s, {count} kernels on {job.reason}.")
            if job.status == 0 and job.launches == 0 and not per_launch:
                note(
                    f"hetsched: {job.command.name} launched no kernel on {job.device}, so its "
                    "time is not learned."
                )
        if verify and not received:
            _handle_signals(signal.default_int_handler)
            is_same = commands.verify(placer.folder, Path(settings["CAPTURE"]))
            job.status = job.status or int(not is_same)
    _exit_like(-received[-1] if job.status is None else job.status)


def batch(
    file: Annotated[Path, typer.Argument(help="One command a line.")],
    logs: Annotated[
        Path | None, typer.Option(help="The folder for each job's output. Default: a new one.")
    ] = None,
    selection: AllowedOption = None,
    pretend: PretendOption = None,
    per_launch: PerLaunchOption = False,
    no_split: NoSplitOption = False,
    fill: FillOption = False,
    json: JsonFlag = False,
) -> None:
    """Run a list of commands, planned together. The exit status is 1 if any failed."""
    from hetsched.broker.processes import GRANT_VARIABLE
    from hetsched.commands.batch_file import read_batch
    from hetsched.core.values import format_seconds
    from hetsched.report.terminal import table

    if os.environ.get(GRANT_VARIABLE):
        raise UsageError("A batch cannot run inside `hetsched run`, which holds a device itself.")
    jobs = read_batch(file)
    received: list[int] = []
    with (
        _starter(
            f"batch {file.name}", selection, pretend, per_launch, SPLIT="0" * no_split
        ) as placer,
        progress(len(jobs) + 1) as step,
    ):
        logs = _log_folder(logs, file)
        titles.keep(host_folder(), (job.text for job in jobs.values()))
        for line, job in jobs.items():
            name = re.sub(r"[^A-Za-z0-9_.]+", "-", job.command.name)[:60]
            job.log, job.fill = logs / f"{line:04}-{name}.log", fill

        def forward(number: int, _: object) -> None:
            received.append(number)
            placer.forward(number)

        _handle_signals(forward)
        step(f"Running {len(jobs)} commands")
        began = time.perf_counter()
        for count, job in enumerate(placer.run(list(jobs.values())), 1):
            step(
                f"{count}/{len(jobs)}: {job.text} on {job.device}, "
                f"{_verdict(job.status, job.launches)}"
            )
        seconds = time.perf_counter() - began
    entries: list[dict[str, Any]] = [
        {
            "line": line,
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
        for line, job in jobs.items()
    ]
    failed = sum(job.status != 0 for job in jobs.values())
    if json:
        print_json({"seconds": seconds, "failed": failed, "jobs": entries})
    else:
        rows = [
            [
                e["line"],
                shlex.join(e["command"])[:60],
                e["device"] or "",
                _verdict(e["exit_status"], e["launches"]),
                format_seconds(e["seconds"]),
            ]
            for e in entries
        ]
        good, took = len(jobs) - failed, format_seconds(seconds)
        summary = f"\n{good} of {len(jobs)} succeeded, in {took}. Logs: {logs}"
        console().print(
            table(["line", "command", "device", "result", "time"], rows, 4), summary, sep="\n"
        )
    _exit_like(-received[-1] if received else int(failed > 0))


def env(
    selection: AllowedOption = None,
    pretend: PretendOption = None,
    no_split: NoSplitOption = False,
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
        devices = per_launch.platform_devices(member, selection)
        variables = platform_variables(member.address, devices, member.access, pretend)
        # A library that finds a GPU may take a path that is far slower on a CPU.
        own = {f"{PREFIX}REAL_TYPES": "1", f"{PREFIX}SPLIT": "0" if no_split else None}
        changes |= reversible(variables | own)
    for name, value in changes.items():
        print(f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}")


def _verdict(status: int | None, launches: int | None) -> str:
    if status is None:
        return "not run"
    if status:
        return f"signal {-status}" if status < 0 else f"exit status {status}"
    return "launched nothing" if launches == 0 else "ok"


def _log_folder(given: Path | None, file: Path) -> Path:
    import tempfile

    try:
        if given is None:
            prefix = f"{file.stem[:60]}-logs-{time.strftime('%Y%m%d-%H%M%S')}-"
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

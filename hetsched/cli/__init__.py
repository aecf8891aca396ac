"""The `hetsched` command. Each module parses, calls the library and prints.

Modules import the library inside their functions, which keeps `--help` quick.
"""

import io
import os
import sys
import warnings
from typing import Annotated

import typer

from hetsched import __version__
from hetsched.cli import (
    calibrate,
    daemon,
    demo,
    devices,
    doctor,
    explain,
    helping,
    history,
    kernels,
    loops,
    options,
    queue,
    replay,
    report,
    run,
    stencil,
    submit,
    suite,
    tune,
)
from hetsched.cli.output import note
from hetsched.environment import leave_platform
from hetsched.errors import HetschedError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(devices.devices)
app.command()(doctor.doctor)
app.command()(demo.demo)
app.command()(report.report)
app.command()(replay.replay)
app.command()(kernels.analyze)
app.command()(explain.explain)
app.command()(kernels.coarsen)
app.command()(tune.tune)
app.command()(loops.loops)
app.command()(stencil.stencil)
app.command()(calibrate.calibrate)
app.command(context_settings=options.RUN_SETTINGS)(run.run)
app.command()(run.batch)
app.command()(run.env)
app.command(context_settings=options.RUN_SETTINGS)(submit.submit)
for command in (
    queue.queue,
    queue.why,
    queue.log,
    queue.wait,
    queue.cancel,
    queue.retry,
    submit.edit,
    submit.hold,
    submit.release,
    queue.drain,
    queue.resume,
    queue.clean,
    queue.runner,
):
    app.command()(command)
app.command()(daemon.top)
app.add_typer(daemon.app, name="daemon")
app.add_typer(suite.app, name="suite")
app.add_typer(history.app, name="history")


@app.callback(invoke_without_command=True)
def _root(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run work on whichever device gets all of it done soonest."""
    if version:
        print(f"hetsched {__version__}")
        raise typer.Exit


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, for ASCII locales
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    leave_platform()
    try:
        helping.tidy(command := typer.main.get_command(app))
        command(prog_name="hetsched")
    except HetschedError as error:
        note(f"error: {error}")
        sys.exit(getattr(error, "status", 2))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)

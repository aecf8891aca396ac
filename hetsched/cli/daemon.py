"""`hetsched daemon ...` and `hetsched top`."""

import os
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from hetsched.cli.devices import DevicesOption
from hetsched.cli.output import JsonFlag, console, print_json
from hetsched.cli.policies import allow_local_policies
from hetsched.errors import DaemonError

if TYPE_CHECKING:
    from hetsched.broker.address import Address

app = typer.Typer(no_args_is_help=True, help="Share the devices between processes.")
NOT_RUNNING = 3
"""The exit status, as for an init script."""


def _address() -> "Address":
    from hetsched.broker.address import Address
    from hetsched.home import host_folder

    return Address(host_folder())


@app.command()
def start(
    selection: DevicesOption = None,
    policy: Annotated[
        str | None, typer.Option(help="A name or module:Class. Default: throughput.")
    ] = None,
    foreground: Annotated[
        bool, typer.Option("--foreground", help="Stay attached, as for systemd.")
    ] = False,
    overdue: Annotated[
        float,
        typer.Option(
            min=0.1, metavar="SECONDS", help="No grant expires as overdue sooner than this."
        ),
    ] = 60.0,
    idle_exit: Annotated[
        float | None,
        typer.Option(min=1, metavar="SECONDS", help="Stop after so long without clients."),
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", hidden=True)] = False,
) -> None:
    """Start this user's daemon for this machine."""
    chosen = os.environ.get("HETSCHED_DEVICES", "") if selection is None else selection
    if foreground:
        from hetsched.daemon.main import run_daemon

        allow_local_policies([policy or ""])
        return run_daemon(_address(), chosen, policy or "throughput", overdue, idle_exit, quiet)
    from hetsched.daemon import control

    options = [f"--devices={chosen}", f"--policy={policy or 'throughput'}", f"--overdue={overdue}"]
    started = control.start(_address(), options + [f"--idle-exit={idle_exit}"] * bool(idle_exit))
    if (state := control.status(_address())) is None:
        raise DaemonError(f"The daemon stopped at once. See {_address().log}.")
    ids = ", ".join(device["id"] for device in state["devices"])
    serving = f"process {state['pid']}, on {ids} under {state['policy']}"
    if selection not in (None, state["selection"]) or policy not in (None, state["policy"]):
        raise DaemonError(f"A daemon with other settings is running: {serving}. Stop it first.")
    print(f"{'Started' if started else 'Already running'}: {serving}.")


@app.command()
def stop() -> None:
    """Stop the daemon. Its clients go on, and schedule by themselves."""
    from hetsched.daemon import control

    print("Stopped." if control.stop(_address()) else "No daemon is running.")


@app.command()
def status(json: JsonFlag = False) -> None:
    """Show the devices, and the running and waiting jobs. The exit status is 3 if none runs."""
    from hetsched.daemon import control
    from hetsched.report.daemon import overview

    state = control.status(_address())
    if json:
        print_json(state or {"running": False})
    else:
        console().print(overview(state))
    if state is None:
        raise typer.Exit(NOT_RUNNING)


def top(
    interval: Annotated[
        float, typer.Option(min=0.05, max=3600, help="Seconds between updates.")
    ] = 0.5,
    json: JsonFlag = False,
) -> None:
    """Watch the daemon until Ctrl-C. Without a terminal, print one view."""
    from rich.live import Live

    from hetsched.daemon import control
    from hetsched.report.daemon import overview

    if json or not sys.stdout.isatty():
        return status(json)
    with Live(console=(out := console()), screen=True, auto_refresh=False) as live:
        try:
            while True:
                live.update(overview(control.status(_address()), out.height), refresh=True)
                time.sleep(interval)
        except KeyboardInterrupt:
            return

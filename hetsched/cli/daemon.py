"""`hetsched daemon ...` and `hetsched top`."""

import contextlib
import os
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hetsched.cli.devices import DevicesOption
from hetsched.cli.output import JsonFlag, console, print_json
from hetsched.cli.policies import allow_local_policies
from hetsched.errors import DaemonError

if TYPE_CHECKING:
    from hetsched.broker.address import Address
    from hetsched.commands.queue.files import QueueFiles

app = typer.Typer(no_args_is_help=True, help="Share the devices between processes.")
NOT_RUNNING = 3
"""The exit status, as for an init script."""


def _address() -> "Address":
    from hetsched.broker.address import Address
    from hetsched.home import host_folder

    return Address.in_use(host_folder())


def _group_id(group: str) -> int:
    import grp

    try:
        return int(group) if group.isdecimal() and len(group) < 10 else grp.getgrnam(group).gr_gid
    except (KeyError, ValueError):
        raise DaemonError(f"There is no group {group!r}. `id` lists yours.") from None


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
    shared: Annotated[
        str | None, typer.Option(metavar="GROUP", help="Serve every member of this Unix group.")
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", hidden=True)] = False,
) -> None:
    """Start this user's daemon for this machine, or one that a group shares."""
    from hetsched.broker.address import Address

    address, group = _address(), None if shared is None else _group_id(shared)
    if group is not None:
        (address := Address(address.host_folder, shared=True)).share_with(group)
    chosen = os.environ.get("HETSCHED_DEVICES", "") if selection is None else selection
    if foreground:
        from hetsched.daemon.main import run_daemon

        allow_local_policies([policy or ""])
        return run_daemon(address, chosen, policy or "throughput", overdue, idle_exit, quiet, group)
    from hetsched.daemon import control

    options = [f"--devices={chosen}", f"--policy={policy or 'throughput'}", f"--overdue={overdue}"]
    options += [f"--shared={group}"] * (group is not None)
    started = control.start(address, options + [f"--idle-exit={idle_exit}"] * bool(idle_exit))
    if (state := control.status(address)) is None:
        raise DaemonError(f"The daemon stopped at once. See {address.log}.")
    ids = ", ".join(device["id"] for device in state["devices"])
    serving = f"process {state['pid']}, on {ids} under {state['policy']}"
    wanted = {"selection": selection, "policy": policy, "group": group}
    if any(value not in (None, state[key]) for key, value in wanted.items()):
        raise DaemonError(f"A daemon with other settings is running: {serving}. Stop it first.")
    print(f"{'Started' if started else 'Already running'}: {serving}.")


@app.command()
def stop() -> None:
    """Stop the daemon. Its clients go on, and schedule by themselves."""
    from hetsched.daemon import control

    print("Stopped." if control.stop(_address()) else "No daemon is running.")


@app.command()
def status(
    json: JsonFlag = False,
    prometheus: Annotated[
        bool, typer.Option("--prometheus", help="Print metrics for a textfile collector.")
    ] = False,
) -> None:
    """Show the devices, and the running and waiting jobs. The exit status is 3 if none runs."""
    from hetsched.daemon import control
    from hetsched.report.daemon import overview

    state = control.status(_address())
    if prometheus:
        from hetsched.report.metrics import prometheus_text

        return print(prometheus_text(state), end="")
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
    web: Annotated[
        bool, typer.Option("--web", help="Serve a live page on this machine's loopback.")
    ] = False,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="For --web. Default: any free one.")
    ] = 0,
) -> None:
    """Watch the daemon until Ctrl-C. Without a terminal, print one view."""
    if web:
        return _serve_page(port, interval)
    from rich.console import Group, RenderableType
    from rich.live import Live
    from rich.text import Text

    from hetsched.commands.queue import queues
    from hetsched.daemon import control
    from hetsched.report import queue
    from hetsched.report.daemon import overview

    clusters, out = [files for files in queues.every() if files.is_slurm], console()

    def view() -> RenderableType:
        state, jobs = control.status(_address()), _jobs_of(clusters)
        parts = [overview(state, out.height)] * bool(state or not jobs)
        if jobs:
            lines = queue.lines(queue.most_telling(queue.folded(jobs)), out.width)
            parts.append(Text("\n".join([f"In Slurm: {queue.summary(jobs)}", "", *lines])))
        return Group(*parts)

    if json or not sys.stdout.isatty():
        if not (jobs := _jobs_of(clusters)):
            return status(json)
        state = control.status(_address()) or {"running": False}
        return print_json(state | {"slurm_jobs": jobs}) if json else out.print(view())
    with Live(console=out, screen=True, auto_refresh=False) as live:
        try:
            while True:
                live.update(view(), refresh=True)
                time.sleep(interval)
        except KeyboardInterrupt:
            return


def _jobs_of(queues: list["QueueFiles"]) -> list[dict[str, Any]]:
    from hetsched.commands.queue import listing

    jobs = []
    for files in queues:
        entries, forecast = files.store.entries(), listing.read_forecast(files)
        jobs += listing.described(files, entries, forecast if files.has_runner() else listing.IDLE)
    return jobs


def _serve_page(port: int, interval: float) -> None:
    from hetsched.commands.queue import listing, queues
    from hetsched.daemon import control
    from hetsched.report import live
    from hetsched.report.server import page_server

    script = live.SCRIPT.replace("INTERVAL", str(round(1000 * max(interval, 1.0))))

    def page() -> str:
        every = queues.every()
        is_stuck = any(files.store.unfinished() and not files.has_runner() for files in every)
        rows = _jobs_of(every)  # second, so that a stopped runner's forecast is never shown with it
        state, trouble = control.status(_address(), timeline=True), listing.IDLE["trouble"]
        return live.page(state, rows, listing.last_line, trouble * is_stuck, script)

    server, url = page_server(page, script, port)
    print(url, flush=True)
    with server, contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()

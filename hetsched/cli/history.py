"""`hetsched history ...`."""

import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from hetsched.cli.output import JsonFlag, console, note, print_json, writing
from hetsched.cli.replay import RunOption
from hetsched.errors import UsageError

app = typer.Typer(no_args_is_help=True, help="See and manage what has been learned.")
_KERNEL = "A kernel's name, or the start of its digest."


def _moment(seconds: float, exact: bool) -> str:
    local = datetime.fromtimestamp(seconds, UTC).astimezone()
    return local.isoformat(timespec="seconds") if exact else f"{local:%Y-%m-%d %H:%M}"


@app.command("list")
def list_kernels(json: JsonFlag = False) -> None:
    """List each kernel and device with its number of sizes and runs."""
    from hetsched.history.summary import device_label, open_history
    from hetsched.report.terminal import table

    store = open_history()
    entries: dict[tuple[str, str, str], dict[str, Any]] = {}
    for shape in store.shapes():
        work = shape.work
        entry = entries.setdefault(
            (work.name, work.kernel, shape.device),
            {"kernel": work.name, "digest": work.kernel, "device": device_label(shape.device)}
            | {"sizes": 0, "runs": 0},
        )
        entry["sizes"] += 1
        entry["runs"] += shape.runs
        entry["last_run"] = _moment(shape.updated, json)
    listed = [entries[key] for key in sorted(entries)]
    if json:
        print_json({"path": str(store.path), "kernels": listed})
    elif listed:
        headings = ["kernel", "digest", "device", "sizes", "runs", "last run"]
        console().print(table(headings, (list(entry.values()) for entry in listed), 3))
    else:
        print(f"Nothing has been recorded in {store.path} yet.")


@app.command()
def show(kernel: Annotated[str, typer.Argument(help=_KERNEL)], json: JsonFlag = False) -> None:
    """Show a kernel's time at each size on each device."""
    from hetsched.core.values import format_seconds
    from hetsched.history.summary import device_label, open_history, shapes_of
    from hetsched.predict.calibration import Margins
    from hetsched.predict.series import Series
    from hetsched.report.terminal import table

    entries, rows = [], []
    for shape in sorted(shapes_of(open_history().shapes(), kernel)):
        if not shape.recent:
            continue
        work, series, device = shape.work, Series(shape.recent), device_label(shape.device)
        low, high = series.interval(Margins())
        entries.append(
            {"kernel": work.name, "digest": work.kernel, "device": device, "variant": shape.variant}
            | {"items": work.items, "bytes": work.nbytes, "global_size": work.global_size}
            | {
                "local_size": work.local_size or None,
                "scalars": work.trips + work.scalars,
                "key": work.label,
            }
            | {"runs": shape.runs, "seconds": series.seconds, "low": low, "high": high}
        )
        size = "x".join(map(str, work.global_size)) or f"{work.items:g}"
        size += f" / {'x'.join(map(str, work.local_size))}" if work.local_size else ""
        inputs = " ".join(
            [*(f"{x:g}" for x in work.trips + work.scalars), work.label, shape.variant]
        )
        times = [format_seconds(seconds) for seconds in (series.seconds, low, high)]
        rows.append([work.kernel[:8], device, size, inputs.strip(), shape.runs, *times])
    if json:
        print_json({"sizes": entries})
    else:
        headings = [
            "digest",
            "device",
            "size",
            "scalars, key, variant",
            "runs",
            "time",
            "low",
            "high",
        ]
        console().print(table(headings, rows, 4))


@app.command()
def runs(json: JsonFlag = False) -> None:
    """List the recorded runs of programs, which `replay --run` takes."""
    from hetsched.core.values import format_seconds
    from hetsched.history.summary import device_label, open_history
    from hetsched.report.terminal import table

    store = open_history()
    totals = store.totals()
    entries: list[dict[str, Any]] = [
        {"id": s.uuid, "started": _moment(s.started, json)}
        | {"policy": s.policy, "devices": [device_label(d.key) for d in s.devices]}
        | {"jobs": totals[s.uuid][0], "seconds": totals[s.uuid][1]}
        for s in store.sessions()
        if s.uuid in totals
    ]
    if json:
        return print_json({"runs": entries})
    rows = [
        [
            e["id"][:8],
            e["started"],
            e["policy"],
            ", ".join(e["devices"]),
            e["jobs"],
            format_seconds(e["seconds"]),
        ]
        for e in entries
    ]
    console().print(table(["id", "started", "policy", "devices", "jobs", "time"], rows, 4))


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="Where to write; - is stdout.")] = Path("-"),
    trace: Annotated[
        bool, typer.Option("--trace", help="Write the latest runs as a trace for `replay`.")
    ] = False,
    run: RunOption = None,
) -> None:
    """Write the whole history, or a trace, as JSON Lines."""
    from hetsched.history.exchange import export_history
    from hetsched.history.summary import open_history

    store = open_history()
    if file.resolve() == store.path.resolve():
        raise UsageError(f"{file} is the history itself. Export to another file.")
    if trace or run:
        return _export_trace(file, run)
    with writing(file) as out:
        count = export_history(store, out)
    note(f"Exported {count:,} jobs.")


def _export_trace(file: Path, run: str | None) -> None:
    from hetsched.replay.sources import history_trace
    from hetsched.replay.trace import write_trace

    if (trace := history_trace(run)) is None:
        raise UsageError("The history has no jobs yet, so there is no trace to write.")
    with writing(file) as out:
        write_trace(trace, out)
    note(f"Exported {sum(len(jobs) for _, jobs in trace.runs):,} jobs.")


@app.command("import")
def import_file(
    file: Annotated[Path, typer.Argument(help="A file from `history export`.")],
    json: JsonFlag = False,
) -> None:
    """Add an exported history. Jobs that are already here are not added again."""
    from hetsched.history.exchange import import_history
    from hetsched.history.summary import open_history

    count = import_history(open_history(), file)
    if json:
        print_json({"imported": count})
    else:
        print(f"Imported {count:,} new jobs.")


@app.command()
def prune(
    keep: Annotated[
        int | None,
        typer.Option(
            min=0, max=2**62, help="Keep this many of the latest jobs, and all predictions."
        ),
    ] = None,
    older_than: Annotated[
        float | None,
        typer.Option(min=0, metavar="DAYS", help="Forget what has not run for so long."),
    ] = None,
    kernel: Annotated[str | None, typer.Option(help=f"Forget one kernel. {_KERNEL}")] = None,
    json: JsonFlag = False,
) -> None:
    """Forget jobs and give the space back."""
    from hetsched.history.summary import open_history, shapes_of

    if keep is None and older_than is None and kernel is None:
        raise UsageError("Say what to forget, with --keep N, --older-than DAYS or --kernel NAME.")
    store = open_history()
    digests = (
        set() if kernel is None else {s.work.kernel for s in shapes_of(store.shapes(), kernel)}
    )
    before = None if older_than is None else time.time() - older_than * 86400
    count = store.prune(keep, before, digests)
    for plans in store.path.parent.glob("platform/*/programs/*"):  # they may name tuned forms
        plans.unlink(missing_ok=True)
    if json:
        print_json({"removed": count})
    else:
        print(f"Removed {count:,} jobs.")

"""`hetsched replay`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hetsched.cli.output import HtmlOption, JsonFlag, check_outputs, console, note, print_json, save
from hetsched.cli.policies import allow_local_policies
from hetsched.errors import UsageError

if TYPE_CHECKING:
    from hetsched.replay.logs.log import JobLog

RunOption = Annotated[
    str | None, typer.Option(metavar="ID", help="One run from `history runs`, or `last`.")
]


def replay(
    file: Annotated[
        Path | None,
        typer.Argument(help="A job log, a trace or a runtime table. Default: your history."),
    ] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(help="A name, module:Class, or `all`. Repeat it, or use commas."),
    ] = None,
    devices: Annotated[
        list[str] | None,
        typer.Option(help="Names or kinds, as in gpu*4,gpu@2x: a count, and a speed."),
    ] = None,
    oracle: Annotated[
        bool, typer.Option("--oracle", help="Policies know each job's time, and need not learn.")
    ] = False,
    batch: Annotated[
        int | None, typer.Option(help="Draw this many jobs, with replacement.")
    ] = None,
    batches: Annotated[int, typer.Option(help="Run so many batches, one after another.")] = 1,
    seed: Annotated[int, typer.Option(help="Equal seeds give equal output.")] = 0,
    rate: Annotated[float | None, typer.Option(help="Poisson arrivals, in jobs a second.")] = None,
    noise: Annotated[float, typer.Option(help="Error put on predictions; 0.3 is about 30%.")] = 0.0,
    split: Annotated[
        bool, typer.Option("--split", help="Jobs can be split, and their times divide evenly.")
    ] = False,
    deadlines: Annotated[
        float | None, typer.Option(help="Give each job one, up to so many times the lower bound.")
    ] = None,
    watts: Annotated[
        list[str] | None,
        typer.Option(metavar="DEVICE=WATTS", help="What a device draws when busy."),
    ] = None,
    run: RunOption = None,
    queue: Annotated[bool, typer.Option("--queue", help="Replay your queue's ended jobs.")] = False,
    example: Annotated[bool, typer.Option("--example", help="Replay the example trace.")] = False,
    schedule: Annotated[Path | None, typer.Option(help="Write each job's place as CSV.")] = None,
    html: HtmlOption = None,
    perfetto: Annotated[Path | None, typer.Option(help="Write a trace for Perfetto.")] = None,
    json: JsonFlag = False,
) -> None:
    """Compare scheduling policies on recorded work, in simulation. Needs no OpenCL."""
    from hetsched.replay import compare, sources
    from hetsched.replay.logs.compare import LogResult
    from hetsched.report import logs, replay, schedules
    from hetsched.report.terminal import table
    from hetsched.textfile import printable

    if sum(map(bool, (file, run, queue, example))) > 1:
        raise UsageError("Give only one of a file, --run, --queue and --example.")
    check_outputs([schedule, html, perfetto], [file])
    allow_local_policies(policy or [])
    try:
        drawn = {
            name: float(own) for name, _, own in (text.rpartition("=") for text in watts or ())
        }
    except ValueError:
        raise UsageError(
            "--watts takes a device's name or kind and a number, as in gpu=250."
        ) from None
    result = compare.replay(
        _own_queue() if queue else sources.EXAMPLE if example else file,
        policies=policy,
        devices=devices,
        oracle=oracle,
        batch=batch,
        batches=batches,
        seed=seed,
        rate=rate,
        noise=noise,
        run=run,
        split=split,
        deadlines=deadlines,
        watts=drawn,
    )
    if not example and result.source == sources.EXAMPLE_NAME:
        note("Your history is empty, so this replays the example trace.")
    report, files = (logs, logs) if isinstance(result, LogResult) else (replay, schedules)
    save(schedule, lambda: files.schedule_csv(result))
    save(html, lambda: report.page(result))
    save(perfetto, lambda: files.chrome_trace(result))
    if Path("-") in (schedule, html, perfetto):
        return
    if json:
        return print_json(result.to_json())
    out = console()
    out.print(*map(printable, report.summary(result)), "", sep="\n")
    out.print(table(*report.comparison(result)), "", printable(report.winner(result)), sep="\n")


def _own_queue() -> "JobLog":
    from hetsched.cli.queue import open_files
    from hetsched.commands.queue.as_log import as_log

    return as_log(open_files())

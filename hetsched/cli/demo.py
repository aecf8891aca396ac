"""`hetsched demo`."""

import os
from collections import Counter
from typing import Annotated

import typer

from hetsched.cli.devices import DevicesOption
from hetsched.cli.output import JsonFlag, console, note, print_json, progress

_STAND_IN = (
    "There is no GPU here. Two CPU runtimes, each pinned to its own cores, stand in for a "
    "CPU and a GPU."
)
_ALONE = (
    "These devices cannot run side by side, so there is little for a policy to gain. Add a GPU's "
    "driver, or a second CPU runtime such as PoCL."
)


def demo(
    selection: DevicesOption = None,
    launches: Annotated[int, typer.Option(min=1, max=1000, help="Launches in the batch.")] = 120,
    json: JsonFlag = False,
) -> None:
    """Run a mixed batch under several policies and check it. Your history is not touched."""
    from hetsched.core.values import format_seconds
    from hetsched.report.terminal import Bar, gantt, table
    from hetsched.suite import demo

    selection = selection or os.environ.get("HETSCHED_DEVICES") or demo.stand_in_selection()
    with progress(demo.STEPS) as step:
        devices, trials = demo.run_demo(selection, launches, step)
    ids = [device.id for device in devices]
    side_by_side = any(not a.resources & b.resources for a in devices for b in devices)
    stand_in = side_by_side and all(device.kind == "cpu" for device in devices)
    wrong = sorted({name for trial in trials for name in trial.outcome.wrong})
    counts = [Counter(job.device.id for job in t.outcome.jobs if job.device) for t in trials]
    if json:
        runs = [
            {"policy": t.policy, "history": t.history, "seconds": t.outcome.seconds, "jobs": count}
            for t, count in zip(trials, counts, strict=True)
        ]
        print_json({"devices": ids, "stand_in": stand_in, "correct": not wrong, "runs": runs})
    else:
        out = console()
        out.print(f"{launches} launches on {', '.join(ids)}.")
        if stand_in or not side_by_side:
            out.print(_STAND_IN if stand_in else _ALONE)
        baseline = next(t.outcome.seconds for t in trials if t.policy == "fastest-only")
        rows = [
            [
                t.policy,
                t.history,
                format_seconds(t.outcome.seconds),
                f"{baseline / t.outcome.seconds:.2f}x",
            ]
            + [count[id] for id in ids]
            for t, count in zip(trials, counts, strict=True)
        ]
        headings = ["policy", "history", "time", "speed-up", *(f"jobs on {id}" for id in ids)]
        charts = {
            f"{t.policy}, {t.history}": [
                Bar(
                    job.device.id,
                    job.name,
                    job.started - t.outcome.start,
                    job.ended - t.outcome.start,
                )
                for job in t.outcome.jobs
                if job.device and job.started and job.ended
            ]
            for t in trials
        }
        out.print("", table(headings, rows, 2), "", gantt(charts, ids, out.width), sep="\n")
        if not wrong:
            out.print("\nEvery result matches NumPy.")
    if wrong:
        note(f"error: these results differ from NumPy's: {', '.join(wrong)}")
        raise typer.Exit(1)

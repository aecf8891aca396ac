"""`hetsched demo`."""

from typing import Annotated

import typer

from hetsched.cli.devices import DevicesOption
from hetsched.cli.output import JsonFlag, console, print_json
from hetsched.cli.suite import exit_if_wrong
from hetsched.progress import progress

_APPLICATIONS = ("backprop", "bfs", "hotspot", "kmeans", "pathfinder", "spmv", "streamcluster")


def demo(
    selection: DevicesOption = None,
    jobs: Annotated[int, typer.Option(min=1, max=1000, help="Applications in the batch.")] = 28,
    json: JsonFlag = False,
) -> None:
    """Run a mixed batch under several policies and check it. Your history is not touched."""
    from hetsched.report.terminal import gantt, table
    from hetsched.suite import experiment, pages
    from hetsched.suite.cases import make_cases

    cases = make_cases(_APPLICATIONS[:jobs])
    runs = [("throughput", "cold"), *((p, "warm") for p in (*experiment.BASELINES, "throughput"))]
    with progress(len(cases) + len(runs)) as step:
        result = experiment.run_experiment(selection, cases, runs, step, length=jobs, repeats=2)
    if json:
        print_json(pages.to_json(result))
    else:
        out = console()
        chart = gantt(pages.charts(result), [device.id for device in result.devices], out.width)
        out.print(
            *pages.summary(result), "", table(*pages.policy_table(result), 2), "", chart, sep="\n"
        )
        if not result.wrong:
            out.print("\nEvery result matches NumPy.")
    exit_if_wrong(result.wrong)

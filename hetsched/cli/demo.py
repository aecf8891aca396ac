"""`hetsched demo`."""

import os
import warnings
from typing import Annotated

import typer

from hetsched.cli.devices import DevicesOption
from hetsched.cli.output import JsonFlag, console, print_json
from hetsched.cli.suite import exit_if_wrong
from hetsched.errors import HetschedError, HetschedWarning
from hetsched.progress import progress

_POLICIES = ("fastest-only", "preferred", "throughput")
_QUEUES = 3


def demo(
    selection: DevicesOption = None,
    jobs: Annotated[int, typer.Option(min=1, max=1000, help="Applications in the batch.")] = 24,
    json: JsonFlag = False,
) -> None:
    """Show an unmodified script, a split launch and a mixed batch. Your history is not touched."""
    from hetsched.report.terminal import gantt, table
    from hetsched.suite import experiment, pages, showcase
    from hetsched.suite.cases import NAMES, make_cases

    selection = (
        selection or os.environ.get("HETSCHED_DEVICES") or experiment.stand_in_selection() or ""
    )
    cases, runs = make_cases(NAMES[:jobs]), [(policy, "warm") for policy in _POLICIES]
    script = split = None
    with progress(len(cases) + _QUEUES * len(runs) + 2) as step:
        result = experiment.run_experiment(
            selection, cases, runs, step, length=jobs, queues=_QUEUES, repeats=1
        )
        if result.side_by_side:
            step("Splitting one launch")
            split = showcase.split_launch(selection)
            step("Running an unmodified script")
            try:
                script = showcase.unmodified_script(selection, result.devices)
            except HetschedError as error:
                warnings.warn(f"The script is left out: {error}", HetschedWarning, stacklevel=1)
    if json:
        parts = {"script": script and script._asdict(), "split": split and split._asdict()}
        print_json(pages.to_json(result) | parts)
    else:
        out, (*about, batch) = console(), pages.summary(result)
        out.print(*about, sep="\n")
        if result.side_by_side:
            out.print(
                "\n1. An unmodified PyOpenCL script with one queue, in its second run", style="bold"
            )
            out.print(str(script or "   Left out, as the warning above says."))
            out.print(
                "\n2. One launch, of Euclid's algorithm, split between the devices", style="bold"
            )
            out.print(str(split))
        out.print(f"\n{'3. ' * result.side_by_side}A mixed batch", style="bold")
        chart = gantt(pages.charts(result), [device.id for device in result.devices], out.width)
        out.print(batch, "", table(*pages.policy_table(result), 2), "", chart, sep="\n")
        if not result.wrong:
            out.print("\nEvery result in the batch matches NumPy.")
    exit_if_wrong(result.wrong)

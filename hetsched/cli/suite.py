"""`hetsched suite ...`."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from hetsched.cli.devices import DevicesOption
from hetsched.cli.output import JsonFlag, check_outputs, console, note, print_json, save
from hetsched.cli.policies import allow_local_policies
from hetsched.progress import progress

app = typer.Typer(no_args_is_help=True, help="Twelve applications: checked, timed and compared.")
_Apps = Annotated[
    list[str] | None, typer.Option("--app", help="Repeat it, or use commas. Default: all.")
]
_Page = Annotated[Path, typer.Option(help="Where to write the report.")]


def _words(given: Sequence[str] | None) -> list[str]:
    return [word.strip() for item in given or () for word in item.split(",") if word.strip()]


def exit_if_wrong(wrong: Sequence[str]) -> None:
    if wrong:
        note(f"error: these results differ from the reference: {', '.join(wrong)}")
        raise typer.Exit(1)


@app.command()
def run(
    apps: _Apps = None,
    size: Annotated[
        list[str] | None, typer.Option(help="small, medium or large; or several. Default: medium.")
    ] = None,
    selection: DevicesOption = None,
    policy: Annotated[
        list[str] | None, typer.Option(help="Default: throughput and three baselines.")
    ] = None,
    jobs: Annotated[
        int, typer.Option(min=0, max=2000, help="Applications in a queue. 0 only checks and times.")
    ] = 48,
    queues: Annotated[
        int, typer.Option(min=1, max=100, help="Shuffled queues for each policy.")
    ] = 1,
    processes: Annotated[
        int, typer.Option(min=0, max=64, help="Deal the queue out to so many, under a daemon.")
    ] = 0,
    seed: Annotated[int, typer.Option(min=0, help="For the inputs and the order.")] = 0,
    html: _Page = Path("suite.html"),
    table: Annotated[Path, typer.Option(help="Where to write the runtime table.")] = Path(
        "suite.csv"
    ),
    json: JsonFlag = False,
) -> None:
    """Check and time each application, then queue them under each policy, cold and warm."""
    from hetsched.report import terminal
    from hetsched.suite import experiment, pages
    from hetsched.suite.cases import NAMES, make_cases

    check_outputs([html, table], [])
    allow_local_policies(policy or [])
    cases = make_cases(_words(apps) or NAMES, _words(size) or ["medium"], seed)
    runs = experiment.plan(_words(policy) or ["throughput", *experiment.BASELINES]) if jobs else []
    with progress(len(cases) + queues * len(runs)) as step:
        result = experiment.run_experiment(
            selection, cases, runs, step, length=jobs, queues=queues, processes=processes, seed=seed
        )
    save(html, lambda: pages.experiment_page(result))
    save(table, lambda: pages.runtime_table(result))
    if json:
        print_json(pages.to_json(result))
    else:
        policies = ["", terminal.table(*pages.policy_table(result), 2)] if runs else []
        console().print(
            *pages.summary(result),
            "",
            terminal.table(*pages.solo_table(result), 4),
            *policies,
            sep="\n",
        )
    note(f"Wrote {html} and {table}.")
    exit_if_wrong(result.wrong)


@app.command()
def characterize(
    apps: _Apps = None,
    size: Annotated[str, typer.Option(help="small, medium or large.")] = "medium",
    clusters: Annotated[int, typer.Option(min=1, max=12, help="The size of the subset.")] = 5,
    html: _Page = Path("characterization.html"),
    json: JsonFlag = False,
) -> None:
    """Cluster the applications by what they do, and name the nearest to each of your kernels."""
    from hetsched.report.terminal import table
    from hetsched.runtime.runtime import Runtime
    from hetsched.suite import characterisation, pages
    from hetsched.suite.cases import NAMES, make_cases

    check_outputs([html], [])
    cases, features = make_cases(_words(apps) or NAMES, [size]), {}
    with (
        tempfile.TemporaryDirectory() as home,
        Runtime(home=home) as rt,
        rt.pinned(),
        progress(len(cases)) as step,
    ):
        for case in cases:
            step(f"Counting {case.name}")
            features[case.name] = characterisation.application_features(rt, case)
    result = characterisation.characterise(
        features, characterisation.recorded_features(), min(clusters, len(cases))
    )
    save(html, lambda: pages.characterisation_page(result))
    if json:
        print_json(asdict(result))
    else:
        own = ["", table(*pages.own_table(result), 2)] if result.own_kernels else []
        console().print(
            table(*pages.loading_table(result)),
            "",
            table(*pages.cluster_table(result), 3),
            *own,
            sep="\n",
        )
    note(f"Wrote {html}.")

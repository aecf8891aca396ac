"""`hetsched explain`."""

import itertools
import re
from pathlib import Path
from typing import Annotated

import typer

from hetsched.cli import commands, launches
from hetsched.cli.options import Pretend
from hetsched.cli.output import (
    HtmlOption,
    JsonFlag,
    check_outputs,
    print_json,
    print_sections,
    save,
)
from hetsched.errors import HetschedError, UsageError


def _targets(given: list[str]) -> list[str]:
    """A comma before a number continues a selector's cores."""
    names = (name.strip() for item in given for name in re.split(r",(?!\d+(?:-\d+)?(?:,|$))", item))
    return list(dict.fromkeys(names))


def explain(
    words: Annotated[
        list[str],
        typer.Argument(metavar="FILE | -- COMMAND...", help="OpenCL C, CUDA or HIP; or a program."),
    ],
    global_size: Annotated[
        str, typer.Option("--global", metavar="SIZES", help="As in 1024,1024 or 1024x1024.")
    ] = "",
    kernel: launches.KernelOption = None,
    local: Annotated[
        list[str] | None,
        typer.Option(
            "--local", "--block", metavar="SIZES", help="Numbers or macros. Repeat it for choices."
        ),
    ] = None,
    grid: Annotated[
        str, typer.Option(metavar="SIZES", help="CUDA's count of blocks, in place of --global.")
    ] = "",
    arg: launches.ArgOption = None,
    device: Annotated[
        list[str] | None,
        typer.Option("--device", "--devices", help="Profile names, .toml files or devices here."),
    ] = None,
    define: launches.DefineOption = None,
    include: launches.IncludeOption = None,
    options: launches.BuildOption = "",
    model: Annotated[str, typer.Option(help="default, hong-kim or gpuperf.")] = "default",
    pretend: Pretend = None,
    html: HtmlOption = None,
    json: JsonFlag = False,
) -> None:
    """Predict a kernel's time from its source, and say where it goes.

    A file is not run. A command runs once, and its costliest kernel is explained.
    """
    own = {"--global": global_size, "--grid": grid, "--local": local, "--arg": arg, "-D": define}
    if commands.is_command(words, own | {"-I": include, "--options": options}):
        check_outputs([html], [])
        if len(targets := _targets(device or [""])) > 1:
            raise UsageError("A command is explained for one --device at a time.")
        return commands.explain(words, kernel, targets[0], model, pretend, html, json)

    from hetsched.report import explanation as report
    from hetsched.runtime import explaining, ranking

    check_outputs([html], [file := Path(words[0])])
    args, values = launches.parse_arguments(arg or []), launches.macro_values(define or [])
    sizes, targets = list(dict.fromkeys(local or [""])), _targets(device or [""])
    if bool(global_size) == bool(grid) or (grid and not local):
        raise UsageError(
            "Give the launch's size as --global SIZES, or as --grid SIZES --block SIZES."
        )
    profiles = [explaining.find_profile(target or None) for target in targets]
    names, wanted = [], []
    for macros, size in itertools.product(
        launches.combinations(values, len(sizes) * len(targets)), sizes
    ):
        words = [f"-D {name}={value}" for name, value in macros.items() if len(values[name]) > 1]
        words += [f"{'--block' if grid else '--local'} {size}"] * (len(sizes) > 1)
        names += [" ".join([*words, *[target] * (len(targets) > 1)]) for target in targets]
        group = launches.parse_sizes(size, macros) if size else None
        whole = launches.parse_sizes(global_size or grid, macros)
        if grid and group:
            pairs = list(itertools.zip_longest(whole, group, fillvalue=1))
            whole, group = tuple(a * b for a, b in pairs), tuple(b for _, b in pairs)
        flags = launches.build_options(macros, include or [], options)
        wanted.append(ranking.Launch(file, kernel, whole, group, args, flags))
    results = list(zip(names, ranking.explain_all(wanted, profiles, model), strict=True))
    choices = [(name, e) for name, e in results if not isinstance(e, HetschedError)]
    refused = [(name, e) for name, e in results if isinstance(e, HetschedError)]
    if not choices:
        raise refused[0][1]
    choices.sort(key=lambda choice: choice[1].seconds)
    best, reasons = choices[0][1], [(name, str(error)) for name, error in refused]
    parts = [report.ranking(choices, reasons)] * bool(choices[1:] or refused) + report.sections(
        best
    )
    save(html, lambda: report.page(parts, best))
    if json:
        ranked = [{"choice": name} | e.to_json() for name, e in choices]
        left_out = [{"choice": name, "error": why} for name, why in reasons]
        return print_json(
            best.to_json() | ({"choices": ranked, "left_out": left_out} if len(parts) > 4 else {})
        )
    print_sections(parts if str(html) != "-" else ())

"""`hetsched explain`."""

import itertools
import random
import re
import statistics
from pathlib import Path
from typing import Annotated, Any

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

_MOST_OTHERS = 32
"""Measured configurations that are not among the choices. Each must be counted too."""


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
    measured: Annotated[
        Path | None,
        typer.Option(
            help="Timed configurations that correct the rest: CSV, or Kernel Tuner's cache."
        ),
    ] = None,
    compiler: Annotated[
        bool, typer.Option(help="Ask the card's compiler for the registers, if it is installed.")
    ] = True,
    pretend: Pretend = None,
    html: HtmlOption = None,
    json: JsonFlag = False,
) -> None:
    """Predict a kernel's time from its source, and say where it goes.

    A file is not run. A command runs once, and its costliest kernel is explained.
    """
    own = {"--global": global_size, "--grid": grid, "--local": local, "--arg": arg, "-D": define}
    if commands.is_command(
        words, own | {"-I": include, "--options": options, "--measured": measured}
    ):
        check_outputs([html], [])
        if len(targets := _targets(device or [""])) > 1:
            raise UsageError("A command is explained for one --device at a time.")
        return commands.explain(words, kernel, targets[0], model, pretend, html, json)

    from hetsched.kernel.source import load_any_source
    from hetsched.report import explanation as report
    from hetsched.runtime import explaining, ranking

    check_outputs([html], [file := Path(words[0]), *filter(None, [measured])])
    args, values = launches.parse_arguments(arg or []), launches.macro_values(define or [])
    sizes, targets = list(dict.fromkeys(local or [""])), _targets(device or [""])
    if bool(global_size) == bool(grid) or (grid and not local):
        raise UsageError(
            "Give the launch's size as --global SIZES, or as --grid SIZES --block SIZES."
        )
    profiles = [explaining.find_profile(target or None) for target in targets]
    settings = list(
        itertools.product(launches.combinations(values, len(sizes) * len(targets)), sizes)
    )
    names = []
    for macros, size in settings:
        words = [f"-D {name}={value}" for name, value in macros.items() if len(values[name]) > 1]
        words += [f"{'--block' if grid else '--local'} {size}"] * (len(sizes) > 1)
        names += [" ".join([*words, *[target] * (len(targets) > 1)]) for target in targets]

    def launch(macros: dict[str, str], size: str) -> ranking.Launch:
        group = launches.parse_sizes(size, macros) if size else None
        whole = launches.parse_sizes(global_size or grid, macros)
        if grid and group:
            pairs = list(itertools.zip_longest(whole, group, fillvalue=1))
            whole, group = tuple(a * b for a, b in pairs), tuple(b for _, b in pairs)
        flags = launches.build_options(macros, include or [], options)
        return ranking.Launch(file, kernel, whole, group, args, flags)

    timed: dict[int, float] = {}
    if measured is not None:
        if len(targets) > 1:
            raise UsageError("Measurements are of one device. Name one with --measured.")
        text = " ".join(
            [
                *load_any_source(file, launch(*settings[0]).options).lines,
                *sizes,
                grid,
                global_size,
                *values,
            ]
        )
        timed = _add_measured(settings, measured, text, values)
    found = ranking.explain_all([launch(*own) for own in settings], profiles, model, compiler)
    if timed:
        found = _corrected(found, [macros for macros, _ in settings], timed)
    results = list(zip(names, found, strict=False))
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


def _add_measured(
    settings: list[tuple[dict[str, str], str]], file: Path, text: str, values: dict[str, list[str]]
) -> dict[int, float]:
    """The seconds by position in `settings`, to which those that are not among them are added."""
    from hetsched.runtime.timed_choices import read_timed

    def key(macros: dict[str, str], size: str) -> object:
        return frozenset(macros.items()), size and launches.parse_sizes(size, macros)

    rows, (usual, size) = read_timed(file, text), settings[0]
    open_ = [name for name, own in values.items() if own[1:] and name not in rows[0].macros]
    if open_ := open_ + ["local"] * (len({s for _, s in settings}) > 1 and not rows[0].local):
        raise UsageError(f"{file} does not say which {open_[0]} each time is of. Add that column.")
    for name in rows[0].macros.keys() - values.keys():
        if len(seen := {row.macros[name] for row in rows}) > 1:
            raise UsageError(
                f"{name} varies in {file}. Give its values too, as in -D {name}={min(seen)}."
            )
        for macros, _ in settings:
            macros[name] = seen.copy().pop()
    places = {key(*own): at for at, own in enumerate(settings)}
    random.Random(0).shuffle(rows)
    times: dict[int, list[float]] = {}
    room = len(settings) + _MOST_OTHERS
    for row in rows:
        own = usual | row.macros, row.local or size
        if key(*own) not in places and len(settings) < room:
            places[key(*own)] = len(settings)
            settings.append(own)
        if (at := places.get(key(*own))) is not None:
            times.setdefault(at, []).append(row.seconds)
    return {at: statistics.median(own) for at, own in times.items()}


def _corrected(
    found: list[Any], macros: list[dict[str, str]], timed: dict[int, float]
) -> list[Any]:
    from hetsched.runtime.ranking import with_measurements

    valid = [at for at, e in enumerate(found) if not isinstance(e, HetschedError)]
    if not (seconds := {i: timed[at] for i, at in enumerate(valid) if at in timed}):
        raise UsageError(f"No measured configuration can be explained: {found[min(timed)]}")
    better = with_measurements([found[at] for at in valid], [macros[at] for at in valid], seconds)
    return [dict(zip(valid, better, strict=True)).get(at, e) for at, e in enumerate(found)]

"""`hetsched analyze` and `hetsched coarsen`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from hetsched.cli import launches
from hetsched.cli.output import JsonFlag, check_outputs, console, note, print_json, save
from hetsched.errors import UsageError


def _options(define: list[str] | None, include: list[Path] | None, others: str) -> list[str]:
    settings = launches.combinations(launches.macro_values(define or []))
    if len(settings) > 1:
        raise UsageError("Give each macro one value. `explain` and `tune` compare several.")
    return launches.build_options(settings[0], include or [], others)


def analyze(
    file: launches.AnySourceArgument,
    define: launches.DefineOption = None,
    include: launches.IncludeOption = None,
    options: launches.BuildOption = "",
    json: JsonFlag = False,
) -> None:
    """List a file's kernels, with what each reads and writes."""
    from hetsched.kernel import analysis
    from hetsched.report.terminal import table

    program = analysis.read_valid_program(file, _options(define, include, options))
    kernels, unread = program.kernels.values(), dict(program.module.unread)
    if json:
        entries = [
            {"kernel": k.name, "reads": sorted(k.reads), "writes": sorted(k.writes)}
            | {"registers": k.registers, "splittable": k.splittable, "why_whole": k.why_whole}
            for k in kernels
        ]
        return print_json({"kernels": entries, "unread": unread})
    rows = [
        [
            k.name,
            *(", ".join(sorted(names)) for names in (k.reads, k.writes)),
            k.why_whole or "yes",
            str(k.registers),
        ]
        for k in kernels
    ]
    console().print(table(["kernel", "reads", "writes", "can be split", "registers"], rows, 4))
    for name, why in unread.items():
        note(f"{name} was not read. {why}")


def coarsen(
    file: launches.AnySourceArgument,
    factor: Annotated[int, typer.Option(help="How many work-items are merged.")],
    kernel: launches.KernelOption = None,
    dim: Annotated[int, typer.Option(help="0, 1 or 2.")] = 0,
    stride: Annotated[int, typer.Option(help="How far apart they lie; 0 is furthest.")] = 1,
    define: launches.DefineOption = None,
    include: launches.IncludeOption = None,
    options: launches.BuildOption = "",
    out: Annotated[Path | None, typer.Option(help="A file for the result.")] = None,
    device_only: Annotated[
        bool, typer.Option("--device-only", help="Leave out a CUDA file's host code.")
    ] = False,
) -> None:
    """Print the source with each work-item doing the work of several."""
    from hetsched.variants import coarsening

    check_outputs([out], [file])
    flags = _options(define, include, options)
    text = coarsening.coarsen(file, kernel, factor, dim, stride, flags, device_only=device_only)
    if out is None:
        sys.stdout.write(text)
    save(out, lambda: text)

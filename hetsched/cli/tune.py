"""`hetsched tune`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hetsched.cli import commands, launches
from hetsched.cli.devices import DevicesOption
from hetsched.cli.options import Pretend
from hetsched.cli.output import JsonFlag, check_outputs, console, note, print_json, save
from hetsched.errors import UsageError

if TYPE_CHECKING:
    from hetsched.routines.tuning import DeviceTuning


def tune(
    words: Annotated[
        list[str], typer.Argument(metavar="FILE | -- COMMAND...", help="OpenCL C, or a program.")
    ],
    global_size: launches.GlobalOption = "",
    kernel: launches.KernelOption = None,
    local: Annotated[
        str | None, typer.Option(metavar="SIZES", help="Numbers, or formulas of macros.")
    ] = None,
    arg: launches.ArgOption = None,
    define: launches.DefineOption = None,
    constraint: Annotated[
        list[str] | None, typer.Option(help="On macros and scalars, as in 'T*W <= 256'.")
    ] = None,
    search: Annotated[
        str, typer.Option(help="What to vary besides the macros; may be empty.")
    ] = "local,coarsen,stage",
    include: launches.IncludeOption = None,
    options: launches.BuildOption = "",
    selection: DevicesOption = None,
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", help="For all devices together.")
    ] = 30.0,
    emit: Annotated[Path | None, typer.Option(help="Write the winner as a .cl file.")] = None,
    pretend: Pretend = None,
    json: JsonFlag = False,
) -> None:
    """Search for a faster variant of a kernel. Later launches use it. Run it again to go on.

    A command runs once, and its costliest kernels are tuned on their own data.
    """
    own = {"--global": global_size, "--kernel": kernel, "--local": local, "--arg": arg}
    own |= {"-D": define, "--constraint": constraint, "--options": options}
    if commands.is_command(words, {**own, "-I": include, "--emit": emit}):
        return commands.tune(words, selection, budget, pretend, json)
    if not global_size:
        raise UsageError("Give the launch's size as --global SIZES, or a command after --.")

    from hetsched.core.values import format_seconds
    from hetsched.kernel.analysis import read_valid_program
    from hetsched.kernel.info import choose_kernel
    from hetsched.report.terminal import table
    from hetsched.runtime.runtime import Runtime
    from hetsched.runtime.sample_arguments import sample_arguments

    check_outputs([emit], [file := Path(words[0])])
    values = launches.macro_values(define or [])
    firsts = {name: own[0] for name, own in values.items()}
    params = {name: own for name, own in values.items() if len(own) > 1}

    def shape(setting: dict[str, object]) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        macros = firsts | {name: str(value) for name, value in setting.items()}
        return launches.parse_sizes(global_size, macros), launches.parse_sizes(
            local, macros
        ) if local else None

    flags = launches.build_options(firsts, include or [], options)
    program = read_valid_program(file, flags)
    info = choose_kernel(program.kernels, kernel)
    args = sample_arguments(program, info, *shape({}), launches.parse_arguments(arg or []))
    shaped = any(name in f"{global_size} {local}" for name in params)
    with Runtime(selection) as rt:
        result = rt.program(file, flags)[info.name].tune(
            *shape({}),
            *args,
            budget_seconds=budget,
            params=params,
            constraints=constraint or (),
            shape=shape if shaped else None,
            search=[word.strip() for word in search.split(",") if word.strip()],
        )
    save(emit, lambda: _header(result.best) + result.best.source)
    if json:
        entries = [asdict(r) | {"speedup": r.speedup} for r in result.devices.values()]
        return print_json({"kernel": info.name, "speedup": result.speedup, "devices": entries})
    rows = [
        [
            r.device,
            r.variant or "as written",
            _tally(r),
            format_seconds(r.original_seconds),
            format_seconds(r.seconds),
            f"{r.speedup:.2f}x",
        ]
        for r in result.devices.values()
    ]
    if str(emit) != "-":
        console().print(
            table(["device", "best variant", "tried", "before", "after", "speed-up"], rows, 3)
        )
    for refusal in dict.fromkeys(line for r in result.devices.values() for line in r.refusals):
        note(refusal)


def _tally(result: "DeviceTuning") -> str:
    faults = Counter(trial["status"] for trial in result.trials if trial["status"] != "ok")
    return ", ".join(
        [
            f"{len(result.trials)} of {result.space}",
            *(f"{n} {status}" for status, n in faults.items()),
        ]
    )


def _header(r: "DeviceTuning") -> str:
    lines = [
        f"{r.kernel}, tuned for {r.device}: {r.variant or 'as written'}, {r.speedup:.2f}x.",
        f"Launch it with the global size {r.global_size} and the local size {r.local_size}.",
        *[f"Build it with {' '.join(r.options)}"] * bool(r.options),
    ]
    return (
        "".join(f"// {' '.join(line.split())}.\n".replace("..\n", ".\n") for line in lines) + "\n"
    )

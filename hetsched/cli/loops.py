"""`hetsched loops`."""

from pathlib import Path
from typing import Annotated

import typer

from hetsched.cli import launches, routines
from hetsched.cli.devices import DevicesOption
from hetsched.cli.output import JsonFlag, check_outputs, note


def loops(
    file: Annotated[Path, typer.Argument(help="A C file.")],
    function: Annotated[
        str | None, typer.Option(help="May be left out if there is only one.")
    ] = None,
    arg: launches.ArgOption = None,
    define: Annotated[
        list[str] | None, typer.Option("-D", metavar="NAME=VALUE", help="A macro.")
    ] = None,
    include: launches.IncludeOption = None,
    selection: DevicesOption = None,
    budget: routines.BudgetOption = 0.0,
    variant: routines.VariantOption = None,
    profile: routines.ProfileOption = None,
    emit: routines.EmitOption = None,
    out: routines.OutOption = None,
    json: JsonFlag = False,
) -> None:
    """Turn a C function of loops into kernels, and time them. Arrays not given are random."""
    import numpy as np

    from hetsched.runtime.runtime import Runtime
    from hetsched.runtime.sample_arguments import random_array

    check_outputs([emit, out], [file])
    macros = {name: values[-1] for name, values in launches.macro_values(define or []).items()}
    named, rng = launches.parse_arguments(arg or []), np.random.default_rng(0)
    with Runtime(selection) as rt:
        routine = rt.loops(
            file, launches.build_options(macros, include or [], ""), function=function
        )
        routines.check_out(out, routine.written, profile)
        for name, (shape, dtype) in routine._missing_arrays(named).items():
            named[name] = random_array(name, shape, dtype, rng)
        entries, code, arrays = routines.measure(rt, routine, named, budget, variant, profile, emit)
    routines.save_code(emit, code)
    routines.save_arrays(out, arrays, routine.written)
    nests = routine._nests(named)
    for nest in () if json else nests:
        found = (
            f"{what} {', '.join(names)}"
            for what, names in nest.items()
            if isinstance(names, list) and names
        )
        otherwise = "by wavefronts" if nest["wavefront"] else "in order"
        note(f"line {nest['line']}: {'; '.join(found) or otherwise}")
        for line in str(nest["note"]).splitlines():
            note(line)
    if "-" not in (str(emit), str(out)):
        columns = {"launches": lambda e: f"{e['launches']:,}"}
        if entries[0].get("result") is not None:
            columns["result"] = lambda e: f"{e['result']:.7g}"
        routines.show({"function": routine.name, "nests": nests}, entries, columns, json)

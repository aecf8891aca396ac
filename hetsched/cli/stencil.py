"""`hetsched stencil`."""

import math
import re
from typing import Annotated

import typer

from hetsched.cli import launches, routines
from hetsched.cli.devices import DevicesOption
from hetsched.cli.output import JsonFlag, check_outputs
from hetsched.errors import UsageError


def stencil(
    formula: Annotated[str, typer.Argument(help="As in 'u[i] = 0.5 * (u[i-1] + u[i+1])'.")],
    shape: Annotated[
        str | None, typer.Option(metavar="SIZES", help="Of the arrays not given, which are random.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1)] = 1,
    boundary: Annotated[
        str, typer.Option(help="fixed, periodic, clamp or zero; or one for each axis, with commas.")
    ] = "fixed",
    dtype: Annotated[
        str, typer.Option(help="Of random arrays, such as float64 or uint8.")
    ] = "float32",
    arg: launches.ArgOption = None,
    selection: DevicesOption = None,
    budget: routines.BudgetOption = 0.0,
    variant: routines.VariantOption = None,
    profile: routines.ProfileOption = None,
    emit: routines.EmitOption = None,
    out: routines.OutOption = None,
    json: JsonFlag = False,
) -> None:
    """Generate, tune and time a stencil on each device."""
    import numpy as np

    from hetsched.runtime.runtime import Runtime
    from hetsched.runtime.sample_arguments import random_array

    check_outputs([emit, out], [])
    if not re.fullmatch(r"float(32|64)|u?int(8|16|32)|int64", dtype):
        raise UsageError(
            f"--dtype is float32, float64 or an integer type such as uint8, not {dtype!r}."
        )
    named = launches.parse_arguments(arg or [])
    with Runtime(selection) as rt:
        kinds = [kind.strip() for kind in boundary.split(",")]
        routine = rt.stencil(formula, kinds if kinds[1:] else boundary)
        given = [value for value in named.values() if isinstance(value, np.ndarray)]
        like = max(given, key=np.size, default=None)
        routines.check_out(out, routine.written, profile)
        if shape is None and (like is None or like.ndim < routine.rank):
            raise UsageError("Give the grid with --shape, or an array with --arg NAME=FILE.npy.")
        sizes = (
            launches.parse_sizes(shape, {})
            if shape
            else getattr(like, "shape", ())[-routine.rank :]
        )
        kind, rng = np.dtype(dtype if like is None else like.dtype), np.random.default_rng(0)
        if len(sizes) != routine.rank:
            raise UsageError(f"--shape has {len(sizes)} sizes, but the formula has {routine.rank}.")
        for name in (name for name in routine.arrays if name not in named):
            named[name] = random_array(
                name, max(routine._least_shapes(name, sizes, steps)), kind, rng
            )
        entries, code, arrays = routines.measure(
            rt, routine, named | {"steps": steps}, budget, variant, profile, emit
        )
        updates = math.prod(sizes) * steps
        moved = updates * kind.itemsize * (len(routine.arrays) + len(routine.written))
        for entry in entries:
            seconds = entry["seconds"] or entry["predicted_seconds"]
            entry.pop("result", None)
            entry["points_per_second"] = updates / seconds
            entry["bandwidth_share"] = (
                moved / seconds / routine._target(entry["device"]).bytes_per_second
            )
    routines.save_code(emit, code)
    routines.save_arrays(out, arrays, routine.written)
    if "-" not in (str(emit), str(out)):
        columns = {
            "Gpoint/s": lambda e: f"{e['points_per_second'] / 1e9:.3g}",
            "redundant work": lambda e: f"{e['redundancy'] - 1:.0%}",
            "of the bandwidth limit": lambda e: f"{e['bandwidth_share']:.0%}",
        }
        routines.show({"shape": sizes, "steps": steps}, entries, columns, json)

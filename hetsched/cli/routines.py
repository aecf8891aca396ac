"""What `loops` and `stencil` share: run a call on each device, and write its code."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hetsched.cli.output import console, print_json, save, writing
from hetsched.errors import UsageError

if TYPE_CHECKING:
    import numpy as np

    from hetsched.routines.routine import Generated, Routine
    from hetsched.runtime.runtime import Runtime

BudgetOption = Annotated[
    float, typer.Option(metavar="SECONDS", min=0, help="Tune first, for this long in all.")
]
VariantOption = Annotated[str | None, typer.Option(help="Force a variant, by parts of its name.")]
ProfileOption = Annotated[
    str | None, typer.Option(help="Run nothing; generate for this profile, such as gtx-980.")
]
EmitOption = Annotated[
    Path | None,
    typer.Option(help="Write the fastest device's OpenCL C, or to a .cu file CUDA for --profile."),
]
OutOption = Annotated[
    Path | None, typer.Option(help="Save the written arrays: one as .npy, or all as .npz.")
]
_SHOWN_LAUNCHES = 12
_RUNS = 3
_LONG_SECONDS = 1.0

Entry = dict[str, Any]


def measure(
    rt: "Runtime",
    routine: "Routine",
    named: dict[str, Any],
    budget: float,
    variant: str | None,
    profile: str | None,
    emit: Path | None,
) -> tuple[list[Entry], "Generated", dict[str, "np.ndarray"]]:
    """An entry for each device, and the code and the arrays of the fastest."""
    import numpy as np

    from hetsched.predict import catalogue

    language = "cuda" if _is_cuda(emit) else "opencl"
    if language == "cuda" and profile is None:
        raise UsageError("CUDA is written for one card. Name it, as in --profile h100.")
    if profile is not None:
        catalogue.shipped(profile)
        if budget:
            raise UsageError("A profile cannot be tuned for. Leave out --budget or --profile.")
        code = routine.generate(**named, device=profile, variant=variant, language=language)
        return [_entry(code, None)], code, {}
    if budget:
        routine.tune(**named, budget_seconds=budget)
    entries, best = [], None
    for device in rt.devices:
        times: list[float] = []
        while len(times) < _RUNS and sum(times) < _LONG_SECONDS:
            arrays: Entry = {k: rt.array(v) for k, v in named.items() if isinstance(v, np.ndarray)}
            job: Any = routine(**named | arrays, device=device, variant=variant)
            job.result()
            times.append(job.kernel_seconds or 0.0)
        code = routine.generate(**named, device=device, variant=variant)
        entries.append(
            _entry(code, min(times)) | {"result": getattr(job.result(), "item", lambda: None)()}
        )
        if best is None or min(times) < best[0]:
            best = min(times), code, {name: array.get() for name, array in arrays.items()}
    assert best is not None
    return entries, best[1], best[2]


def _entry(code: "Generated", seconds: float | None) -> Entry:
    return {
        "device": code.device,
        "variant": code.variant,
        "seconds": seconds,
        "predicted_seconds": code.predicted_seconds,
        "launches": len(code.launches),
        "redundancy": code.redundancy,
    }


def check_out(out: Path | None, written: list[str], profile: str | None) -> None:
    if out is not None and profile is not None:
        raise UsageError("With --profile nothing runs, so there is no result for --out.")
    if out is not None and len(written) != 1 and out.suffix != ".npz":
        raise UsageError(
            f"It writes {', '.join(written) or 'no array'}, so --out needs a .npz file."
        )


def save_arrays(out: Path | None, arrays: dict[str, Any], written: list[str]) -> None:
    import numpy as np

    if out is not None:
        with writing(out) as file:
            if out.suffix == ".npz":
                np.savez(file, **{name: arrays[name] for name in written})
            else:
                np.save(file, arrays[written[0]])


def _is_cuda(emit: Path | None) -> bool:
    return emit is not None and emit.suffix.lower() in (".cu", ".cuh")


def save_code(emit: Path | None, code: "Generated") -> None:
    if _is_cuda(emit):
        return save(emit, lambda: f"// For {code.device}: {code.variant}.\n\n{code.source}")
    lines = [f"For {code.device}: {code.variant}. The launches, for the sizes that were given:"]
    lines += [
        f"  {step['kernel']}({', '.join(map(str, step['args']))}), global size "
        f"{step['global_size']}, local size {step['local_size']}"
        for step in itertools.islice(code.launches, _SHOWN_LAUNCHES)
    ]
    if (more := len(code.launches) - _SHOWN_LAUNCHES) > 0:
        lines.append(f"  and {more:,} more.")
    save(emit, lambda: "".join(f"// {line}\n" for line in lines) + "\n" + code.source)


def show(
    head: Entry, entries: list[Entry], columns: dict[str, Callable[[Entry], str]], json: bool
) -> None:
    from hetsched.core.values import format_seconds
    from hetsched.report.terminal import table

    if json:
        return print_json(head | {"devices": entries})
    time = "predicted_seconds" if entries[0]["seconds"] is None else "seconds"
    rows = [
        [
            e["device"],
            e["variant"],
            format_seconds(e[time]),
            *(cell(e) for cell in columns.values()),
        ]
        for e in entries
    ]
    heads = ["device", "variant", "time" if time == "seconds" else "predicted", *columns]
    console().print(table(heads, rows, 2))

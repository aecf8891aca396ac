"""`hetsched calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from hetsched.cli.devices import DevicesOption
from hetsched.cli.output import JsonFlag, check_outputs, console, print_json, save
from hetsched.errors import UsageError
from hetsched.progress import progress


def calibrate(
    selection: DevicesOption = None,
    out: Annotated[Path | None, typer.Option(help="Also write one device's profile here.")] = None,
    json: JsonFlag = False,
) -> None:
    """Measure each device's profile, for first predictions and for `explain`."""
    from hetsched.predict.catalogue import profile_text
    from hetsched.profiling import calibration
    from hetsched.report.terminal import table
    from hetsched.runtime.runtime import Runtime

    check_outputs([out], [])
    with calibration.Calibrator(Runtime, selection) as calibrator:
        if out and len(calibrator.devices) > 1:
            raise UsageError("--out takes one device's profile. Choose it with --devices.")
        with progress(calibrator.steps, quiet=True) as step:
            results = [calibrator.calibrate(device, step) for device in calibrator.devices]
    save(out, lambda: profile_text(results[0].profile))
    entries = [
        {
            "device": r.profile.name,
            "path": str(r.path),
            "bytes_per_second": r.profile.bandwidth_gbs * 1e9,
            "launch_seconds": r.profile.launch_us * 1e-6,
            "error_before": r.error_before,
            "error_after": r.error_after,
        }
        for r in results
    ]
    if json:
        return print_json({"devices": entries})
    rows = [
        [
            r.profile.name,
            f"{r.profile.bandwidth_gbs:.1f} GB/s",
            f"{r.profile.launch_us:.1f} us",
            f"{r.error_before:.0%}",
            f"{r.error_after:.0%}",
        ]
        for r in results
    ]
    console().print(table(["device", "bandwidth", "launch", "median error before", "after"], rows))
    print(
        "\nThe errors are on the calibration's own kernels. The profiles are in "
        f"{results[0].path.parent}."
    )

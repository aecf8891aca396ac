"""`hetsched doctor`."""

from typing import Any

import typer

from hetsched.cli.devices import DevicesOption
from hetsched.cli.output import JsonFlag, print_json


def doctor(selection: DevicesOption = None, json: JsonFlag = False) -> None:
    """Check each device and say how to fix its faults. The exit status is 1 if a check fails."""
    from hetsched.home import host_folder
    from hetsched.profiling.doctor import examine
    from hetsched.textfile import printable

    report = examine(selection, host_folder())
    if json:
        print_json(report)
    else:
        lines = [", ".join(f"{name} {version}" for name, version in report["versions"].items())]
        lines += [f"{name}={value}" for name, value in report["environment"].items()]
        lines += ["", "Installation", *_lines(report["checks"])]
        for d in report["devices"]:
            title = f"{d['id']}: {d['name']} ({d['kind']}), {d['platform']}, driver {d['driver']}"
            lines += ["", title, *_lines(d["checks"])]
        lines += ["", "No check failed." if report["ok"] else "Some checks FAILED."]
        print(printable("\n".join(lines)))
    raise typer.Exit(0 if report["ok"] else 1)


def _lines(checks: list[dict[str, Any]]) -> list[str]:
    lines = []
    for check in checks:
        lines.append(f"  {check['status']:<8}{check['name']:<10}{check['detail']}")
        lines += [f"{'':20}{check['fix']}"] * bool(check["fix"])
    return lines

"""`hetsched explain` and `hetsched tune` for a whole command, and `hetsched run --verify`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hetsched.cli.output import console, note, print_json, print_sections, save
from hetsched.errors import HetschedError, UsageError

if TYPE_CHECKING:
    from hetsched.commands.profile import Launches, Profile

_LISTED = 15
"""Kernels in a table. JSON has all."""


def is_command(words: Sequence[str], file_options: dict[str, object]) -> bool:
    """Whether the words are a command, and not a file. `file_options` are by their names."""
    given = [name for name, value in file_options.items() if value]
    if len(words) == 1 and (given or "--" not in sys.argv):
        return False
    if given:
        raise UsageError(f"{given[0]} is for a single file. A command brings its own launches.")
    return True


def _sizes(launches: "Launches") -> str:
    return "x".join(map(str, launches.global_size))


def _entry(profile: "Profile", own: "Launches") -> dict[str, Any]:
    share = own.seconds / (profile.kernel_seconds or 1)
    counts = {"launches": round(own.count), "seconds": own.seconds, "share": share}
    return {"kernel": own.name, "global_size": own.global_size, "devices": own.devices} | counts


def explain(
    argv: Sequence[str],
    kernel: str | None,
    device: str,
    model: str,
    pretend: str | None,
    html: Path | None,
    json: bool,
) -> None:
    from hetsched.commands import examining
    from hetsched.commands.profile import profiled
    from hetsched.core.values import format_seconds
    from hetsched.report import explanation as report
    from hetsched.runtime.explaining import find_profile

    if device:
        find_profile(device)  # a wrong name should not cost a run
    with profiled(argv, None, pretend) as profile:
        wanted = [own for own in profile.launches if kernel in (None, own.name)]
        if not wanted:
            names = ", ".join(dict.fromkeys(own.name for own in profile.launches))
            raise UsageError(f"The command launched no kernel {kernel!r}. It launched: {names}.")
        for own in wanted:
            try:
                explanation = examining.explain(profile, own, device or None, model)
                break
            except HetschedError as error:
                if own is wanted[-1]:
                    raise
                note(f"{own.name} cannot be explained: {error}")
    entries = [_entry(profile, own) for own in profile.launches]
    rows = [
        [
            *(own.name, _sizes(own), ", ".join(own.devices), f"{round(own.count):,}"),
            *(format_seconds(own.seconds), f"{entry['share']:.0%}"),
        ]
        for own, entry in zip(profile.launches[:_LISTED], entries, strict=False)
    ]
    total, inside = map(format_seconds, (profile.seconds, profile.kernel_seconds))
    lines = [f"The command took {total}, and its kernels {inside}."]
    lines += [f"{len(entries) - _LISTED} smaller ones are not listed."] * (len(entries) > _LISTED)
    headings = ["kernel", "global size", "ran on", "launches", "time", "share"]
    parts = [report.Section("Kernels", lines, headings, rows, 3), *report.sections(explanation)]
    save(html, lambda: report.page(parts, explanation))
    if json:
        print_json(explanation.to_json() | {"command_seconds": profile.seconds, "kernels": entries})
    elif str(html) != "-":
        print_sections(parts)


def tune(
    argv: Sequence[str], selection: str | None, budget: float, pretend: str | None, json: bool
) -> None:
    from hetsched.commands import examining
    from hetsched.commands.profile import profiled
    from hetsched.core.values import format_seconds
    from hetsched.report.terminal import table

    if not 0 < budget < float("inf"):
        raise UsageError(f"--budget must be a number of seconds above zero, not {budget:g}.")
    with profiled(argv, selection, pretend) as profile:
        results = list(examining.tune(profile, budget))
    saved = min(sum(result.saved_seconds for result in results), 0.999 * profile.seconds)
    speedup = profile.seconds / (profile.seconds - saved)
    if json:
        kernels = [
            _entry(profile, r.launches)
            | {"variant": r.form, "speedup": r.speedup, "problem": r.problem}
            for r in results
        ]
        return print_json({"seconds": profile.seconds, "speedup": speedup, "kernels": kernels})
    rows = [
        [
            *(r.launches.name, _sizes(r.launches), r.form or "as written"),
            *(f"{_entry(profile, r.launches)['share']:.0%}", f"{r.speedup:.2f}x"),
        ]
        for r in results
    ]
    console().print(table(["kernel", "global size", "best variant", "share", "speed-up"], rows, 3))
    for result in (result for result in results if result.problem):
        note(f"{result.launches.name} was not tuned: {result.problem}")
    before, after = format_seconds(profile.seconds), format_seconds(profile.seconds - saved)
    verdict = (
        f"It took {before}, and should now take about {after} on the platform: {speedup:.2f}x."
    )
    console().print(
        "\n" + (verdict if saved > 0 else f"It took {before}. Nothing faster was found.")
    )


def verify(setup: Path, captures: Path) -> bool:
    """Says what was found, and whether no kernel differed."""
    from hetsched.commands import examining
    from hetsched.commands.profile import Profile

    verdicts = list(examining.verify(profile := Profile(setup, captures, 0.0)))
    checked = [verdict for verdict in verdicts if not verdict.problem]
    problems = {own.name: "Its data was too large to keep." for own in profile.launches}
    problems |= {verdict.kernel: verdict.problem for verdict in verdicts}
    for name in sorted(problems.keys() - {verdict.kernel for verdict in checked}):
        note(f"hetsched: {name} was not verified. {problems[name]}")
    differences = {verdict.kernel: verdict.difference for verdict in checked if verdict.difference}
    for name, difference in differences.items():
        note(f"hetsched: {name} gave other results: {difference}.")
    count, wrong = len({verdict.kernel for verdict in checked}), len(differences) or "none"
    note(f"hetsched: verified {len(checked)} launches of {count} kernels; {wrong} differed.")
    return not differences

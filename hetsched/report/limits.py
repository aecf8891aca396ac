"""What kept a real run from being shorter, in words."""

from collections.abc import Iterable, Sequence
from statistics import median

from hetsched.core.records import PROBED, Run
from hetsched.core.values import PLAIN, SLURM_KEY, Device, format_seconds
from hetsched.history.subjects import Subject

_WORTH_SAYING = 0.1
"""Of the run's time."""


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0.0)
        reached = max(reached, end)
    return total


def limits(subject: Subject) -> list[str]:
    """The greatest first."""
    runs, span = [run for run in subject.runs if run.why != PROBED], subject.seconds
    if not runs or not span or subject.session is None or subject.is_cut:
        return []
    devices = subject.session.devices
    if SLURM_KEY in devices[0].key:
        return _by_kind(runs, devices)
    busy = covered((run.start, run.end) for run in runs)
    causes = _while_none_worked(runs, span, busy)
    causes["data was being copied"] = sum(run.transfer_seconds * run.repeats for run in runs)
    usable = {id for run in runs if not run.variant.startswith(PLAIN) for id in run.allowed}
    devices = tuple(device for device in devices if device.id in usable)
    take_turns = len(devices) > 1 and all(d.resources & devices[0].resources for d in devices)
    causes |= {} if take_turns else _idle_devices(runs, devices, busy)
    lines = [
        f"For {min(seconds / span, 1):.0%} of the time {cause}."
        for cause, seconds in sorted(causes.items(), key=lambda cause: -cause[1])
        if seconds > _WORTH_SAYING * span
    ]
    lines += ["The devices share their hardware, so they take turns."] * take_turns
    longest = max(runs, key=lambda run: (run.end - run.start) / run.repeats)
    if len(runs) > 1 and longest.repeats == 1 and longest.end - longest.start > 0.8 * span:
        lines.append(f"One job, {longest.work.name}, lasted most of the run.")
    is_full = not lines and len(runs) > 1
    return lines + ["The devices were busy throughout, so only their speed limited it."] * is_full


def _while_none_worked(runs: Sequence[Run], span: float, busy: float) -> dict[str, float]:
    """The library builds while a job waits. A program on the platform builds before it launches."""
    waited = covered((run.arrival, run.end) for run in runs) - busy
    unasked = span - busy - waited
    ahead = min(sum(run.build_seconds for run in runs if not run.uses), unasked)
    late = min(sum(run.build_seconds for run in runs if run.uses), waited)
    are_commands = all(run.title and not run.work.global_size for run in runs)
    own = "no job was ready" if are_commands else "the program did other things than launch"
    return {
        "kernels were being built": ahead + late,
        f"{own}, or hetsched was starting": unasked - ahead,
        "work waited while no device ran any of it": waited - late,
    }


def _idle_devices(runs: Sequence[Run], devices: Sequence[Device], busy: float) -> dict[str, float]:
    causes = {}
    for device in devices if len(devices) > 1 else ():
        rivals = {other.key for other in devices if other.resources & device.resources}
        spans = [(run.start, run.end) for run in runs if run.device in rivals]
        idle = busy - covered(spans)
        passed_over = covered([*spans, *((r.arrival, r.start) for r in runs)]) - covered(spans)
        why = (
            "the waiting work had to follow other work, or was not known to gain there"
            if passed_over > idle / 2
            else "no other job was waiting"
        )
        causes[f"{device.id} was idle while another device worked: {why}"] = idle
    return causes


def _by_kind(runs: Sequence[Run], devices: Sequence[Device]) -> list[str]:
    lines = []
    for device in devices:
        if own := [run for run in runs if run.device == device.key]:
            ran = format_seconds(median(run.end - run.start for run in own))
            waited = format_seconds(max(median(run.start - run.arrival for run in own), 1.0))
            lines.append(
                f"{device.id} ran {len(own):,}. Half of those began within {waited} of their "
                f"submission, and half took {ran} or less."
            )
    return lines

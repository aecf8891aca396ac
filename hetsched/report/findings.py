"""What a real run gained over the best single device, and what limited it, in words."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import median

from hetsched.core.records import Run
from hetsched.core.values import PIECES, SLURM_KEY, Cost, Device, Work, format_seconds

Price = Callable[[Work, Device], Cost]
_WORTH_SAYING = 0.1
"""Of the run's time."""


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0.0)
        reached = max(reached, end)
    return total


def launches(runs: Sequence[Run]) -> list[list[Run]]:
    """The pieces of one launch together, and any other run alone."""
    found: dict[object, list[Run]] = {}
    for run in runs:
        key = (run.owner, run.work, round(run.arrival, 3)) if run.variant == PIECES else run.job
        found.setdefault(key, []).append(run)
    return list(found.values())


def findings(runs: Sequence[Run], devices: Sequence[Device], price: Price) -> list[str]:
    jobs, used = launches(runs), {run.device for run in runs}
    span = max(run.end for run in runs) - min(run.arrival for run in runs)
    count, failed = sum(job[0].repeats for job in jobs), sum(bool(run.error) for run in runs)
    names = " and ".join(device.id for device in devices if device.key in used)
    split = sum(job[0].variant == PIECES for job in jobs)
    first = f"{count:,} job{'s' * (count != 1)} took {format_seconds(span)} on {names}."
    first += f" {split:,} ran in pieces." * bool(split) + f" {failed:,} failed." * bool(failed)
    if SLURM_KEY in devices[0].key:
        return [first, *_by_kind(runs, devices)]
    busy = covered((run.start, run.end) for run in runs)
    return [first, _gain(jobs, devices, price, span, busy), *_limits(runs, devices, span, busy)]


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
    return [
        *lines,
        "The gain is unknown, since another choice would have met other waits in Slurm.",
    ]


def _gain(
    jobs: Sequence[list[Run]], devices: Sequence[Device], price: Price, span: float, busy: float
) -> str:
    """The time for which no device worked would have been the same on any."""
    if len(devices) < 2:
        return "There was one device, so there was nothing to gain by placement."
    alone = {}
    for device in devices:
        here = [
            job[0]
            for job in jobs
            if job[0].error or (job[0].device == device.key and job[0].variant != PIECES)
        ]
        known = {run.job for run in here}
        costs = [
            (job[0].repeats, price(job[0].work, device)) for job in jobs if job[0].job not in known
        ]
        seconds = covered((run.start, run.end) for run in here) + sum(
            n * c.prediction.seconds for n, c in costs
        )
        alone[device.id] = span - busy + seconds, sum(n for n, cost in costs if not cost.samples)
    best = min(alone, key=alone.__getitem__)
    seconds, guessed = alone[best]
    ratio = seconds / (span or 1)
    verdict = (
        f"this run was {ratio:.2f}x as fast"
        if ratio > 1.05
        else f"this run took {1 / (ratio or 1):.2f}x as long"
        if ratio < 0.95
        else "nothing was gained or lost"
    )
    doubt = f" That is partly a guess: {guessed:,} of the jobs have never run there." * bool(
        guessed
    )
    taken = format_seconds(seconds)
    return f"The best single device, {best}, would have taken about {taken}, so {verdict}.{doubt}"


def _limits(runs: Sequence[Run], devices: Sequence[Device], span: float, busy: float) -> list[str]:
    """The greatest first."""
    pending = covered((run.arrival, run.end) for run in runs)
    waiting = covered((run.arrival, run.start) for run in runs)
    longest = max(runs, key=lambda run: (run.end - run.start) / run.repeats)
    causes = {
        "nothing was submitted, while the program did its own work": span - pending,
        "jobs waited while no device ran one: for builds, for the host or for other users": pending
        - busy,
        "data was being copied": sum(r.transfer_seconds * r.repeats for r in runs),
    }
    working = Counter(
        {d.id: covered((r.start, r.end) for r in runs if r.device == d.key) for d in devices}
    )
    for device in devices if len(devices) > 1 else ():
        rivals = [
            other for other in devices if other is device or other.resources & device.resources
        ]
        if len(rivals) == len(devices):
            return [*_worded(causes, span), "The devices share their hardware, so they take turns."]
        idle = busy - sum(working[other.id] for other in rivals)
        spans = [(r.start, r.end) for r in runs if r.device in {other.key for other in rivals}]
        passed_over = covered([*spans, *((r.arrival, r.start) for r in runs)]) - covered(spans)
        why = (
            "the waiting jobs depended on others, or suited another device"
            if waiting and passed_over > idle / 2
            else "no other job was waiting"
        )
        causes[f"{device.id} was idle while another device worked: {why}"] = idle
    lines = _worded(causes, span)
    if (
        lines
        and len(runs) > 1
        and longest.repeats == 1
        and longest.end - longest.start > 0.8 * span
    ):
        lines.append(f"One job, {longest.title or longest.work.name}, lasted most of the run.")
    return lines or ["The devices were busy throughout, so only their speed limited it."]


def _worded(causes: dict[str, float], span: float) -> list[str]:
    ranked = sorted(causes.items(), key=lambda cause: -cause[1])
    return [
        f"For {seconds / span:.0%} of the time {cause}."
        for cause, seconds in ranked
        if seconds > _WORTH_SAYING * span
    ]

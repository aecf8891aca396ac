"""A replay's results in words, as a table and as a page."""

from collections import Counter
from collections.abc import Sequence

from hetsched.core.values import format_seconds
from hetsched.replay.placed import Placed
from hetsched.replay.results import PolicyResult, ReplayResult
from hetsched.replay.workload import describe
from hetsched.report import html
from hetsched.report.plot import Axis, Plot

MAX_POINTS = 1500
_THINNEST_BAR = 1 / 1500
"""Jobs shorter than this share of the axis are drawn together, which bounds the page's size."""


def summary(result: ReplayResult) -> list[str]:
    batches = len(result.batch_bounds)
    knowledge = (
        "know each job's time"
        if result.oracle
        else "learn from nothing (static baselines know all times)"
    )
    lines = [
        f"Simulated: {result.jobs:,} jobs from {result.source}"
        f"{f', in {batches} batches,' if batches > 1 else ''} on {', '.join(result.devices)}.",
        f"Policies {knowledge}.",
        f"No schedule can take less than {format_seconds(result.bound)}.",
    ]
    if result.predicted_share:
        lines.append(
            f"{result.predicted_share:.0%} of the times are predictions, for jobs that never "
            "ran on that device."
        )
    if result.recorded_makespan is not None:
        under = f" under {', '.join(result.recorded_policies)}" if result.recorded_policies else ""
        lines.append(f"The real run took {format_seconds(result.recorded_makespan)}{under}.")
    return lines


def comparison(result: ReplayResult) -> tuple[list[str], list[list[str]]]:
    """Headings, and a row for each policy."""
    single = "fastest-only" if result.policies[0].saving_vs_gpu_only is None else "gpu-only"
    headings = ["policy", "makespan", "/ bound", f"saving vs {single}", "saving vs preferred"]
    headings += ["mean turnaround", "95% turnaround", "utilisation", "prediction error"]
    rows = []
    for p in result.policies:
        saving = p.saving_vs_fastest_only if p.saving_vs_gpu_only is None else p.saving_vs_gpu_only
        busy = list(p.utilisation.values())
        shown = busy if len(busy) <= 4 else [sum(busy) / len(busy)]
        rows.append(
            [
                *(p.policy, format_seconds(p.makespan), f"{p.ratio_to_bound:.3f}"),
                *(f"{saving:z.0%}", f"{p.saving_vs_preferred:z.0%}"),
                *(format_seconds(p.mean_turnaround), format_seconds(p.p95_turnaround)),
                *(" ".join(f"{share:.0%}" for share in shown), f"{p.prediction_error:.0%}"),
            ]
        )
    if result.deadlines:
        headings.append("missed deadlines")
        for row, p in zip(rows, result.policies, strict=True):
            row.append(f"{p.missed_deadlines:,}")
    if any(p.policy.startswith("energy") for p in result.policies):
        headings.append("joules (estimate)")
        for row, p in zip(rows, result.policies, strict=True):
            row.append(f"{p.joules:,.0f}" if p.joules >= 100 else f"{p.joules:.3g}")
    return headings, rows


def page(result: ReplayResult) -> str:
    totals: Counter[str] = Counter()
    for job in result.policies[0].schedule:
        totals[job.work.name] += round(job.seconds * 1e9)
    kernels = html.colours(name for name, _ in totals.most_common())
    others = {"other kernels": html.OTHER} if len(totals) > len(kernels) else {}
    devices = html.colours(result.devices)
    return html.page(
        "hetsched replay",
        *(html.tag("p", line) for line in summary(result)),
        html.tag("h2", "Policies"),
        html.table(*comparison(result)),
        _ratios(result.policies),
        html.tag("h2", "Schedules"),
        html.tag("p", "All on one time scale. The dashed line is the lower bound."),
        html.legend(kernels | others),
        html.figures({p.policy: gantt(result, p, kernels) for p in result.policies}),
        html.tag("h2", "Predicted against actual"),
        html.legend(devices),
        html.figures({p.policy: _scatter(p.schedule, devices) for p in result.policies}),
    )


def _ratios(policies: Sequence[PolicyResult]) -> html.Markup:
    longest = max(p.ratio_to_bound for p in policies)
    x = Axis(0, longest * 1.1, "makespan / lower bound")
    plot = Plot(x, Axis.of([p.policy for p in policies]), 24 * len(policies), 760)
    for row, p in enumerate(policies):
        plot.bar(row, 0, p.ratio_to_bound, html.PALETTE[0], p.policy)
        plot.label(p.ratio_to_bound, row + 0.5, f"{p.ratio_to_bound:.2f}")
    plot.line([(1, 0), (1, len(policies))], "#000", dashed=True)
    return plot.svg()


def gantt(result: ReplayResult, policy: PolicyResult, colours: dict[str, str]) -> html.Markup:
    span, devices = max(p.makespan for p in result.policies), result.devices
    plot = Plot(Axis(0, span, format=format_seconds), Axis.of(devices), 28 * len(devices))
    for row, device in enumerate(devices):
        for jobs in _clumps(
            [j for j in policy.schedule if j.device == device], span * _THINNEST_BAR
        ):
            job = max(jobs, key=lambda job: job.seconds)
            more = f", and {len(jobs) - 1} shorter jobs" if len(jobs) > 1 else ""
            part = f", {job.share:.0%} of it" if job.share < 1 else ""
            tip = f"{describe(job.work)}{part}: {format_seconds(job.seconds)}{more}"
            plot.bar(row, jobs[0].start, jobs[-1].end, colours.get(job.work.name, html.OTHER), tip)
    plot.line([(result.bound, 0), (result.bound, len(devices))], "#000", dashed=True)
    return plot.svg()


def _clumps(jobs: Sequence[Placed], seconds: float) -> list[list[Placed]]:
    clumps: list[list[Placed]] = []
    for job in jobs:
        if clumps and job.end - clumps[-1][0].start < seconds:
            clumps[-1].append(job)
        else:
            clumps.append([job])
    return clumps


def _scatter(schedule: Sequence[Placed], colours: dict[str, str]) -> html.Markup:
    jobs = schedule[:: 1 + len(schedule) // MAX_POINTS]
    times = [seconds for job in jobs for seconds in (job.seconds, job.predicted_seconds)]
    low, high = min(times) / 3.2, max(times) * 3.2
    x, y = (Axis(low, high, name, True, format_seconds) for name in ("actual", "predicted"))
    plot = Plot(x, y)
    plot.line([(low, low), (high, high)], "#000", dashed=True)
    for job in jobs:
        colour = colours.get(job.device, html.OTHER)
        plot.point(job.seconds, job.predicted_seconds, colour, describe(job.work))
    return plot.svg()

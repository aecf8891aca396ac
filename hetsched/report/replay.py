"""A replay's results in words, as a table and as a page."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from hetsched.core.values import format_seconds
from hetsched.replay.compare import BASELINE
from hetsched.replay.placed import Placed
from hetsched.replay.results import PolicyResult, ReplayResult
from hetsched.replay.workload import describe
from hetsched.report import charts, html
from hetsched.report.plot import Axis, Plot

TIE = 1.01
"""Policies within this factor of each other are level."""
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


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]])) if names else ""


def winner(result: ReplayResult) -> str:
    """The policy that ends first, and what sets it apart from the next."""
    best, *others = sorted(result.policies, key=lambda p: p.makespan)
    tied = [p.policy for p in others if p.makespan <= TIE * best.makespan]
    if len(tied) == len(others):
        return "All policies end within 1% of each other." * bool(others)
    rival = others[len(tied)]
    use, rival_use = (fmean(p.utilisation.values()) for p in (best, rival))
    work, rival_work = use * best.makespan, rival_use * rival.makespan
    reasons = [f"it keeps the devices busy for {use:.0%} of the time, against {rival_use:.0%}"]
    reasons *= use > TIE * rival_use
    if work * TIE < rival_work:
        saved = f"{1 - work / rival_work:.0%}"
        reasons.append(f"its jobs run where they are quicker, in {saved} less device time")
    return (
        f"{best.policy} wins{f', level with {listed(tied)}' * bool(tied)}. It ends "
        f"{1 - best.makespan / rival.makespan:.0%} sooner than {rival.policy}"
        f"{', since ' * bool(reasons)}{', and '.join(reasons)}."
    )


def comparison(result: ReplayResult) -> tuple[list[str], list[list[str]]]:
    """Headings, and a row for each policy."""
    headings = ["policy", "makespan", "/ bound", f"saving vs {BASELINE}", "saving vs preferred"]
    headings += ["mean turnaround", "95% turnaround", "utilisation", "prediction error"]
    rows = []
    for p in result.policies:
        busy = list(p.utilisation.values())
        shown = busy if len(busy) <= 4 else [sum(busy) / len(busy)]
        rows.append(
            [
                *(p.policy, format_seconds(p.makespan), f"{p.ratio_to_bound:.3f}"),
                *(f"{p.saving_vs_fastest_only:z.0%}", f"{p.saving_vs_preferred:z.0%}"),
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
        html.tag("p", winner(result)),
        html.table(*comparison(result)),
        _ratios(result.policies),
        html.tag("h2", "Schedules"),
        html.tag("p", "All on one time scale. The dashed line is the lower bound."),
        html.legend(kernels | others),
        html.figures({p.policy: gantt(result, p, kernels).chart() for p in result.policies}),
        html.tag("h2", "Predicted against measured"),
        html.legend(devices),
        html.figures({p.policy: _scatter(p.schedule, devices) for p in result.policies}),
    )


def _ratios(policies: Sequence[PolicyResult]) -> html.Markup:
    longest = max(p.ratio_to_bound for p in policies)
    x = Axis(0, longest * 1.2, "makespan / lower bound")
    plot = Plot(x, Axis.of([p.policy for p in policies]), 24 * len(policies))
    for row, p in enumerate(policies):
        plot.bar(row, 0, p.ratio_to_bound, html.PALETTE[0], p.policy)
        plot.label(p.ratio_to_bound, row + 0.5, f"{p.ratio_to_bound:.2f}")
    plot.line([(1, 0), (1, len(policies))], "#000", dashed=True)
    return plot.chart()


def gantt(result: ReplayResult, policy: PolicyResult, colours: dict[str, str]) -> Plot:
    span, devices = max(p.makespan for p in result.policies), result.devices
    plot = Plot(Axis(0, span, format=format_seconds), Axis.of(devices), 28 * len(devices))
    for row, device in enumerate(devices):
        for jobs in charts.clumps(
            [j for j in policy.schedule if j.device == device], span * _THINNEST_BAR
        ):
            job = max(jobs, key=lambda job: job.seconds)
            more = f", and {len(jobs) - 1} shorter jobs" if len(jobs) > 1 else ""
            part = f", {job.share:.0%} of it" if job.share < 1 else ""
            tip = f"{describe(job.work)}{part}: {format_seconds(job.seconds)}{more}"
            plot.bar(row, jobs[0].start, jobs[-1].end, colours.get(job.work.name, html.OTHER), tip)
    plot.line([(result.bound, 0), (result.bound, len(devices))], "#000", dashed=True)
    return plot


def _scatter(schedule: Sequence[Placed], colours: dict[str, str]) -> html.Markup:
    return charts.scatter(
        [
            (j.seconds, j.predicted_seconds, colours.get(j.device, html.OTHER), describe(j.work))
            for j in schedule[:: 1 + len(schedule) // charts.MAX_POINTS]
        ]
    )

"""A replayed job log in words, as a table, as a page and as files for other programs."""

import heapq
import json
from collections.abc import Iterable, Mapping
from typing import Any

from hetsched.core.values import format_seconds
from hetsched.replay.logs.compare import LogResult
from hetsched.replay.logs.log import CORE
from hetsched.report import charts, html
from hetsched.report.plot import Axis, Plot
from hetsched.report.replay import TIE, listed
from hetsched.report.schedules import csv_text


def _machine(sizes: Mapping[str, int]) -> str:
    return ",".join(f"{pool}*{size}" for pool, size in sizes.items())


def summary(result: LogResult) -> list[str]:
    users = f" of {result.users:,} users" * (result.users > 1)
    knowledge = "know each job's time" if result.oracle else "learn times from names and users"
    lines = [
        f"Simulated: {result.jobs:,} jobs{users} from {result.source}, "
        f"on {_machine(result.devices)}.",
        f"Policies {knowledge}.",
        *result.notes,
    ]
    if result.recorded and result.devices != result.recorded_devices:
        lines.append(f"The recorded schedule ran on {_machine(result.recorded_devices)}.")
    return lines


def winner(result: LogResult) -> str:
    """A log's jobs keep arriving, so their turnaround decides, and not the last one's end."""
    best, *others = sorted(result.rows, key=lambda p: p.mean_turnaround)
    if not others or others[-1].mean_turnaround <= TIE * best.mean_turnaround:
        return "No schedule has a clearly shorter mean turnaround than the others." * bool(others)
    tied = [p.policy for p in others if p.mean_turnaround <= TIE * best.mean_turnaround]
    rival = others[len(tied)]
    turnaround, wait, longest = (
        "{}, against {}".format(*(format_seconds(getattr(p, key)) for p in (best, rival)))
        for key in ("mean_turnaround", "mean_wait", "longest_wait")
    )
    return (
        f"{best.policy} wins{f', level with {listed(tied)},' * bool(tied)} with a mean turnaround "
        f"of {turnaround} for {rival.policy}. Its jobs wait {wait} on average, and {longest} at "
        "most."
    )


def comparison(result: LogResult) -> tuple[list[str], list[list[str]]]:
    headings = ["policy", "makespan", "mean turnaround", "95% turnaround", "mean wait"]
    rows = []
    for p in result.rows:
        times = p.makespan, p.mean_turnaround, p.p95_turnaround, p.mean_wait, p.longest_wait
        busy = " ".join(f"{share:.0%}" for share in list(p.utilisation.values())[:4])
        error = "" if p.prediction_error is None else f"{p.prediction_error:.0%}"
        rows.append([p.policy, *(format_seconds(t) if t else "0 s" for t in times), busy, error])
    return [*headings, "longest wait", "utilisation", "prediction error"], rows


def page(result: LogResult) -> str:
    colours = html.colours(p.policy for p in result.rows)
    span = max(p.makespan for p in result.rows)
    waiting = {p.policy: [(r.arrival, r.start, 1) for r in p.schedule] for p in result.rows}
    pictures = {"Jobs that wait": charts.curves(waiting, span, colours)}
    for pool in result.devices:
        held = {
            p.policy: [(r.start, r.end, n) for r in p.schedule for own, n in r.held if own == pool]
            for p in result.rows
        }
        what = "Cores" if pool.partition("@")[0] == CORE else "Cards"
        pictures[f"{what} in use: {pool}"] = charts.curves(held, span, colours)
    return html.page(
        "hetsched replay",
        *(html.tag("p", line) for line in summary(result)),
        html.tag("h2", "Policies"),
        html.tag("p", winner(result)),
        html.table(*comparison(result)),
        _turnarounds(result, colours),
        html.tag("h2", "Over time"),
        html.legend(colours),
        html.figures(pictures),
    )


def _turnarounds(result: LogResult, colours: Mapping[str, str]) -> html.Markup:
    rows = result.rows
    x, unit = charts.time_axis(1.3 * max(p.mean_turnaround for p in rows), "mean turnaround")
    plot = Plot(x, Axis.of([p.policy for p in rows]), 24 * len(rows))
    for row, p in enumerate(rows):
        plot.bar(row, 0, p.mean_turnaround / unit, colours.get(p.policy, html.OTHER), p.policy)
        plot.label(p.mean_turnaround / unit, row + 0.5, format_seconds(p.mean_turnaround))
    return plot.chart()


def schedule_csv(result: LogResult) -> str:
    rows: Iterable[tuple[object, ...]] = (
        (
            r.job.id,
            r.job.name,
            r.job.user,
            r.held[0][0],
            r.job.cards,
            r.job.cores,
            *r[2:5],
            p.policy,
        )
        for p in result.policies
        for r in p.schedule
    )
    headings = "job name user device cards cores arrival start end policy"
    return csv_text(headings.split(), rows)


def chrome_trace(result: LogResult) -> str:
    """A process for each policy, with as many threads as jobs ever run at once."""
    events: list[dict[str, Any]] = []
    for pid, policy in enumerate(result.rows, 1):
        events.append(
            {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": policy.policy}}
        )
        threads: list[tuple[int, int]] = []
        for ran in sorted(policy.schedule, key=lambda ran: ran.start):
            start, end = round(ran.start * 1e6), round(ran.end * 1e6)
            is_free = threads and threads[0][0] <= start
            thread = heapq.heappop(threads)[1] if is_free else len(threads) + 1
            heapq.heappush(threads, (end, thread))
            facts = {"job": ran.job.id, "user": ran.job.user, "held": _machine(dict(ran.held))}
            about = {"ph": "X", "pid": pid, "tid": thread, "name": ran.job.name or ran.job.id}
            events.append(about | {"ts": start, "dur": end - start, "args": facts})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})

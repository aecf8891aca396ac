"""The page of a real run: its account, a timeline that zooms, and each job."""

from hetsched.core.records import Run
from hetsched.core.values import PIECES, format_seconds
from hetsched.report import charts, html
from hetsched.report.account import HEADINGS, TEXT_COLUMNS, Account
from hetsched.report.plot import Axis, Plot

_TABLE_ROWS = 500
_FAILED, _COPIES = "#cc0000", "#555555"
_THINNEST_BAR = 1 / 4000
"""Of the run. Shorter jobs are drawn together, which bounds the page's size."""


def page(account: Account) -> str:
    command, outcome = account.opening
    parts = [html.tag("p", html.tag("code", command)), html.tag("p", outcome)]
    parts += [html.table(HEADINGS, account.table(), TEXT_COLUMNS)] if account.rows else []
    parts += [html.tag("p", line) for line in account.findings]
    if account.runs:
        parts += [*_timeline(account), *_predictions(account), *_jobs(account)]
    return html.page("hetsched: what ran", *parts)


def _name(run: Run) -> str:
    return run.work.name if run.work.global_size else run.title or run.work.name


def _measured(run: Run) -> float:
    is_timed = run.kernel_seconds and run.variant != PIECES
    return run.kernel_seconds + run.transfer_seconds if is_timed else run.end - run.start


def _cells(account: Account, run: Run) -> list[str]:
    return [
        _name(run) + " (a piece)" * (run.variant == PIECES),
        account.device(run),
        f"FAILED: {run.error}" if run.error else run.why,
        f"{run.start:.3f} s",
        format_seconds(max(run.start - run.arrival, 0.0)),
        "" if run.variant == PIECES else format_seconds(run.predicted_seconds),
        format_seconds(_measured(run)),
    ]


def _tip(account: Account, run: Run) -> str:
    name, device, reason, _, waited, predicted, measured = _cells(account, run)
    times = f"waited {waited}, took {measured}" + f", predicted {predicted}" * bool(predicted)
    return f"{name} on {device}: {times}. {reason}"


def _timeline(account: Account) -> list[html.Markup]:
    runs = sorted(account.runs, key=lambda run: run.start)
    span = max(account.subject.seconds, *(run.end for run in runs)) or 1.0
    colours = html.colours(row.name for row in account.rows)
    rows: dict[str, list[Run]] = {}
    for device in dict.fromkeys([*account.ids.values(), *map(account.device, runs)]):
        lanes = charts.lanes([run for run in runs if account.device(run) == device])
        rows |= {device + f" ({i + 1})" * bool(i): lane for i, lane in enumerate(lanes)}
    plot = Plot(Axis(0, span, format=format_seconds), Axis.of(list(rows)), 34 * len(rows), True)
    for row, own in enumerate(rows.values()):
        for clump in charts.clumps(own, span * _THINNEST_BAR):
            run = max(clump, key=lambda run: (bool(run.error), run.end - run.start))
            tip = _tip(account, run) + f" ({len(clump) - 1} more beside it)" * (len(clump) > 1)
            colour = _FAILED if run.error else colours.get(_name(run), html.OTHER)
            plot.bar(row, clump[0].start, clump[-1].end, colour, tip, run.variant == PIECES)
            if (copying := run.transfer_seconds * run.repeats) > span * _THINNEST_BAR:
                about = f"copies: {format_seconds(copying)}"
                plot.bar(row, run.start, run.start + copying, _COPIES, about, True)
            if run.error:  # its bar may be too short to see
                plot.point(run.end, row + 0.5, _FAILED, tip, 5)
    named = colours | {"others": html.OTHER} if len(account.rows) > len(colours) else colours
    named |= {"copies": _COPIES} if any(run.transfer_seconds for run in runs) else {}
    named |= {"failed": _FAILED} if any(run.error for run in runs) else {}
    waiting = {"waiting": [(run.arrival, max(run.start, run.arrival), run.repeats) for run in runs]}
    return [
        html.tag("h2", "Timeline"),
        html.tag("p", "Point at a job to see why it ran there. Thin bars are pieces and copies."),
        html.legend(named),
        plot.chart(),
        html.figures({"Jobs that wait": charts.curves(waiting, span, {"waiting": _COPIES})}),
    ]


def _predictions(account: Account) -> list[html.Markup]:
    colours = html.colours(account.ids.values())
    points = [
        (_measured(r), r.predicted_seconds, colours.get(account.device(r), html.OTHER), _name(r))
        for r in account.runs
        if r.kernel_seconds and r.predicted_seconds and r.variant != PIECES
    ]
    if not points:
        return []
    picture = html.figures({"On the dashed line, a prediction was exact": charts.scatter(points)})
    return [html.tag("h2", "Predicted against measured"), html.legend(colours), picture]


def _jobs(account: Account) -> list[html.Markup]:
    shown = sorted(account.runs, key=lambda run: (not run.error, run.start - run.end))[:_TABLE_ROWS]
    rows = (_cells(account, run) for run in sorted(shown, key=lambda run: run.start))
    cut = f"These are the failures and the longest, of {len(account.runs):,}."
    return [
        html.tag("h2", "Jobs"),
        html.tag("p", cut * (len(shown) < len(account.runs))),
        html.table(["job", "device", "reason", "start", "waited", "predicted", "took"], rows, 3),
    ]

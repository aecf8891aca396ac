"""The README's picture: each policy's median queue of several experiments, as one SVG."""

from statistics import median

from hetsched.core.values import format_seconds
from hetsched.report import html
from hetsched.report.plot import Axis, Plot
from hetsched.suite.pages import charts


def median_queue(experiments, policy):
    queues = [charts(experiment)[f"{policy}, warm"] for experiment in experiments]
    return sorted(queues, key=lambda bars: max(bar.end for bar in bars))[len(queues) // 2]


def picture(experiments, policies):
    """The queues must hold the same applications, in any order."""
    experiment, bound = experiments[0], median(each.bounds[0] for each in experiments)
    bars = {policy: median_queue(experiments, policy) for policy in policies}
    ids = [device.id for device in experiment.devices]
    colours = html.colours(dict.fromkeys(solo.application for solo in experiment.solos))
    rows = [f"{policy}: {id}" for policy in policies for id in ids]
    span = max(bar.end for policy in policies for bar in bars[policy])
    names = Axis.of(rows)
    plot = Plot(Axis(0, span, format=format_seconds), names, 26 * len(rows), 900)
    for policy in policies:
        for bar in bars[policy]:
            row = rows.index(f"{policy}: {bar.device}")
            plot.bar(row, bar.start, bar.end, colours[bar.name], bar.name)
    plot.line([(bound, 0), (bound, len(rows))], "#000", dashed=True)
    style = 'style="background:#fff;font:12px sans-serif"'
    return plot.svg().replace("<svg ", f"<svg {style} ", 1) + "\n"

"""The README's picture: the first queue of an experiment under each policy, as one SVG."""

from hetsched.core.values import format_seconds
from hetsched.report import html
from hetsched.report.plot import Axis, Plot
from hetsched.suite.pages import charts


def picture(experiment, policies):
    bars, ids = charts(experiment), [device.id for device in experiment.devices]
    colours = html.colours(dict.fromkeys(solo.application for solo in experiment.solos))
    rows = [f"{policy}: {id}" for policy in policies for id in ids]
    span = max(bar.end for policy in policies for bar in bars[f"{policy}, warm"])
    names = Axis.of(rows)
    plot = Plot(Axis(0, span, format=format_seconds), names, 26 * len(rows), 900)
    for policy in policies:
        for bar in bars[f"{policy}, warm"]:
            row = rows.index(f"{policy}: {bar.device}")
            plot.bar(row, bar.start, bar.end, colours[bar.name], bar.name)
    plot.line([(experiment.bounds[0], 0), (experiment.bounds[0], len(rows))], "#000", dashed=True)
    style = 'style="background:#fff;font:12px sans-serif"'
    return plot.svg().replace("<svg ", f"<svg {style} ", 1) + "\n"

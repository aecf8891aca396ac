"""The suite's results as tables and pages."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import median
from typing import Any

from hetsched.core.values import format_seconds
from hetsched.report import html
from hetsched.report.plot import Axis, Plot
from hetsched.report.schedules import csv_text
from hetsched.report.terminal import Bar
from hetsched.suite.characterisation import Characterisation
from hetsched.suite.experiment import BASELINES, Experiment

_Table = tuple[list[str], list[list[Any]]]
_STAND_IN = (
    "There is no GPU here. Two CPU runtimes, each pinned to its own cores, stand in for a CPU "
    "and a GPU."
)
_ALONE = (
    "These devices cannot run side by side, so there is little for a policy to gain. Add a GPU's "
    "driver, or a second CPU runtime such as PoCL."
)


def summary(e: Experiment) -> list[str]:
    lines = [f"Devices: {', '.join(device.id for device in e.devices)}."]
    lines += [_STAND_IN] if e.stand_in else [] if e.side_by_side else [_ALONE]
    if e.trials:
        bound = format_seconds(median(e.bounds))
        lines.append(
            f"A queue has {len(e.trials[0].first)} applications, each placed whole. Its lower "
            f"bound is {bound}."
        )
    return lines


def solo_table(e: Experiment) -> _Table:
    headings = [
        "application",
        "size",
        "device",
        "result",
        "launches",
        "kernel",
        "transfer",
        "host",
        "placed whole",
    ]
    return headings, [
        [s.application, s.size, s.device, "correct" if s.correct else "WRONG", s.launches]
        + [
            format_seconds(t)
            for t in (s.kernel_seconds, s.transfer_seconds, s.host_seconds, s.seconds)
        ]
        for s in e.solos
    ]


def policy_table(e: Experiment) -> _Table:
    baselines = [name for name in BASELINES if e.saving(e.trials[0], name) is not None]
    headings = [
        "policy",
        "history",
        "time",
        "/ bound",
        *(f"saving vs {name}" for name in baselines),
    ]
    return headings, [
        [t.policy, t.history, format_seconds(median(t.makespans)), f"{e.ratio(t):.2f}"]
        + [f"{e.saving(t, name):z.0%}" for name in baselines]
        for t in e.trials
    ]


def charts(e: Experiment) -> dict[str, list[Bar]]:
    return {
        f"{t.policy}, {t.history}": [
            Bar(j.device, j.application, j.start - zero, j.end - zero) for j in t.first
        ]
        for t in e.trials
        for zero in [min(job.submitted for job in t.first)]
    }


def to_json(e: Experiment) -> dict[str, Any]:
    runs = [
        {
            "policy": t.policy,
            "history": t.history,
            "makespan": median(t.makespans),
            "batch_makespans": t.makespans,
        }
        | {
            "ratio_to_bound": e.ratio(t),
            "jobs_by_device": {d.id: sum(j.device == d.id for j in t.first) for d in e.devices},
        }
        | {f"saving_vs_{name.replace('-', '_')}": e.saving(t, name) for name in BASELINES}
        for t in e.trials
    ]
    about = {"devices": [d.id for d in e.devices], "stand_in": e.stand_in, "correct": not e.wrong}
    return about | {
        "applications": [asdict(s) for s in e.solos],
        "batch_bounds": e.bounds,
        "policies": runs,
    }


def runtime_table(e: Experiment) -> str:
    rows = (
        (s.application, s.size, s.n, s.device, s.device_kind, t)
        for s in e.solos
        for t in s.whole_seconds
    )
    return csv_text(["kernel", "input", "size", "device", "device_kind", "seconds"], rows)


def experiment_page(e: Experiment) -> str:
    body = [html.tag("p", line) for line in summary(e)]
    if e.trials:
        colours = html.colours(dict.fromkeys(solo.application for solo in e.solos))
        span = max(t.makespans[0] for t in e.trials)
        pictures = {title: _gantt(e, bars, span, colours) for title, bars in charts(e).items()}
        body += [html.tag("h2", "Policies"), html.table(*policy_table(e), 2)]
        body += [
            html.tag("p", "The first queue. The dashed line is its lower bound."),
            html.legend(colours),
            html.figures(pictures),
        ]
    parts = html.colours(["kernel", "transfer", "host"])
    body += [
        html.tag("h2", "Each application alone"),
        html.legend(parts),
        _breakdown(e, list(parts.values())),
    ]
    return html.page("hetsched suite", *body, html.table(*solo_table(e), 4))


def _gantt(e: Experiment, bars: Sequence[Bar], span: float, colours: dict[str, str]) -> html.Markup:
    ids = [device.id for device in e.devices]
    plot = Plot(Axis(0, span, format=format_seconds), Axis.of(ids), 28 * len(ids))
    for bar in bars:
        plot.bar(ids.index(bar.device), bar.start, bar.end, colours[bar.name], bar.name)
    plot.line([(e.bounds[0], 0), (e.bounds[0], len(ids))], "#000", dashed=True)
    return plot.chart()


def _breakdown(e: Experiment, colours: Sequence[str]) -> html.Markup:
    times = [(s.kernel_seconds, s.transfer_seconds, s.host_seconds) for s in e.solos]
    several = len({solo.size for solo in e.solos}) > 1
    rows = [f"{s.application}{f' {s.size[0].upper()}' * several}, {s.device}" for s in e.solos]
    plot = Plot(Axis(0, max(map(sum, times)), format=format_seconds), Axis.of(rows), 18 * len(rows))
    for row, parts in enumerate(times):
        for i, colour in enumerate(colours):
            plot.bar(row, sum(parts[:i]), sum(parts[: i + 1]), colour, format_seconds(parts[i]))
    return plot.chart()


def cluster_table(c: Characterisation) -> _Table:
    return ["cluster", "representative", "members"], [
        [i + 1, name, ", ".join(p.name for p in c.applications if p.cluster == i)]
        for i, name in enumerate(c.representatives)
    ]


def own_table(c: Characterisation) -> _Table:
    rows = [[p.name, p.nearest, f"{p.distance:.1f}"] for p in c.own_kernels]
    return ["your kernel", "nearest application", "distance"], rows


def loading_table(c: Characterisation) -> _Table:
    headings = ["feature", *(f"PC{i} ({share:.0%})" for i, share in enumerate(c.variance, 1))]
    return headings, [[name, *(f"{x:z.2f}" for x in row)] for name, row in c.loadings.items()]


def characterisation_page(c: Characterisation) -> str:
    features = list(c.applications[0].features)
    rows = [[f, *(f"{p.features[f]:z.2f}" for p in c.applications)] for f in features]
    pictures = {
        "The first two components": _scatter(c),
        "Clusters, by average linkage": _dendrogram(c),
    }
    pictures |= {f"Loadings of PC{i + 1}": _loadings(c, i) for i in range(2)}
    own = (
        [html.tag("h2", "Your kernels, in black above"), html.table(*own_table(c), 2)]
        if c.own_kernels
        else []
    )
    return html.page(
        "hetsched suite: what the applications are like",
        *(
            html.figures(pictures),
            html.tag("h2", "A representative subset"),
            html.table(*cluster_table(c), 3),
            *own,
        ),
        *(html.tag("h2", "Loadings"), html.table(*loading_table(c)), html.tag("h2", "Features")),
        html.tag("p", "Intensity, reuse and parallelism are base-10 logarithms."),
        html.table(["feature", *(p.name for p in c.applications)], rows),
    )


def _scatter(c: Characterisation) -> html.Markup:
    points = [*c.applications, *c.own_kernels]
    x, y = (
        Axis(
            min(p.scores[i] for p in points) - 0.7,
            max(p.scores[i] for p in points) + 0.7,
            f"PC{i + 1} ({c.variance[i]:.0%})",
        )
        for i in range(2)
    )
    plot = Plot(x, y, 320)
    for i, p in enumerate(points):
        colour = html.PALETTE[p.cluster] if i < len(c.applications) else "#000"
        plot.point(p.scores[0], p.scores[1], colour, p.name, 5)
        if i < 2 * len(c.applications):
            plot.label(p.scores[0], p.scores[1], p.name[:24], before=x.share(p.scores[0]) > 0.7)
    return plot.chart()


def _dendrogram(c: Characterisation) -> html.Markup:
    from scipy.cluster.hierarchy import dendrogram

    tree = dendrogram(c.linkage, no_plot=True)
    leaves = [c.applications[i] for i in tree["leaves"]]
    names = [p.name + " *" * (p.name in c.representatives) for p in leaves]
    plot = Plot(
        Axis(0, 1.05 * c.linkage[-1][2], "distance; * represents its cluster"), Axis.of(names), 320
    )
    for across, down in zip(tree["dcoord"], tree["icoord"], strict=True):
        plot.line([(x, y / 10) for x, y in zip(across, down, strict=True)], "#444")
    for row, p in enumerate(leaves):
        plot.point(0, row + 0.5, html.PALETTE[p.cluster], p.name, 4)
    return plot.chart()


def _loadings(c: Characterisation, component: int) -> html.Markup:
    plot = Plot(Axis(-0.8, 0.8), Axis.of(list(c.loadings)), 16 * len(c.loadings))
    for row, values in enumerate(c.loadings.values()):
        value = max(min(values[component], 0.8), -0.8)
        plot.bar(
            row, min(value, 0), max(value, 0), html.PALETTE[value < 0], f"{values[component]:.2f}"
        )
    return plot.chart()

"""An explanation as sections of text and tables, for a terminal or a page."""

from collections.abc import Sequence
from typing import NamedTuple

from hetsched.core.values import format_seconds
from hetsched.predict.explanation import AccessReport, Explanation
from hetsched.report import html
from hetsched.report.plot import Axis, Plot

_BENEFITS = {
    "itilp": "more work in flight",
    "memlp": "fewer waits for memory",
    "fp": "fewer instructions",
    "serial": "less taking of turns",
}
"""GPUPerf's names for what a change can gain, in plain words."""


class Section(NamedTuple):
    title: str
    lines: Sequence[str] = ()
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    text_columns: int = 1


def _shape(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def sections(e: Explanation) -> list[Section]:
    model = "" if e.model == "default" else f" by {e.model}"
    model += f" with the help of {e.corrected_by} measurements" * bool(e.corrected_by)
    measured = (
        "" if e.measured_seconds is None else f" It took {format_seconds(e.measured_seconds)}."
    )
    split = {
        name: format_seconds(seconds) if seconds > 1e-9 else "0"
        for name, seconds in e.split.items()
    }
    summary = [
        f"Predicted{model}: {format_seconds(e.seconds)} ({format_seconds(e.low)} to "
        f"{format_seconds(e.high)}).{measured}",
        f"Bottleneck{' by the default model' * bool(model)}: {e.bottleneck}.",
        f"{'By the default model' if model else 'That is'}: compute {split['compute']} + memory "
        f"{split['memory']} - overlap {split['overlap']} + serialisation {split['serialisation']} "
        f"+ launch {split['launch']}.",
        *(f"Guessed: {note}." for note in e.notes),
    ]
    advice = [
        f"{i}. Up to {a.speedup:.2f}x from {_BENEFITS[a.benefit]}. {a}"
        for i, a in enumerate(e.advice, 1)
    ]
    headings = ["line", "array", "access", "pattern", "per work-item"]
    rows = [
        [a.where, a.array, f"{a.space} {a.kind}", _pattern(a), f"{a.per_item:,.4g}"]
        for a in e.accesses
    ]
    return [
        Section(
            f"{e.kernel} on {e.device}, {_shape(e.global_size)} in groups of "
            f"{_shape(e.local_size)}",
            summary,
        ),
        Section("Advice", advice or ["Nothing that the model can see would gain 3%."]),
        Section("Memory accesses", [] if rows else ["None."], headings, rows, 4),
        Section("Figures", _figures(e)),
    ]


def _pattern(access: AccessReport) -> str:
    if access.bank_ways is not None:
        ways = access.bank_ways
        return f"{ways:.2g}-way bank conflict" if ways > 1.05 else "no bank conflict"
    verdict = "coalesced" if access.coalesced else "UNCOALESCED"
    return f"{verdict}, {access.sectors:.3g} sectors a request"


def _figures(e: Explanation) -> list[str]:
    counts = e.counts
    operations = (
        f"{t.items / counts.items:,.4g} {kind}" for kind, t in counts.operations.items() if t.items
    )
    lines = [
        f"Operations per work-item: {', '.join(operations) or 'none'}.",
        f"A work-item has {counts.ilp:.1f} operations and {counts.mlp:.1f} loads in flight. "
        f"Divergence leaves {counts.divergence:.0%} of the work-items idle.",
        f"Footprint {e.footprint_bytes / 1e6:,.4g} MB; DRAM traffic {e.dram_bytes / 1e6:,.4g} MB.",
    ]
    if e.benefits is not None:
        benefits = (f"{share:.0%} from {_BENEFITS[name]}" for name, share in e.benefits.items())
        lines += [
            f"Occupancy is {e.occupancy:.0%}, limited by {e.occupancy_limit}. A group has "
            f"{counts.local_bytes:,} bytes of local memory.",
            f"A work-item has {e.registers} registers, {e.registers_from}.",
            f"{e.mwp:.1f} warps can wait for memory at once, and {e.cwp:.1f} could compute while "
            f"one waits. {'Memory' if (e.cwp or 0) > (e.mwp or 0) else 'Computing'} sets the pace "
            "in Hong and Kim's model.",
            f"GPUPerf's model sees these savings in its own time: {', '.join(benefits)}.",
        ]
    return lines


def ranking(
    choices: Sequence[tuple[str, Explanation]], refused: Sequence[tuple[str, str]]
) -> Section:
    """`choices` are in order, the quickest first."""
    best = choices[0][1].seconds
    rows = [
        [
            name,
            e.bottleneck,
            "measured: " * (e.measured_seconds is not None) + format_seconds(e.seconds),
            f"{e.seconds / best:.2f}x",
            "" if e.occupancy is None else f"{e.occupancy:.0%}",
        ]
        for name, e in choices
    ]
    headings = ["choice", "bottleneck", "predicted", "of the best", "occupancy"]
    return Section(
        "Choices" if choices[0][1].corrected_by else "Choices, none of which was run",
        [f"Left out, {n}: {why}" for n, why in refused],
        headings,
        rows,
        2,
    )


def page(parts: Sequence[Section], e: Explanation) -> str:
    body = []
    for part in parts:
        body += [html.tag("h2", part.title), *(html.tag("p", line) for line in part.lines)]
        body += [html.table(part.headings, part.rows, part.text_columns)] if part.rows else []
    pictures = {"Roofline": _roofline(e), "What each resource would take alone": _limits(e)}
    return html.page("hetsched explain", *body, html.tag("h2", "Charts"), html.figures(pictures))


def _limits(e: Explanation) -> html.Markup:
    limits = dict(sorted(((n, t) for n, t in e.limits.items() if t), key=lambda item: -item[1]))
    longest = max(e.seconds, *limits.values())
    plot = Plot(
        Axis(0, 1.15 * longest, "dashed: the prediction", format=format_seconds),
        Axis.of(list(limits)),
        28 * len(limits),
    )
    for row, (name, seconds) in enumerate(limits.items()):
        plot.bar(row, 0, seconds, html.PALETTE[name == e.bottleneck], format_seconds(seconds))
    plot.line([(e.seconds, 0), (e.seconds, len(limits))], "#000", dashed=True)
    return plot.chart()


def _roofline(e: Explanation) -> html.Markup:
    """A kernel with no floating-point work is placed by its instructions."""
    work, unit = (e.flops, "flop") if e.flops else (max(e.counts.instructions.items, 1.0), "op")
    peak, bandwidth = e.peak_flops_per_second / 1e9, e.peak_bytes_per_second / 1e9
    ridge, intensity = peak / bandwidth, work / max(e.dram_bytes, 1.0)
    points = {"predicted": e.seconds} | (
        {"measured": e.measured_seconds} if e.measured_seconds else {}
    )
    rates = {name: work / seconds / 1e9 for name, seconds in points.items()}
    low, high = min(ridge / 100, intensity / 5), max(ridge * 10, intensity * 5)
    y = Axis(
        min(low * bandwidth, *rates.values()) / 2,
        3 * max(peak, *rates.values()),
        f"G{unit}/s",
        True,
    )
    plot = Plot(Axis(low, high, f"{unit} per byte of DRAM traffic", True), y)
    plot.line([(low, low * bandwidth), (ridge, peak), (high, peak)], "#000")
    plot.label(high, peak, f"{peak:,.0f} Gflop/s, {bandwidth:,.0f} GB/s", before=True, lift=11)
    if e.bottleneck not in ("memory bandwidth", "launch overhead"):
        ceiling = work / e.limits[e.bottleneck] / 1e9
        if ceiling < peak:
            start = max(ceiling / bandwidth, low)
            plot.line([(start, ceiling), (high, ceiling)], html.PALETTE[0])
            plot.label(
                high,
                ceiling,
                f"{e.bottleneck}: {ceiling:,.4g}",
                before=True,
                lift=11 if peak > 2 * ceiling else -9,
            )
    plot.line([(intensity, y.low), (intensity, min(peak, intensity * bandwidth))], html.OTHER, True)
    for colour, (name, rate) in zip(html.PALETTE[1:], rates.items(), strict=False):
        plot.point(intensity, rate, colour, name, 5)
        plot.label(intensity, rate, f"{name}: {rate:,.4g}", before=intensity > ridge, lift=-9)
    return plot.chart()

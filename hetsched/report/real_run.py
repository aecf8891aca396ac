"""The page of a real run: its findings, a timeline that zooms, and each job."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from html import escape
from typing import Any

from hetsched.core.records import Run
from hetsched.core.values import PIECES, Device, format_seconds
from hetsched.report import html
from hetsched.report.findings import Price, findings
from hetsched.textfile import printable

_TABLE_ROWS = 500
_FAILED = "#cc0000"
_LAYOUT = {"template": "simple_white", "margin": {"l": 10, "r": 10, "t": 30, "b": 10}}


def page(runs: Sequence[Run], devices: Sequence[Device], price: Price, note: str = "") -> str:
    """`price` tells what a job would have cost on another device."""
    return _Page(runs, devices, price).text(note)


def _seconds(run: Run) -> float:
    return run.kernel_seconds + run.transfer_seconds


def _label(text: str) -> str:
    """Plotly reads some tags in its labels, and fields in per cent signs."""
    return escape(printable(text), quote=False).replace("%", "&#37;")


class _Page:
    def __init__(self, runs: Sequence[Run], devices: Sequence[Device], price: Price) -> None:
        self._runs, self._devices, self._price = sorted(runs, key=lambda r: r.start), devices, price
        self._ids = {device.key: device.id for device in devices}
        self._zero = min(run.arrival for run in runs)
        totals = defaultdict[str, float](float)
        for run in runs:
            totals[run.work.name] += run.end - run.start
        self._colours = html.colours(sorted(totals, key=lambda name: -totals[name]))

    def text(self, note: str) -> str:
        import plotly.io

        config = {"displaylogo": False, "responsive": True}
        timeline, scatter = (
            html.Markup(
                plotly.io.to_html(
                    figure,
                    config,
                    include_plotlyjs=id == "timeline",
                    full_html=False,
                    div_id=id,
                    validate=True,
                )
            )
            for id, figure in (("timeline", self._timeline()), ("predictions", self._predictions()))
        )
        shown = sorted(self._runs, key=lambda run: (not run.error, run.start - run.end))[
            :_TABLE_ROWS
        ]
        cut = f"These are the failures and the longest, of {len(self._runs):,}." * (
            len(shown) < len(self._runs)
        )
        headings = ["job", "device", "reason", "start", "waited", "predicted", "measured"]
        return html.page(
            "hetsched: what ran",
            *(
                html.tag("p", line)
                for line in [*findings(self._runs, self._devices, self._price), note]
                if line
            ),
            html.tag("h2", "Timeline"),
            html.tag(
                "p",
                "Drag to zoom, double-click to go back, and point at a job to see why it ran "
                "there. Pieces of a split launch are hatched.",
            ),
            timeline,
            html.tag("h2", "Predicted against measured"),
            scatter,
            html.tag("h2", "Jobs"),
            html.tag("p", cut),
            html.table(headings, map(self._row, sorted(shown, key=lambda run: run.start)), 3),
        )

    def _device(self, run: Run) -> str:
        return self._ids.get(run.device, run.device.partition("|")[0])

    def _row(self, run: Run) -> list[str]:
        name = (
            f"{run.work.name} in {run.title}"
            if run.title and run.work.global_size
            else run.title or run.work.name
        )
        others = (
            f"{device.id} is now expected to take "
            + format_seconds(self._price(run.work, device).prediction.seconds)
            for device in self._devices
            if device.key != run.device and device.id in run.allowed
        )
        reason = (
            f"FAILED: {run.error}" if run.error else "; ".join(filter(None, [run.why, *others]))
        )
        measured = (
            run.end - run.start
            if run.variant == PIECES or not run.kernel_seconds
            else _seconds(run)
        )
        return [
            name + f" ({run.repeats} times)" * (run.repeats > 1),
            self._device(run),
            reason,
            f"{run.start - self._zero:.3f} s",
            format_seconds(max(run.start - run.arrival, 0.0)),
            "" if run.variant == PIECES else format_seconds(run.predicted_seconds),
            format_seconds(measured),
        ]

    def _hover(self, run: Run) -> str:
        name, device, reason, _, waited, predicted, measured = self._row(run)
        lines = [
            f"{name} on {device}",
            *textwrap.wrap(reason, 70),
            f"waited {waited}, took {measured}",
        ]
        lines[-1] += f", predicted {predicted}" * bool(predicted)
        return "<br>".join(map(_label, lines))

    def _timeline(self) -> dict[str, Any]:
        groups: dict[str, list[Run]] = {}
        for run in self._runs:
            own = run.work.name if run.work.name in self._colours else "other jobs"
            groups.setdefault("failed" if run.error else own, []).append(run)
        traces = [
            self._bars(name, _FAILED if own[0].error else self._colours.get(name, html.OTHER), own)
            | {"x": [run.end - run.start for run in own], "y": [self._device(run) for run in own]}
            for name, own in groups.items()
        ]
        copies = [run for run in self._runs if run.transfer_seconds]
        traces += [
            self._bars("copies", "#555555", copies)
            | {
                "x": [run.transfer_seconds * run.repeats for run in copies],
                "y": [f"copies for {self._device(run)}" for run in copies],
            }
        ] * bool(copies)
        if failures := groups.get("failed"):  # their bars may be too short to see
            at = {
                "x": [run.end - self._zero for run in failures],
                "y": [*map(self._device, failures)],
            }
            marker = {
                "symbol": "x",
                "size": 11,
                "color": _FAILED,
                "line": {"width": 1, "color": "#fff"},
            }
            traces.append(
                {
                    "type": "scatter",
                    "mode": "markers",
                    "marker": marker,
                    "showlegend": False,
                    "hoverinfo": "text",
                    "hovertext": [*map(self._hover, failures)],
                }
                | at
            )
        changes = sorted(
            (at - self._zero, step * run.repeats)
            for run in self._runs
            for at, step in ((run.arrival, 1), (max(run.start, run.arrival), -1))
        )
        waiting = {
            "x": [at for at, _ in changes],
            "y": [max(n, 0) for n in itertools.accumulate(n for _, n in changes)],
        }
        traces.append(
            {
                "type": "scatter",
                "name": "waiting",
                "yaxis": "y2",
                "fill": "tozeroy",
                "mode": "lines",
                "line": {"shape": "hv", "color": "#888888", "width": 1},
                "showlegend": False,
            }
            | waiting
        )
        copied = {self._device(run) for run in copies}
        rows = [
            row
            for id in dict.fromkeys([*self._ids.values(), *map(self._device, self._runs)])
            for row in (id, *[f"copies for {id}"] * (id in copied))
        ]
        layout = {
            "barmode": "overlay",
            "height": 260 + 40 * len(rows),
            "xaxis": {"title": {"text": "seconds"}, "anchor": "y2"},
            "yaxis": {
                "domain": [0.3, 1],
                "type": "category",
                "categoryarray": rows[::-1],
                "range": [-0.5, len(rows) - 0.5],
                "fixedrange": True,
            },
            "yaxis2": {
                "domain": [0, 0.24],
                "title": {"text": "waiting"},
                "fixedrange": True,
                "rangemode": "tozero",
            },
        }
        return {"data": traces, "layout": _LAYOUT | layout}

    def _bars(self, name: str, colour: str, runs: Sequence[Run]) -> dict[str, Any]:
        pattern = {
            "shape": ["/" * (run.variant == PIECES) for run in runs],
            "fgcolor": "#fff",
            "fillmode": "overlay",
        }
        return {
            "type": "bar",
            "orientation": "h",
            "name": _label(name[:60]),
            "base": [run.start - self._zero for run in runs],
            "marker": {
                "color": colour,
                "pattern": pattern,
                "line": {"width": 0.5 * (len(self._runs) < 300), "color": "#fff"},
            },
            "hoverinfo": "text",
            "hovertext": [*map(self._hover, runs)],
        }

    def _predictions(self) -> dict[str, Any]:
        timed = [
            r
            for r in self._runs
            if r.kernel_seconds and r.predicted_seconds and r.variant != PIECES
        ]
        times = [time for run in timed for time in (_seconds(run), run.predicted_seconds)] or [1.0]
        ends = [min(times) / 2, max(times) * 2]
        traces = [
            {
                "type": "scatter",
                "mode": "lines",
                "name": "exact",
                "x": ends,
                "y": ends,
                "line": {"color": "#999999", "dash": "dash"},
            }
        ]
        for (key, id), colour in zip(self._ids.items(), itertools.cycle(html.PALETTE)):
            own = [run for run in timed if run.device == key]
            points: dict[str, Any] = {
                "x": [run.predicted_seconds for run in own],
                "y": [*map(_seconds, own)],
                "hovertext": [*map(self._hover, own)],
            }
            traces.append(
                {
                    "type": "scatter",
                    "mode": "markers",
                    "name": _label(id),
                    "hoverinfo": "text",
                    "marker": {"color": colour},
                    **points,
                }
            )
        axes = {
            f"{axis}axis": {
                "type": "log",
                "title": {"text": f"{what} seconds"},
                "exponentformat": "power",
            }
            for axis, what in (("x", "predicted"), ("y", "measured"))
        }
        return {"data": traces, "layout": _LAYOUT | axes | {"height": 380}}

"""The live page: what each device has done and will do, the queue, and use by user."""

import time
from collections.abc import Sequence
from typing import Any

from hetsched.core.values import format_seconds
from hetsched.report import daemon, html, queue
from hetsched.report.plot import Axis, Plot

_PAST_SECONDS = 3600.0
"""At most so much of the past is drawn."""
_LEAST_SECONDS = 10.0
_DRAWN_JOBS = 200
_EXPECTED = "#dde2e8"
SCRIPT = """
setInterval(async () => {
  const notice = document.getElementById("notice");
  try {
    const page = new DOMParser().parseFromString(await (await fetch(location)).text(), "text/html");
    document.querySelector("main").replaceWith(page.querySelector("main"));
    notice.textContent = "";
    document.body.dataset.updated = Date.now();
  } catch {
    notice.textContent = "This is out of date: hetsched top --web no longer answers.";
  }
}, INTERVAL);
"""


def page(state: dict[str, Any] | None, jobs: Sequence[dict[str, Any]], script: str) -> str:
    parts = [html.tag("p", f"As of {queue.clock_time(time.time())}.")]
    if state is None:
        parts.append(html.tag("p", "No daemon is running."))
    else:
        parts += [html.tag("h2", "Devices"), *_timeline(state, jobs), _devices(state)]
        parts += [html.tag("p", note) for note in daemon.device_notes(state)]
    parts += [html.tag("h2", "Your queue"), html.tag("p", queue.summary(jobs))]
    if shown := queue.most_telling(queue.folded(jobs)):
        parts.append(html.table(queue.HEADINGS, map(queue.row, shown), len(queue.HEADINGS)))
    if state is not None and "users" in state:
        parts += [html.tag("h2", "Use by user"), html.table(*daemon.use_by_user(state))]
    notice = html.tag("p", id="notice", role="alert")
    return html.page(
        "hetsched top", notice, html.tag("main", *parts), html.tag("script", html.Markup(script))
    )


def _devices(state: dict[str, Any]) -> html.Markup:
    rows = [
        [
            d["id"],
            daemon.job_label(job),
            job["user"],
            *(format_seconds(job[key]) for key in ("elapsed_seconds", "ends_in_seconds")),
        ]
        if (job := d["job"])
        else [d["id"], daemon.idle_state(d), "", "", ""]
        for d in state["devices"]
    ]
    return html.table(["device", "job", "user", "running for", "ends in"], rows, 3)


def _timeline(state: dict[str, Any], jobs: Sequence[dict[str, Any]]) -> list[html.Markup]:
    now, ids = time.time(), [device["id"] for device in state["devices"]]
    spells = [spell for spell in state["timeline"] if spell["end"] > now - _PAST_SECONDS]
    coming: list[dict[str, Any]] = [
        job | {"expected_device": id}
        for job in jobs
        for id in (job["expected_device"] or "").split(",")
        if id in ids and job["expected_end"] > now
    ]
    coming = sorted(coming, key=lambda job: job["expected_end"])[:_DRAWN_JOBS]
    past = min(max([now - spell["start"] for spell in spells] + [_LEAST_SECONDS]), _PAST_SECONDS)
    ahead = max([job["expected_end"] - now for job in coming] + [past / 20])
    x = Axis(
        -past, ahead, "from now", format=lambda at: "\u2212" * (at < 0) + format_seconds(abs(at))
    )
    plot = Plot(x, Axis.of(ids), 34 * len(ids), 1100)
    by = "user" if len({spell["user"] for spell in spells}) > 1 else "name"
    colours = html.colours(sorted({spell[by] for spell in spells}))
    for spell in spells:
        tip = (
            f"{daemon.job_label(spell)}, {spell['user']}: "
            f"{format_seconds(spell['end'] - spell['start'])}"
        )
        plot.bar(
            ids.index(spell["device"]),
            max(spell["start"] - now, -past),
            spell["end"] - now,
            colours.get(spell[by], html.OTHER),
            tip,
        )
    for job in coming:
        times = max(job["expected_start"] - now, 0.0), job["expected_end"] - now
        plot.bar(
            ids.index(job["expected_device"]),
            *times,
            _EXPECTED,
            f"#{job['id']} {queue.command(job)}",
        )
    plot.line([(0, 0), (0, len(ids))], "#000", dashed=True)
    return [
        html.legend(colours | {"expected": _EXPECTED}),
        html.tag("div", plot.svg(), class_="wide"),
    ]

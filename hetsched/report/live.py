"""The live page: what each device has done and will do, the queue, and use by user."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from hetsched.core.values import format_seconds
from hetsched.report import daemon, html, queue
from hetsched.report.plot import Axis, Plot

_PAST_SECONDS = 3600.0
"""At most so much of the past is drawn."""
_LEAST_SECONDS = 10.0
_DRAWN_JOBS = 200
_EXPECTED = "#dde2e8"
_SHOWN_FAILURES = 20
SCRIPT = """
setInterval(async () => {
  const notice = document.getElementById("notice"), old = document.querySelector("main");
  if (!getSelection().isCollapsed) {
    notice.textContent = "Paused while text is selected.";
    return;
  }
  try {
    const page = new DOMParser().parseFromString(await (await fetch(location)).text(), "text/html");
    const fresh = page.querySelector("main");
    if (!fresh) throw Error("an error page");
    if (!getSelection().isCollapsed) return;
    const places = [...old.querySelectorAll(".scrolls")].map(each => each.scrollLeft);
    old.replaceWith(fresh);
    fresh.querySelectorAll(".scrolls").forEach((each, i) => each.scrollLeft = places[i]);
    notice.textContent = "";
    document.body.dataset.updated = Date.now();
  } catch {
    notice.textContent = "This is out of date: hetsched top --web does not answer. Trying again.";
  }
}, INTERVAL);
"""


def page(
    state: dict[str, Any] | None,
    jobs: Sequence[dict[str, Any]],
    last_line: Callable[[str], str],
    trouble: str,
    script: str,
) -> str:
    """`last_line` gives that of a log. `trouble` is why the queue does not move, if so."""
    parts = [html.tag("p", f"As of {queue.clock_time(time.time())}.")]
    if state is None:
        parts.append(html.tag("p", "No daemon is running."))
    else:
        parts += [html.tag("h2", "Devices"), *_timeline(state, jobs), _devices(state, jobs)]
        parts += [html.tag("p", note) for note in daemon.device_notes(state)]
    parts += [html.tag("h2", "Your queue"), html.tag("p", queue.summary(jobs))]
    parts += [html.tag("p", trouble, class_="trouble")] * bool(trouble)
    failed = [job for job in jobs if job["state"] == "failed"]
    if shown := queue.most_telling(queue.folded([j for j in jobs if j["state"] != "failed"])):
        parts.append(html.table(queue.HEADINGS, map(queue.row, shown), len(queue.HEADINGS)))
    parts += _failures(failed, last_line) if failed else []
    if state is not None and "users" in state:
        parts += [html.tag("h2", "Use by user"), html.table(*daemon.use_by_user(state))]
    notice = html.tag("p", id="notice", role="alert")
    return html.page("hetsched top", notice, html.tag("main", *parts), script=script)


def _failures(jobs: Sequence[dict[str, Any]], last_line: Callable[[str], str]) -> list[html.Markup]:
    """They stay until they are retried or cleaned away."""
    shown = sorted(jobs, key=lambda job: -job["ended"])[:_SHOWN_FAILURES]
    rows = [
        [j["id"], queue.command(j), queue.clock_time(j["ended"]), j["reason"], last_line(j["log"])]
        for j in shown
    ]
    more = f"These are the latest of {len(jobs):,}. `hetsched queue --all` lists every one."
    return [
        html.tag("h2", "Failed jobs"),
        html.table(["id", "command", "end", "why", "last line of its log"], rows, 5),
        html.tag("p", more * (len(shown) < len(jobs))),
    ]


def _devices(state: dict[str, Any], jobs: Sequence[dict[str, Any]]) -> html.Markup:
    """The end of a job of the queue is the queue's own, so that the page gives only one."""
    ends = {f"#{job['id']}": job["expected_end"] for job in jobs if job["state"] == "running"}

    def times(job: dict[str, Any]) -> list[str]:
        now, name = time.time(), re.split("[ :]", job["title"])[0]
        end = ends.get(name, now + job["ends_in_seconds"])
        return [format_seconds(job["elapsed_seconds"]), f"~{queue.clock_time(end)}" if end else ""]

    rows = [
        [d["id"], daemon.job_label(job), job["user"], *times(job)]
        if (job := d["job"])
        else [d["id"], daemon.idle_state(d), "", "", ""]
        for d in state["devices"]
    ]
    return html.table(["device", "job", "user", "running for", "end"], rows, 3)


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
    plot = Plot(x, Axis.of(ids), 34 * len(ids))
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
    return [html.legend(colours | {"expected": _EXPECTED}), plot.chart()]

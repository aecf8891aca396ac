"""The account of a real run: what it was, where its time went, and what it gained."""

import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from hetsched.core.records import PROBED, TUNED, Run
from hetsched.core.values import PIECES, format_seconds
from hetsched.history.jobs import Entry
from hetsched.history.journal import Invocation
from hetsched.history.records import Shape
from hetsched.history.subjects import MOST_RUNS, Subject
from hetsched.history.summary import device_label
from hetsched.report.gain import Verdict, verdict
from hetsched.report.limits import covered, limits

HEADINGS = ["kernel or job", "share", "time", "count", "devices", "remarks"]
TEXT_COLUMNS = len(HEADINGS)
_SHOWN_ROWS = 20
_COMPLETE = 0.99
"""The share of a command's launches that the record must have. Split ones are counted roughly."""
_LEFT_OUT = re.compile(r"; (\S+ was left out: [^;]*)")


class Row(NamedTuple):
    """One kernel, or one command."""

    name: str
    devices: dict[str, float]
    """The seconds on each."""
    remarks: list[str]
    launches: int
    seconds: float
    """For which any of it was running."""


class Account:
    def __init__(
        self,
        subject: Subject,
        shapes: Sequence[Shape],
        others: Sequence[Invocation] = (),
        text_of: Callable[[str], str] = str,
    ) -> None:
        """`text_of` gives the command that a title stands for."""
        self.subject, own = subject, subject.invocation
        self.runs = [replace(run, title=text_of(run.title)) for run in subject.runs]
        self.ids = {d.key: d.id for d in subject.session.devices} if subject.session else {}
        self.command = text_of(own.title) if own else _named(subject)
        self.verdict: Verdict = verdict(subject, shapes, others, text_of)
        self.rows = self._rows()
        self.opening = [self.command, self._outcome()]
        gap = self._gap()
        record = [line for line in (self._totals(), gap) if line]
        self.findings = [
            *(record or ["No job or launch of it is recorded."]),
            *self.verdict.lines,
            *(() if gap else limits(subject)),
            *(f"{note}." for note in (own.notes if own else ()) if "left out" in note),
        ]

    def device(self, run: Run) -> str:
        return self.ids.get(run.device) or device_label(run.device)

    def table(self) -> list[list[str]]:
        span = self.subject.seconds or 1.0
        cells = [
            [
                row.name,
                f"{min(row.seconds / span, 1):.0%}",
                format_seconds(row.seconds),
                f"{row.launches:,}",
                _shares(row.devices),
                "; ".join(row.remarks),
            ]
            for row in self.rows[:_SHOWN_ROWS]
        ]
        if rest := self.rows[_SHOWN_ROWS:]:
            count = f"{sum(row.launches for row in rest):,}"
            seconds = format_seconds(sum(row.seconds for row in rest))
            cells.append([f"{len(rest):,} others", "", seconds, count, "", ""])
        return cells

    def to_json(self) -> dict[str, Any]:
        subject, own, gain = self.subject, self.subject.invocation, self.verdict.gain
        return {
            "run": subject.session.uuid if subject.session else None,
            "command": self.command,
            "started": subject.started,
            "exit_status": own.status if own else None,
            "seconds": subject.seconds,
            "gain": gain._asdict() if gain else None,
            "rows": [row._asdict() for row in self.rows],
            "findings": [self._outcome(), *self.findings],
        }

    def _outcome(self) -> str:
        subject, own = self.subject, self.subject.invocation
        began = time.strftime("Began at %Y-%m-%d %H:%M:%S", time.localtime(subject.started))
        took = format_seconds(subject.seconds)
        if own and own.seconds is None:
            return f"{began}, and is still running or was killed."
        if own and own.status is not None and own.status >= 0:
            return f"{began}, and exited with status {own.status} after {took}."
        if own:
            return f"{began}, and was ended by a signal after {took}."
        if subject.entries:
            states = Counter(entry.state for entry in subject.entries)
            counts = ", ".join(f"{count:,} {state}" for state, count in states.items())
            return f"{began}. After {took}: {counts}."
        return f"{began}, and took {took} from its first job to its last."

    def _gap(self) -> str:
        """What the record lacks, unless the totals say so."""
        own, count = self.subject.invocation, sum(row.launches for row in self.rows)
        if self.subject.is_cut:
            too_old = f"It is older than the latest {MOST_RUNS:,} jobs, which are read."
            return "" if count else too_old
        if own is None or count >= _COMPLETE * own.launches:
            return ""
        causes = "The others have been pruned, or it ended before it could report them"
        causes += ", or the daemon is another user's" * (not count)
        return f"The record has {count:,} of its {own.launches:,} launches. {causes}."

    def _totals(self) -> str:
        if not (runs := [run for run in self.runs if run.why != PROBED]):
            return ""
        count, failed = sum(row.launches for row in self.rows), sum(bool(r.error) for r in runs)
        busy = covered((run.start, run.end) for run in runs)
        noun = "launch" if all(run.work.global_size for run in runs) else "job"
        noun += ("es" if noun == "launch" else "s") * (count != 1)
        line = (
            f"{'The last ' * self.subject.is_cut}{count:,} {noun} ran for {format_seconds(busy)}."
        )
        line += f" {failed:,} failed." * bool(failed)
        if (total := sum(run.end - run.start for run in runs)) > 1.2 * busy:
            line += f" They ran side by side, and their times add up to {format_seconds(total)}."
        return line

    def _rows(self) -> list[Row]:
        groups: dict[str, list[Run]] = {}
        for run in (run for run in self.runs if run.why != PROBED):
            name = run.work.name if run.work.global_size else run.title or run.work.name
            groups.setdefault(name, []).append(run)
        return sorted((self._row(*group) for group in groups.items()), key=lambda r: -r.seconds)

    def _row(self, name: str, runs: list[Run]) -> Row:
        devices: dict[str, float] = {}
        for run in runs:
            devices[self.device(run)] = devices.get(self.device(run), 0.0) + run.end - run.start
        split = _split_launches(runs)
        tuned = any(
            run.work.global_size and (run.variant not in ("", PIECES) or run.why.startswith(TUNED))
            for run in runs
        )
        remarks = [f"{split:,} split"] * bool(split) + ["tuned"] * tuned
        remarks += dict.fromkeys(f"failed: {run.error}" for run in runs if run.error)
        remarks += dict.fromkeys(why for run in runs for why in _LEFT_OUT.findall(run.why))
        whole = sum(run.repeats for run in runs if run.variant != PIECES)
        return Row(name, devices, remarks, whole + split, covered((r.start, r.end) for r in runs))


def _split_launches(runs: Sequence[Run]) -> int:
    """In the library one piece names the launch's arrays. On the platform one follows another."""
    pieces = [run for run in runs if run.variant == PIECES]
    if any(run.uses for run in pieces):
        return len({(run.owner, run.work, round(run.arrival, 3)) for run in pieces})
    shares = ((r.end - r.start - r.transfer_seconds) / (r.kernel_seconds or 1) for r in pieces)
    return max(round(sum(shares)), bool(pieces))


def _shares(seconds: dict[str, float]) -> str:
    total = sum(seconds.values()) or 1.0
    ranked = sorted(seconds, key=lambda id: -seconds[id])
    return ", ".join(id + f" {seconds[id] / total:.0%}" * (len(ranked) > 1) for id in ranked)


def _named(subject: Subject) -> str:
    if entries := subject.entries:
        return f"The queue's {_ids(entries)}"
    owners = list(dict.fromkeys(run.owner for run in subject.runs if run.owner))
    return ", ".join(owners[:5]) + " and others" * (len(owners) > 5) or "A program's runtime"


def _ids(entries: Sequence[Entry]) -> str:
    first, last = entries[0].id, entries[-1].id
    return f"job {first}" if first == last else f"jobs {first} to {last}"

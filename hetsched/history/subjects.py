"""Finding what a user ran last: a command, a stretch of the queue, or a program's jobs.

A daemon's session holds all that it ever scheduled, and one command may outlast a daemon.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from hetsched.core.records import Run
from hetsched.errors import HistoryError, UsageError
from hetsched.history import journal
from hetsched.history.jobs import Entry, JobStore
from hetsched.history.records import Session
from hetsched.history.store import Store

MOST_RUNS = 50_000
"""Of one session. Reading more would take seconds."""
_PAUSE_SECONDS = 600.0
"""A client that comes back after this begins a new batch."""
_TYPING_SECONDS = 5.0
"""Jobs that are submitted one by one belong together, though the first may have ended by then."""
_QUEUE_JOB = re.compile(r"#(\d+)")


@dataclass(frozen=True)
class Subject:
    session: Session | None
    """With the devices of all its runs. None if it has none."""
    runs: list[Run]
    """Their moments count from its start."""
    started: float
    """Since the epoch."""
    seconds: float
    invocation: journal.Invocation | None = None
    entries: Sequence[Entry] = ()
    """Its jobs in the queue."""
    is_cut: bool = False
    """Its earliest runs are left out."""


def of_runs(session: Session, runs: Sequence[Run], is_cut: bool = False) -> Subject:
    """From its first job's arrival to its last one's end."""
    first, last = min(run.arrival for run in runs), max(run.end for run in runs)
    shifted = [_shifted(run, -first) for run in runs]
    return Subject(session, shifted, session.started + first, last - first, is_cut=is_cut)


def find(store: Store, name: str | None, with_runs: bool = False) -> Subject:
    """`name` is the start of an id, or `last`. `~N` after it goes back so many."""
    id, _, back = (name or "last").partition("~")
    if back and not (back.isdecimal() and len(back) < 10):
        raise UsageError(f"Cannot read the run {name!r}. Write an id, `last`, or such as last~2.")
    finder, skipped = _Finder(store), int(back or 0)
    found = finder.latest(skipped + 1) if id in ("", "last") else finder.named(id)
    subjects = (subject for make in found if (subject := make()).runs or not with_runs)
    count = 0
    for count, subject in enumerate(subjects, 1):
        if count > skipped:
            return subject
    if not count:
        raise UsageError("The history has no jobs yet. Run something first.")
    raise UsageError(f"There is no {name}: the history goes back to {id or 'last'}~{count - 1}.")


class _Finder:
    def __init__(self, store: Store) -> None:
        self._store, self._ends = store, store.ends()
        self._sessions = [s for s in store.sessions() if s.uuid in self._ends]
        self._sessions.sort(key=lambda session: -self._ends[session.uuid])
        self._invocations = journal.read(store.path.parent)
        self._runs = functools.cache(lambda session: list(store.runs(session, latest=MOST_RUNS)))

    def named(self, id: str) -> list[Callable[[], Subject]]:
        """The latest first."""
        if own := [each for each in self._invocations if each.id == id]:
            return [functools.partial(self._of_invocation, own[0])]
        found = [session for session in self._sessions if session.uuid.startswith(id)]
        if len(found) != 1:
            count = "Several runs start" if found else "No run starts"
            raise UsageError(f"{count} with {id!r}. `hetsched history runs` lists them.")
        every = batches(self._runs(found[0]))
        return [functools.partial(self._of_batch, found[0], runs) for runs in reversed(every)]

    def latest(self, count: int) -> list[Callable[[], Subject]]:
        """At least so many, if there are. The latest first."""
        found: list[tuple[float, Callable[[], Subject]]] = [
            (each.started, functools.partial(self._of_invocation, each))
            for each in self._invocations
        ]
        queued: set[int] = set()
        for path in self._store.path.parent.glob("queue*/jobs.sqlite"):
            for entries in _stretches(_entries(path)):
                found.append((entries[-1].submitted, functools.partial(self._of_queue, entries)))
                queued |= {entry.id for entry in entries}
        ids = {each.id for each in self._invocations}
        for session in self._sessions:
            if sum(when > self._ends[session.uuid] for when, _ in found) >= count:
                break
            runs = self._runs(session)
            others = [r for r in runs if _invocation_of(r) not in ids and _job_of(r) not in queued]
            found += [
                (when, functools.partial(self._of_batch, session, batch))
                for batch in batches(others)
                if not self._is_beside(when := session.started + batch[0].arrival)
            ]
        return [make for _, make in sorted(found, key=lambda pair: -pair[0])]

    def _is_beside(self, when: float) -> bool:
        return any(0 <= when - each.started < (each.seconds or 0) for each in self._invocations)

    def _of_batch(self, session: Session, runs: list[Run]) -> Subject:
        every = self._runs(session)
        return of_runs(session, runs, len(every) == MOST_RUNS and every[0] in runs)

    def _of_invocation(self, invocation: journal.Invocation) -> Subject:
        session, runs, is_cut = self._since(
            invocation.started, lambda run: _invocation_of(run) == invocation.id
        )
        seconds = invocation.seconds or max((run.end for run in runs), default=0.0)
        return Subject(session, runs, invocation.started, seconds, invocation, is_cut=is_cut)

    def _of_queue(self, entries: list[Entry]) -> Subject:
        started, ids = entries[0].submitted, {entry.id for entry in entries}
        session, runs, is_cut = self._since(started, lambda run: _job_of(run) in ids)
        last = max(entry.ended or entry.started or started for entry in entries)
        return Subject(session, runs, started, last - started, entries=entries, is_cut=is_cut)

    def _since(
        self, started: float, is_own: Callable[[Run], bool]
    ) -> tuple[Session | None, list[Run], bool]:
        """As if one session had begun then, and had run them all."""
        sessions, runs, is_cut = [], list[Run](), False
        for session in reversed(self._sessions):
            every = self._runs(session) if self._ends[session.uuid] >= started else []
            offset, first_id = session.started - started, max((r.job for r in runs), default=0)
            is_cut |= len(every) == MOST_RUNS and every[0].end + offset > 0
            if own := [run for run in every if is_own(run) and run.end + offset > 0]:
                sessions.append(session)
                runs += (_shifted(run, offset, first_id) for run in own)
        if not sessions:
            return None, [], is_cut
        devices = {device.key: device for session in sessions for device in session.devices}
        return replace(sessions[-1], devices=tuple(devices.values())), runs, is_cut


def _invocation_of(run: Run) -> str:
    return run.title.partition(" ")[0]


def _job_of(run: Run) -> int | None:
    return int(found[1]) if (found := _QUEUE_JOB.match(run.title)) else None


def _shifted(run: Run, seconds: float, ids: int = 0) -> Run:
    arrival, start, end = (max(at + seconds, 0.0) for at in (run.arrival, run.start, run.end))
    after = tuple(job + ids for job in run.after)
    return replace(run, job=run.job + ids, after=after, arrival=arrival, start=start, end=end)


def _entries(path: Path) -> list[Entry]:
    """Upgrading a queue's file is for the queue's own commands, which also replace its runner."""
    with contextlib.suppress(HistoryError):
        return JobStore(path, for_keeper=True).entries()
    return []


def _stretches(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Jobs belong together if the queue was at work from one's submission to the next."""
    stretch, end = list[Entry](), 0.0
    for entry in entries:
        if stretch and entry.submitted > end + _TYPING_SECONDS:
            yield stretch
            stretch = []
        stretch.append(entry)
        is_idle = entry.request.held or entry.request.at
        end = max(end, entry.ended or (entry.submitted if is_idle else float("inf")))
    yield from [stretch] * bool(stretch)


def batches(runs: Sequence[Run]) -> list[list[Run]]:
    """Jobs belong together if their clients were at work at the same time. Oldest first."""
    spells: list[list[Run]] = []
    latest: dict[str, tuple[list[Run], float]] = {}
    for run in sorted(runs, key=lambda run: run.arrival):
        spell, end = latest.get(run.owner, ([], 0.0))
        if not spell or (run.owner and run.arrival > end + _PAUSE_SECONDS):
            spells.append(spell := [])
        spell.append(run)
        latest[run.owner] = spell, max(end, run.end)
    found: list[list[Run]] = []
    end = -1.0
    for spell in spells:
        if spell[0].arrival > end:
            found.append([])
        found[-1] += spell
        end = max(end, *(run.end for run in spell))
    return found

"""The durable queue's file. Unlike the history it is no cache, so every commit reaches the disk."""

import contextlib
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from hetsched.errors import HistoryError
from hetsched.history.requests import Request

WAITING, RUNNING, DONE, FAILED, CANCELLED = "waiting", "running", "done", "failed", "cancelled"
UNFINISHED = (WAITING, RUNNING)
_PATIENCE_SECONDS = 60.0
_RESERVE_BYTES, _FREED_BYTES = 2 << 20, 256 << 10
"""A file beside the queue's holds so much of the disk, and gives it up piece by piece once the disk
is full. One piece is enough for the journal of some hundred changed jobs."""
_MIGRATIONS = [
    [
        """CREATE TABLE environments (id INTEGER PRIMARY KEY, variables TEXT UNIQUE)""",
        """CREATE TABLE jobs (
            id INTEGER PRIMARY KEY AUTOINCREMENT, request TEXT, environment INTEGER,
            submitted REAL, state TEXT DEFAULT 'waiting', attempt INTEGER DEFAULT 1,
            started REAL, ended REAL, device TEXT, exit_status INTEGER, reason TEXT DEFAULT '',
            launches INTEGER, keeper TEXT DEFAULT '', token TEXT DEFAULT '',
            cancelling INTEGER DEFAULT 0, revision INTEGER)""",
        "CREATE INDEX jobs_by_revision ON jobs (revision)",
        "CREATE INDEX jobs_by_state ON jobs (state)",
        "CREATE TABLE clock AS SELECT 0 AS revision",
        "PRAGMA user_version = 1",
    ],
    [
        """CREATE TABLE details (id INTEGER PRIMARY KEY, reported INTEGER DEFAULT 0,
            guard TEXT DEFAULT '', place TEXT, usage TEXT)""",
        "CREATE TABLE notices (first INTEGER PRIMARY KEY, last INTEGER)",
        "ALTER TABLE clock ADD COLUMN runner INTEGER DEFAULT 0",
        "ALTER TABLE clock ADD COLUMN removals INTEGER DEFAULT 0",
        "CREATE TABLE format AS SELECT 2 AS version",
    ],
]
"""Step n takes a file from version n to n + 1. Append; never edit one that was released.

A job's keeper outlives an upgrade, and must still write down how its job has ended. So a step only
adds, and leaves alone the columns of `jobs` and the `user_version`, which the first keepers check.
"""
_SLURM_IDS = range(1_000_001, 1_000_000_000)
"""A machine's queue leaves these out, so that one id names one job on every login node."""
_DETAILS = ("reported", "guard", "place", "usage")
_T = TypeVar("_T")
DAMAGED = Request(["(damaged)"], "/")


class LaterQueueError(HistoryError):
    """A later hetsched has taken the file over."""


class Entry(NamedTuple):
    """Moments are seconds since the epoch."""

    id: int
    request: Request
    """`DAMAGED` if it cannot be read."""
    environment: int
    submitted: float
    state: str
    attempt: int
    started: float | None
    ended: float | None
    device: str | None
    exit_status: int | None
    reason: str
    launches: int | None
    keeper: str
    """The process that runs it."""
    token: str
    cancelling: int
    revision: int
    """Of the queue, when this entry last changed."""
    reported: int
    """The attempt whose failure `wait` has told of."""
    guard: str
    """The keeper's parent."""
    place: str | None
    usage: str | None
    """These two are JSON."""

    @property
    def array(self) -> range:
        """The ids of its array, or its own alone."""
        position, count = self.request.member or (0, 1)
        return range(self.id - position, self.id - position + count)


class JobStore:
    def __init__(
        self, path: Path, for_keeper: bool = False, after_upgrade: Callable[[], None] | None = None
    ) -> None:
        self.path, self._for_keeper, self._after_upgrade = path, for_keeper, after_upgrade
        self._reserve = path.with_name("reserve")

    def add(
        self, requests: Sequence[Request], environment: Mapping[str, str], for_slurm: bool = False
    ) -> list[int]:
        variables, now = json.dumps(dict(environment), sort_keys=True), time.time()
        insert = "INSERT INTO jobs (request, environment, submitted, revision) VALUES (?, ?, ?, ?)"
        with contextlib.suppress(OSError), self._reserve.open("ab") as reserve:
            os.posix_fallocate(reserve.fileno(), 0, _RESERVE_BYTES)

        def add(db: sqlite3.Connection, revision: int) -> list[int]:
            db.execute("INSERT OR IGNORE INTO environments VALUES (NULL, ?)", [variables])
            query = "SELECT id FROM environments WHERE variables = ?"
            (shared,), ids = db.execute(query, [variables]).fetchone(), []
            _skip_ids(db, len(requests), for_slurm)
            for request in requests:
                id = db.execute(insert, (json.dumps(request), shared, now, revision)).lastrowid or 0
                _expect_notice(db, id, request)
                ids.append(id)
            return ids

        return self._write(add, may_use_reserve=False)

    def entries(
        self, ids: Iterable[int] | None = None, states: Sequence[str] = (), since: int = 0
    ) -> list[Entry]:
        """All, or those with these ids, in these states, or changed after that revision."""
        if not self.path.exists():
            return []
        with self._open() as db:
            return _entries(db, ids, states, since)

    def unfinished(self) -> int:
        if not self.path.exists():
            return 0
        with self._open() as db:
            query = "SELECT count(*) FROM jobs WHERE state IN (?, ?)"
            return int(db.execute(query, UNFINISHED).fetchone()[0])

    def ids(self) -> set[int]:
        if not self.path.exists():
            return set()
        with self._open() as db:
            return {id for (id,) in db.execute("SELECT id FROM jobs")}

    def changes(self, since: int) -> tuple[list[Entry], int]:
        """Also a number that goes up whenever jobs are removed."""
        with self._open() as db:
            db.execute("BEGIN")
            return _entries(db, None, (), since), db.execute(
                "SELECT removals FROM clock"
            ).fetchone()[0]

    def environment(self, id: int) -> dict[str, str]:
        with self._open() as db:
            row = db.execute("SELECT variables FROM environments WHERE id = ?", [id]).fetchone()
        try:
            return msgspec.convert(json.loads(row[0]), dict[str, str])
        except (TypeError, ValueError):
            raise HistoryError(
                "Its variables are damaged in the queue's file. Submit it again."
            ) from None

    def take_over(self) -> int:
        """For a new runner. Gives its number, without which no job can be claimed from now on."""
        update = "UPDATE clock SET runner = runner + 1 RETURNING runner"
        return self._write(lambda db, _: int(db.execute(update).fetchall()[0][0]))

    def claim(
        self, id: int, revision: int, runner: int, fields: Mapping[str, object]
    ) -> Entry | None:
        """Marks it as running, unless it or the runner has changed since the order was given."""

        def claim(db: sqlite3.Connection, now: int) -> Entry | None:
            found = [
                entry for entry in _entries(db, [id], [WAITING], 0) if entry.revision == revision
            ]
            if not found or db.execute("SELECT runner FROM clock").fetchone()[0] != runner:
                return None
            _change(db, now, [(id, found[0].attempt)], [WAITING], {"state": RUNNING, **fields})
            return found[0]

        return self._write(claim)

    def change(
        self, jobs: Iterable[tuple[int, int]], states: Sequence[str], **fields: object
    ) -> list[int]:
        """Change those jobs, by id and attempt, that are still in `states`. Gives their ids."""
        listed = list(jobs)
        return self._write(lambda db, revision: _change(db, revision, listed, states, fields))

    def edit(self, ids: Sequence[int], edited: Callable[[Entry], Request]) -> list[int]:
        """Those that are still waiting."""

        def edit(db: sqlite3.Connection, revision: int) -> list[int]:
            found = [e for e in _entries(db, ids, [WAITING], 0) if e.request is not DAMAGED]
            rows = [(json.dumps(edited(entry)), revision, entry.id) for entry in found]
            db.executemany("UPDATE jobs SET request = ?, revision = ? WHERE id = ?", rows)
            return [entry.id for entry in found]

        return self._write(edit)

    def mark_reported(self, jobs: Sequence[tuple[int, int]]) -> None:
        def mark(db: sqlite3.Connection, _: int) -> None:
            for id, attempt in jobs:
                _set_details(db, id, {"reported": attempt})

        self._write(mark)

    def requeue(self, ids: Sequence[int]) -> list[int]:
        update = """UPDATE jobs SET state = 'waiting', attempt = attempt + 1, started = NULL,
            ended = NULL, device = NULL, exit_status = NULL, reason = '', launches = NULL,
            keeper = '', token = '', cancelling = 0, revision = ? WHERE id = ?"""

        def requeue(db: sqlite3.Connection, revision: int) -> list[int]:
            found = _entries(db, ids, [DONE, FAILED, CANCELLED], 0)
            for entry in found:
                db.execute(update, (revision, entry.id))
                _set_details(db, entry.id, {"guard": "", "place": None, "usage": None})
                _expect_notice(db, entry.id, entry.request)
            return [entry.id for entry in found]

        return self._write(requeue)

    def take_notices(self, firsts: Iterable[int] | None = None) -> list[list[Entry]]:
        """Each job or array that has ended and is to be told of, once. By its first id, or all."""
        query = """SELECT first, last FROM notices WHERE NOT EXISTS (SELECT 1 FROM jobs
            WHERE state IN ('waiting', 'running') AND id BETWEEN first AND last)"""
        query += "" if firsts is None else " AND first IN (SELECT value FROM json_each(?))"
        values = [] if firsts is None else [json.dumps(list(firsts))]

        def take(db: sqlite3.Connection, _: int) -> list[list[Entry]]:
            due = db.execute(query, values).fetchall()
            db.executemany("DELETE FROM notices WHERE first = ?", [row[:1] for row in due])
            return [found for a, b in due if (found := _entries(db, range(a, b + 1), (), 0))]

        with self._open() as db:
            is_any = db.execute(query, values).fetchone()
        return self._write(take) if is_any else []

    def remove(self, jobs: Sequence[tuple[int, int]]) -> list[int]:
        """Only jobs that have ended, by id and attempt. Their environments are overwritten."""
        delete = "DELETE FROM jobs WHERE id = ? AND attempt = ? AND ended IS NOT NULL"
        unused = "id NOT IN (SELECT environment FROM jobs)"

        def remove(db: sqlite3.Connection, _: int) -> list[int]:
            removed = [job[0] for job in jobs if db.execute(delete, job).rowcount]
            db.executemany("DELETE FROM details WHERE id = ?", [[id] for id in removed])
            # The latest stays, so that no id is used again while a runner remembers it.
            latest = "(SELECT max(id) FROM environments)"
            db.execute(f"DELETE FROM environments WHERE {unused} AND id < {latest}")
            db.execute(f"UPDATE environments SET variables = NULL WHERE {unused}")
            db.execute("UPDATE clock SET removals = removals + 1")
            return removed

        return self._write(remove)

    def _write(
        self, action: Callable[[sqlite3.Connection, int], _T], may_use_reserve: bool = True
    ) -> _T:
        """`action` is given the new revision. It is run again if the disk was full."""
        while True:
            try:
                with self._open() as db:
                    db.execute("BEGIN IMMEDIATE")
                    db.execute("UPDATE clock SET revision = revision + 1")
                    result = action(db, db.execute("SELECT revision FROM clock").fetchone()[0])
                    db.execute("COMMIT")
                    return result
            except HistoryError as error:
                code = getattr(error.__cause__, "sqlite_errorcode", 0) & 0xFF
                may_be_full = code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
                if not (may_use_reserve and may_be_full and self._make_room()):
                    raise

    def _make_room(self) -> bool:
        with contextlib.suppress(OSError):
            size = self._reserve.stat().st_size
            os.truncate(self._reserve, max(size - _FREED_BYTES, 0))
            return size > 0
        return False

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(
                sqlite3.connect(self.path, _PATIENCE_SECONDS, isolation_level=None)
            ) as db:
                db.text_factory = lambda data: data.decode(errors="replace")
                # EXTRA also syncs the journal's removal, which is the moment of a commit.
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("PRAGMA secure_delete = ON")
                if not self._for_keeper and _version(db) != len(_MIGRATIONS):
                    self._migrate(db)
                yield db
        except sqlite3.Error as error:
            raise HistoryError(
                f"Cannot use the queue {self.path}: {error}. Make room on its disk and let it be "
                "written or, if it is damaged, move its folder aside."
            ) from error

    def _migrate(self, db: sqlite3.Connection) -> None:
        db.execute("BEGIN IMMEDIATE")
        if (version := _version(db)) > len(_MIGRATIONS):
            raise LaterQueueError(f"{self.path} was written by a later hetsched. Upgrade this one.")
        for statements in _MIGRATIONS[version:]:
            for statement in statements:
                db.execute(statement)
        db.execute("UPDATE format SET version = ?", [len(_MIGRATIONS)])
        db.execute("COMMIT")
        if 0 < version < len(_MIGRATIONS) and self._after_upgrade:
            self._after_upgrade()


def _skip_ids(db: sqlite3.Connection, count: int, for_slurm: bool) -> None:
    (last,) = db.execute("SELECT ifnull(max(seq), 0) FROM sqlite_sequence").fetchone()
    if last + count >= _SLURM_IDS.start or for_slurm:
        db.execute("DELETE FROM sqlite_sequence")
        least = _SLURM_IDS.start - 1 if for_slurm else _SLURM_IDS.stop
        db.execute("INSERT INTO sqlite_sequence VALUES ('jobs', ?)", [max(last, least)])


def _version(db: sqlite3.Connection) -> int:
    is_later = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'format'").fetchall()
    query = "SELECT version FROM format" if is_later else "PRAGMA user_version"
    return int(db.execute(query).fetchall()[0][0])


def _entries(
    db: sqlite3.Connection, ids: Iterable[int] | None, states: Sequence[str], since: int
) -> list[Entry]:
    """Only one condition is SQLite's, so that it uses that one's index however long the queue."""
    among = "IN (SELECT value FROM json_each(?))"
    where, value = (
        (f"jobs.id {among}", json.dumps(list(ids)))
        if ids is not None
        else (f"state {among}", json.dumps(states))
        if states
        else ("revision > ?", since)
    )
    details = "ifnull(reported, 0), ifnull(guard, ''), place, usage"
    query = f"SELECT jobs.*, {details} FROM jobs LEFT JOIN details USING (id) WHERE {where}"
    found = (Entry(row[0], _request(row[1]), *row[2:]) for row in db.execute(query, [value]))
    kept = (e for e in found if e.revision > since and (not states or e.state in states))
    return sorted(kept, key=lambda entry: entry.id)


def _request(text: Any) -> Request:
    try:
        return msgspec.convert(json.loads(text)[: len(Request._fields)], Request)
    except (TypeError, ValueError, KeyError):
        return DAMAGED


def _change(
    db: sqlite3.Connection,
    revision: int,
    jobs: Iterable[tuple[int, int]],
    states: Sequence[str],
    fields: Mapping[str, object],
) -> list[int]:
    values = {
        name: value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
        for name, value in fields.items()
    }
    details = {name: values.pop(name) for name in _DETAILS if name in values}
    assignments = "".join(f"{column} = ?, " for column in values)
    update = f"""UPDATE jobs SET {assignments} revision = ? WHERE id = ? AND attempt = ?
                 AND +state IN (SELECT value FROM json_each(?))"""
    changed = [
        job[0]
        for job in jobs
        if db.execute(update, (*values.values(), revision, *job, json.dumps(states))).rowcount
    ]
    for id in changed if details else ():
        _set_details(db, id, details)
    return changed


def _set_details(db: sqlite3.Connection, id: int, values: Mapping[str, object]) -> None:
    db.execute("INSERT OR IGNORE INTO details (id) VALUES (?)", [id])
    assignments = ", ".join(f"{column} = ?" for column in values)
    db.execute(f"UPDATE details SET {assignments} WHERE id = ?", (*values.values(), id))


def _expect_notice(db: sqlite3.Connection, id: int, request: Request) -> None:
    if request.notify:
        position, count = request.member or (0, 1)
        first = id - position
        db.execute("INSERT OR IGNORE INTO notices VALUES (?, ?)", (first, first + count - 1))

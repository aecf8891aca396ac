"""The durable queue's file. Unlike the history it is no cache, so every commit reaches the disk.

It uses plain sqlite3, since each job's keeper imports this and must start quickly.
"""

import contextlib
import json
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hetsched.errors import HistoryError

WAITING, RUNNING, DONE, FAILED, CANCELLED = "waiting", "running", "done", "failed", "cancelled"
UNFINISHED = (WAITING, RUNNING)
_PATIENCE_SECONDS = 60.0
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
    ],
    ["ALTER TABLE jobs ADD COLUMN reported INTEGER DEFAULT 0"],
]
"""Step n takes a file from version n to n + 1. Append; never edit one that was released."""


class Request(NamedTuple):
    """What was asked for. It is stored as a JSON list, so fields may only be appended."""

    argv: Sequence[str]
    folder: str
    variables: Mapping[str, str] = {}
    """Its own, on top of the environment of the call."""
    name: str = ""
    line: int | None = None
    after: Sequence[int] = ()
    priority: int = 0
    deadline: float | None = None
    timeout: float | None = None
    size: float | None = None
    memory: int = 0
    devices: str = ""
    pretend: str | None = None
    per_launch: bool = False
    umask: int = 0o022
    fill: bool = True
    """Jobs that were stored without this field were submitted to be filled in."""


class Entry(NamedTuple):
    """Moments are seconds since the epoch."""

    id: int
    request: Request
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


class JobStore:
    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, requests: Iterable[Request], environment: Mapping[str, str]) -> list[int]:
        variables, now = json.dumps(dict(environment), sort_keys=True), time.time()
        insert = "INSERT INTO jobs (request, environment, submitted, revision) VALUES (?, ?, ?, ?)"
        with self._writing() as (db, revision):
            db.execute("INSERT OR IGNORE INTO environments VALUES (NULL, ?)", [variables])
            (id,) = db.execute(
                "SELECT id FROM environments WHERE variables = ?", [variables]
            ).fetchone()
            return [
                db.execute(insert, (json.dumps(r), id, now, revision)).lastrowid or 0
                for r in requests
            ]

    def entries(
        self, ids: Iterable[int] | None = None, states: Sequence[str] = (), since: int = 0
    ) -> list[Entry]:
        """All, or those with these ids, in these states, or changed after that revision."""
        conditions, values = ["revision > ?"], list[Any]([since])
        for column, among in (("id", ids), ("state", states or None)):
            if among is not None:
                conditions.append(f"{column} IN (SELECT value FROM json_each(?))")
                values.append(json.dumps(list(among)))
        if not self.path.exists():
            return []
        with self._open() as db:
            rows = db.execute(
                f"SELECT * FROM jobs WHERE {' AND '.join(conditions)} ORDER BY id", values
            ).fetchall()
        requests = json.loads(f"[{','.join(row[1] for row in rows)}]")
        return [
            Entry(row[0], Request(*own), *row[2:]) for row, own in zip(rows, requests, strict=True)
        ]

    def unfinished(self) -> int:
        if not self.path.exists():
            return 0
        with self._open() as db:
            return int(
                db.execute(
                    "SELECT count(*) FROM jobs WHERE state IN (?, ?)", UNFINISHED
                ).fetchone()[0]
            )

    def environment(self, id: int) -> dict[str, str]:
        with self._open() as db:
            row = db.execute("SELECT variables FROM environments WHERE id = ?", [id]).fetchone()
        return dict(json.loads(row[0])) if row else {}

    def change(
        self, jobs: Iterable[tuple[int, int]], states: Sequence[str], **fields: object
    ) -> list[int]:
        """Change those jobs, by id and attempt, that are still in `states`. Gives their ids."""
        assignments = ", ".join(f"{column} = ?" for column in fields)
        update = f"""UPDATE jobs SET {assignments}, revision = ? WHERE id = ? AND attempt = ?
                     AND state IN (SELECT value FROM json_each(?))"""
        values = [
            v.encode(errors="backslashreplace").decode() if isinstance(v, str) else v
            for v in fields.values()
        ]
        with self._writing() as (db, revision):
            return [
                job[0]
                for job in jobs
                if db.execute(update, (*values, revision, *job, json.dumps(states))).rowcount
            ]

    def mark_reported(self, jobs: Iterable[tuple[int, int]]) -> None:
        with self._writing() as (db, _):
            db.executemany("UPDATE jobs SET reported = ?2 WHERE id = ?1", jobs)

    def requeue(self, ids: Iterable[int]) -> list[int]:
        update = """UPDATE jobs SET state = 'waiting', attempt = attempt + 1, started = NULL,
            ended = NULL, device = NULL, exit_status = NULL, reason = '', launches = NULL,
            keeper = '', token = '', cancelling = 0, revision = ?
            WHERE id = ? AND state NOT IN ('waiting', 'running')"""
        with self._writing() as (db, revision):
            return [id for id in ids if db.execute(update, (revision, id)).rowcount]

    def remove(self, ids: Iterable[int]) -> list[int]:
        """Only jobs that have ended. Their environments are overwritten."""
        delete = "DELETE FROM jobs WHERE id = ? AND state NOT IN ('waiting', 'running')"
        with self._writing() as (db, _):
            db.execute("PRAGMA secure_delete = ON")
            removed = [id for id in ids if db.execute(delete, [id]).rowcount]
            # The latest stays, so that no id is used again while a runner remembers it.
            db.execute(
                """DELETE FROM environments WHERE id NOT IN (SELECT environment FROM jobs)
                   AND id < (SELECT max(id) FROM environments)"""
            )
            db.execute(
                "UPDATE environments SET variables = NULL WHERE id NOT IN (SELECT environment "
                "FROM jobs)"
            )
            return removed

    @contextlib.contextmanager
    def _writing(self) -> Iterator[tuple[sqlite3.Connection, int]]:
        with self._open() as db:
            db.execute("BEGIN IMMEDIATE")
            db.execute("UPDATE clock SET revision = revision + 1")
            yield db, db.execute("SELECT revision FROM clock").fetchone()[0]
            db.execute("COMMIT")

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(
                sqlite3.connect(self.path, _PATIENCE_SECONDS, isolation_level=None)
            ) as db:
                if _version(db) != len(_MIGRATIONS):
                    self._migrate(db)
                yield db
        except sqlite3.Error as error:
            raise HistoryError(
                f"Cannot use the queue {self.path}: {error}. Make room on its disk or, if it is "
                "damaged, move its folder aside."
            ) from error

    def _migrate(self, db: sqlite3.Connection) -> None:
        db.execute("BEGIN IMMEDIATE")
        if (version := _version(db)) > len(_MIGRATIONS):
            raise HistoryError(f"{self.path} was written by a later hetsched. Upgrade this one.")
        for statements in _MIGRATIONS[version:]:
            for statement in statements:
                db.execute(statement)
        db.execute(f"PRAGMA user_version = {len(_MIGRATIONS)}")
        db.execute("COMMIT")


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])

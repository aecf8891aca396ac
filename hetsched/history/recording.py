"""Adding runs to the tables, and keeping each shape's count and recent times."""

import itertools
import operator
import sqlite3
from typing import Annotated, Any

import msgspec
from sqlite_utils import Database

from hetsched.core.records import Run
from hetsched.core.values import Work
from hetsched.history.records import Session, work_text

RECENT_SAMPLES = 9
RECENT_COPIES = 48
_ROWS_PER_INSERT = 256
"""Each statement gives up the interpreter's lock. With fewer rows the writer would fall behind a
stream of launches; with more it would keep that lock until a device ran dry."""

_SHAPE_OF = operator.attrgetter("work", "variant", "device")
RUN_COLUMNS = Run.__struct_fields__[4:13]
_COLUMNS_OF = operator.attrgetter(*RUN_COLUMNS)
_CONTEXT_OF = operator.attrgetter(
    "after", "uses", "allowed", "owner", "why", "title", "error", "needs"
)
_encode = msgspec.json.Encoder().encode
decode_times = msgspec.json.Decoder(list[Annotated[float, msgspec.Meta(gt=0)]]).decode
decode_copies = msgspec.json.Decoder(list[tuple[Annotated[int, msgspec.Meta(gt=0)], float]]).decode
_REPEATED = """
    WITH RECURSIVE counted(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM counted WHERE i < :more)
    INSERT OR IGNORE INTO runs
    SELECT NULL, session, job + i, shape, arrival, start + i * :step, "end" + i * :step,
           kernel_seconds, transfer_seconds, 0.0, moved_bytes, predicted_seconds,
           priority, '[[' || (job + i - 1) || substr(context, instr(context, ']'))
    FROM runs, counted WHERE session = :session AND job = :job"""
"""What `Run.each` does, from the first one's row. Python would take several times as long."""


def _text(value: object) -> str:
    return _encode(value).decode()


def add(
    db: Database, session: Session, runs: list[Run], before: dict[int, tuple[int, list[float]]]
) -> int:
    """`before` keeps each shape's count and times as they were when it was first changed."""
    sql = db.conn.execute
    row = (
        session.uuid,
        session.started,
        session.policy,
        _text(session.devices),
        _text(session.in_place),
    )
    upsert = (
        "ON CONFLICT (uuid) DO UPDATE SET devices = excluded.devices, in_place = excluded.in_place"
    )
    sql(f"INSERT INTO sessions VALUES (NULL, ?, ?, ?, ?, ?) {upsert}", row)
    (session_id,) = sql("SELECT id FROM sessions WHERE uuid = ?", [session.uuid]).fetchone()
    jobs = {run.job: run for run in reversed(runs)}
    query = "SELECT job FROM runs WHERE session = ? AND job BETWEEN ? AND ?"
    stored = sql(query, [session_id, min(jobs, default=0), max(jobs, default=0)]).fetchall()
    if stored or len(jobs) < len(runs):
        known = {job for (job,) in stored}
        runs = [run for run in runs if run.job not in known and jobs[run.job] is run]
    shapes: dict[tuple[Work, str, str], list[Any]] = {}
    copies: dict[str, list[tuple[int, float]]] = {}
    repeated: list[dict[str, float]] = []
    most = min(db.conn.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // 13, _ROWS_PER_INSERT)
    for at in range(0, len(runs), most):
        cells: list[object] = []
        for key, group in itertools.groupby(chunk := runs[at : at + most], _SHAPE_OF):
            if (shape := shapes.get(key)) is None:
                shape = shapes[key] = [*shape_row(db, *key), 0.0]
                before.setdefault(shape[0], (shape[1], list(shape[2])))
            for run in group:
                if run.end > shape[3]:
                    shape[3] = run.end
                if run.kernel_seconds > 0.0:
                    shape[1] += run.repeats
                    shape[2].append(run.kernel_seconds)
                if run.moved_bytes:
                    copies.setdefault(key[2], []).append((run.moved_bytes, run.transfer_seconds))
                if run.repeats > 1:
                    step = (run.end - run.start) / run.repeats
                    repeated.append({"job": run.job, "more": run.repeats - 1, "step": step})
                    run = next(run.each())
                context = _encode(_CONTEXT_OF(run)).decode()
                cells += (session_id, run.job, shape[0], *_COLUMNS_OF(run), context)
        rows = ", ".join([f"(NULL{', ?' * 13})"] * len(chunk))
        sql(f"INSERT INTO runs VALUES {rows}", cells)
    db.conn.executemany(_REPEATED, [own | {"session": session_id} for own in repeated])
    for id, count, recent, end in shapes.values():
        update_shape(db, id, count, recent, session.started + end)
    for device, new in copies.items():
        old = sql("SELECT copies FROM links WHERE device = ?", [device]).fetchone()
        set_copies(db, device, [*(decode_copies(old[0]) if old else []), *new])
    return sum(run.repeats for run in runs)


def set_copies(db: Database, device: str, copies: list[tuple[int, float]]) -> None:
    db.conn.execute(
        "INSERT OR REPLACE INTO links VALUES (?, ?)", [device, _text(copies[-RECENT_COPIES:])]
    )


def shape_row(db: Database, work: Work, variant: str, device: str) -> tuple[int, int, list[float]]:
    """A shape's id, count and recent times. The row is made if need be."""
    text = work_text(work)
    where = "kernel = ? AND variant = ? AND device = ? AND work = ?"
    key = (work.kernel, variant, device, text)
    if row := db.conn.execute(f"SELECT id, runs, recent FROM shapes WHERE {where}", key).fetchone():
        return row[0], row[1], decode_times(row[2])
    row = (work.kernel, work.name, variant, device, text)
    cursor = db.conn.execute("INSERT INTO shapes VALUES (NULL, ?, ?, ?, ?, ?, 0, '[]', 0)", row)
    return cursor.lastrowid or 0, 0, []


def update_shape(db: Database, id: int, runs: int, recent: list[float], updated: float) -> None:
    db.conn.execute(
        "UPDATE shapes SET runs = ?, recent = ?, updated = max(updated, ?) WHERE id = ?",
        (runs, _text(recent[-RECENT_SAMPLES:]), updated, id),
    )

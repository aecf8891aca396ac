"""The table of what the analytic model counted."""

from collections.abc import Iterable

import msgspec
from sqlite_utils import Database

from hetsched.core.values import Work
from hetsched.history.records import Sketched, work_text
from hetsched.predict.correction import SKETCH_METHOD, Sketch
from hetsched.predict.series import Series

MAX_SKETCHES = 20_000
_PER_KERNEL = 64


def add(db: Database, sketches: Iterable[Sketched]) -> None:
    for work, device, sketch in sketches:
        row = (
            work.kernel,
            device,
            work_text(work),
            SKETCH_METHOD,
            msgspec.json.encode(sketch).decode(),
        )
        db.conn.execute("INSERT OR REPLACE INTO sketches VALUES (NULL, ?, ?, ?, ?, ?)", row)
    db.conn.execute(
        "DELETE FROM sketches WHERE id <= (SELECT max(id) FROM sketches) - ?", [MAX_SKETCHES]
    )


def of_kernels(db: Database, kernels: Iterable[str]) -> list[Sketched]:
    query = """SELECT work, device, sketch FROM sketches
        WHERE kernel = ? AND method = ? ORDER BY id DESC LIMIT ?"""
    return [
        _read(*row) for k in kernels for row in db.execute(query, [k, SKETCH_METHOD, _PER_KERNEL])
    ]


def every(db: Database) -> list[Sketched]:
    query = "SELECT work, device, sketch FROM sketches WHERE method = ? ORDER BY id"
    return [_read(*row) for row in db.execute(query, [SKETCH_METHOD])]


def latest(db: Database, kernels: int) -> list[Sketched]:
    """The last one of each of the last kernels."""
    query = """SELECT work, device, sketch, max(id) FROM sketches
        WHERE method = ? GROUP BY kernel ORDER BY max(id) DESC LIMIT ?"""
    return [_read(*row[:3]) for row in db.execute(query, [SKETCH_METHOD, kernels])]


def measured(db: Database, device: str, latest: int) -> list[tuple[Sketched, float]]:
    """Those that have also run on the device, with their times. Oldest first."""
    query = """
        SELECT k.work, k.device, sketch, recent FROM sketches k JOIN shapes s
          ON (s.kernel, s.variant, s.device, s.work) = (k.kernel, '', k.device, k.work)
        WHERE k.device = ? AND method = ? AND recent != '[]' ORDER BY k.id DESC LIMIT ?"""
    rows = db.execute(query, [device, SKETCH_METHOD, latest]).fetchall()[::-1]
    return [
        (_read(*row), Series(msgspec.json.decode(recent, type=list[float])).seconds)
        for *row, recent in rows
    ]


def _read(work: str, device: str, sketch: str) -> Sketched:
    return Sketched(
        msgspec.json.decode(work, type=Work), device, msgspec.json.decode(sketch, type=Sketch)
    )

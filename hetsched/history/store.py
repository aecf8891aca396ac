"""Reading and writing one history file.

It uses the rollback journal, not WAL: WAL does not work over NFS, a new file's switch to
it races, and SQLite before 3.51.3 can corrupt it when connections checkpoint at once.
A connection lasts for one operation, so none is ever inherited by a forked child.
"""

import contextlib
import sqlite3
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
from sqlite_utils import Database

from hetsched.core.records import Run, Use
from hetsched.core.values import Device, Needs, Work
from hetsched.errors import HistoryError
from hetsched.history import outcomes, recording, schema, sketches, tunings
from hetsched.history.outcomes import Outcome, ProgramOutcome
from hetsched.history.records import Batch, Copies, Moment, Session, Shape, Sketched
from hetsched.titles import without_text

FILE_NAME = "history.sqlite"
MAX_RUNS = 1_000_000
MAX_SHAPES = 100_000
Record = Batch | Shape | tunings.Trial | ProgramOutcome | Sketched | Copies

_decode_work = msgspec.json.Decoder(Work).decode
_ShapeRows = list[tuple[str, str, str, int, str, Moment]]
_UNREADABLE = (msgspec.DecodeError, TypeError, UnicodeError)
_SHAPES = "SELECT work, variant, device, runs, recent, updated FROM shapes"


class _Context(NamedTuple):
    """The rest of a run, as a JSON list. Older rows end after `owner`."""

    after: tuple[int, ...]
    uses: tuple[Use, ...]
    allowed: tuple[str, ...]
    owner: str
    why: str = ""
    title: str = ""
    error: str = ""
    needs: Needs | None = None


_decode_context = msgspec.json.Decoder(_Context).decode


class CorruptHistoryError(HistoryError):
    """The file is damaged, or is not a history."""


class LockedHistoryError(HistoryError):
    """Another process has held the file for longer than we would wait."""


class Store:
    """Every method raises a `HistoryError` that names the file and the cause."""

    def __init__(self, folder: Path, timeout: float = 10.0) -> None:
        self.path = folder / FILE_NAME
        self.timeout = timeout

    # Reading

    def shapes(self, kernels: Iterable[str] | None = None, latest: int = -1) -> list[Shape]:
        """Those of the given kernels, or of all; at most the `latest` of each; oldest first."""
        order = "ORDER BY updated DESC LIMIT ?"
        with self._open() as db:
            if kernels is None:
                rows = db.execute(f"{_SHAPES} {order}", [latest]).fetchall()
            else:
                query = f"{_SHAPES} WHERE kernel = ? {order}"
                rows = [row for kernel in kernels for row in db.execute(query, [kernel, latest])]
            return [
                Shape(
                    _decode_work(work),
                    variant,
                    device,
                    runs,
                    recording.decode_times(recent),
                    updated,
                )
                for work, variant, device, runs, recent, updated in msgspec.convert(
                    rows[::-1], _ShapeRows
                )
            ]

    def sketches(self, kernels: Iterable[str]) -> list[Sketched]:
        with self._open() as db:
            return sketches.of_kernels(db, kernels)

    def latest_sketches(self, kernels: int) -> list[Sketched]:
        with self._open() as db:
            return sketches.latest(db, kernels)

    def measured_sketches(self, device: str, latest: int) -> list[tuple[Sketched, float]]:
        with self._open() as db:
            return sketches.measured(db, device, latest)

    def outcomes(self, kernel: str) -> dict[str, Outcome]:
        with self._open() as db:
            return outcomes.of_kernel(db, kernel)

    def all_outcomes(self) -> list[ProgramOutcome]:
        with self._open() as db:
            return outcomes.every(db)

    def all_sketches(self) -> list[Sketched]:
        with self._open() as db:
            return sketches.every(db)

    def ends(self) -> dict[str, float]:
        """When each session's last run ended, since the epoch."""
        query = """SELECT uuid, started + max("end")
            FROM runs JOIN sessions ON sessions.id = session GROUP BY session"""
        with self._open() as db:
            return dict(db.execute(query).fetchall())

    def trials(self, kernels: Iterable[str] | None = None) -> list[tunings.Trial]:
        with self._open() as db:
            return tunings.of_kernels(db, kernels)

    def copies(self) -> dict[str, list[tuple[int, float]]]:
        """Recent transfers by device key, as bytes and seconds."""
        with self._open() as db:
            return {
                row["device"]: recording.decode_copies(row["copies"])
                for row in db.table("links").rows
            }

    def sessions(self) -> list[Session]:
        """Oldest first."""
        with self._open() as db:
            return [
                Session(
                    row["uuid"],
                    row["started"],
                    row["policy"],
                    msgspec.json.decode(row["devices"], type=tuple[Device, ...]),
                    msgspec.json.decode(row["in_place"], type=tuple[str, ...]),
                )
                for row in db.table("sessions").rows_where(order_by="started")
            ]

    def totals(self) -> dict[str, tuple[int, float]]:
        """Each session's number of runs, and the time from its first arrival to its last end."""
        query = """
            SELECT uuid, count(*), max("end") - min(arrival)
            FROM runs JOIN sessions ON sessions.id = session GROUP BY session"""
        with self._open() as db:
            return {uuid: (count, seconds) for uuid, count, seconds in db.execute(query)}

    def runs(self, session: Session, page: int = 20_000, latest: int = MAX_RUNS) -> Iterator[Run]:
        """A session's runs in order of submission. The file is not held between pages."""
        query = """
            SELECT job, work, device, variant, arrival, start, "end", kernel_seconds,
                   transfer_seconds, build_seconds, moved_bytes, predicted_seconds, priority,
                   context
            FROM runs JOIN shapes ON shapes.id = runs.shape
            WHERE session = (SELECT id FROM sessions WHERE uuid = ?) AND job > ?
            ORDER BY job LIMIT ?"""
        with self._open() as db:
            before = """SELECT job FROM runs JOIN sessions ON sessions.id = session
                WHERE uuid = ? ORDER BY job DESC LIMIT 1 OFFSET ?"""
            (last,) = db.execute(before, [session.uuid, latest]).fetchone() or (-1,)
        while True:
            with self._open() as db:
                rows = db.execute(query, [session.uuid, last, page]).fetchall()
                runs = [
                    Run(job, _decode_work(work), *middle, **_decode_context(context)._asdict())
                    for job, work, *middle, context in rows
                ]
            yield from runs
            if len(runs) < page:
                return
            last = runs[-1].job

    # Writing

    def add(self, batches: Iterable[Batch], counted: Iterable[Sketched] = ()) -> int:
        """Store the runs that are not there yet, all or none, and return how many that was."""
        with self._open(write=True) as db:
            added = sum(recording.add(db, *batch, {}) for batch in batches)
            sketches.add(db, counted)
            _trim(db, MAX_RUNS, MAX_SHAPES)
            return added

    def merge(self, records: Iterable[Record]) -> int:
        """Like `add`, for an export. Its shapes fill in what pruned runs had taught."""
        with self._open(write=True) as db:
            added, shapes, before = 0, [], dict[int, tuple[int, list[float]]]()
            linked = {row["device"] for row in db.table("links").rows}
            links = list[Copies]()
            for record in records:
                if isinstance(record, Batch):
                    added += recording.add(db, *record, before)
                elif isinstance(record, Shape):
                    shapes.append(record)
                elif isinstance(record, ProgramOutcome):
                    if record.device not in outcomes.of_kernel(db, record.kernel):
                        outcomes.add(db, *record)
                elif isinstance(record, Sketched):
                    sketches.add(db, [record])
                elif isinstance(record, Copies):
                    links += [record] * (record.device not in linked)
                else:
                    tunings.add(db, [record], replace=False)
            for link in links:
                recording.set_copies(db, *link)
            for shape in shapes:
                id, runs, recent = recording.shape_row(db, shape.work, shape.variant, shape.device)
                counted = before.get(id, (runs, recent)) == (shape.runs, shape.recent)
                if counted or shape.runs >= runs:
                    recording.update_shape(db, id, shape.runs, shape.recent, shape.updated)
            _trim(db, MAX_RUNS, MAX_SHAPES)
            return added

    def add_trials(self, trials: Iterable[tunings.Trial], replace: bool = True) -> None:
        with self._open(write=True) as db:
            tunings.add(db, trials, replace)

    def add_outcome(self, kernel: str, device: str, outcome: Outcome) -> dict[str, Outcome]:
        """Return all that is now known of the program, by device."""
        with self._open(write=True) as db:
            outcomes.add(db, kernel, device, outcome)
            return outcomes.of_kernel(db, kernel)

    def prune(self, keep: int | None, before: float | None, kernels: Iterable[str]) -> int:
        """Forget all but `keep` runs, all from `before` a time, and all of `kernels`."""
        with self._open(write=True) as db:
            count: int = db.table("runs").count
            for kernel in kernels:
                for table in ("shapes", "sketches", "outcomes", "tunings"):
                    db.execute(f"DELETE FROM {table} WHERE kernel = ?", [kernel])
            if before is not None:
                db.execute("DELETE FROM shapes WHERE updated < ?", [before])
                started = "(SELECT started FROM sessions WHERE id = session)"
                db.execute(f'DELETE FROM runs WHERE {started} + "end" < ?', [before])
            _drop_orphan_runs(db)
            if keep is not None:
                latest = "SELECT id FROM runs ORDER BY id DESC LIMIT ?"
                db.execute(f"DELETE FROM runs WHERE id NOT IN ({latest})", [keep])
            _drop_empty_sessions(db)
            count -= db.table("runs").count
        with self._open() as db:
            db.vacuum()
        return count

    def forget_texts(self) -> None:
        """Replace by its digest each command's text that an older hetsched has stored here."""
        if not self.path.exists():
            return
        with self._open(write=True) as db:
            db.conn.create_function("without_text", 1, without_text)
            title = "json_extract(context, '$[5]')"
            changed = db.execute(
                f"""UPDATE runs SET context = json_set(context, '$[5]', without_text({title}))
                    WHERE {title} != '' AND {title} != without_text({title})"""
            ).rowcount
        if changed:
            with self._open() as db:
                db.vacuum()

    def set_aside_if_corrupt(self) -> Path | None:
        """Rename a damaged file. Another process may have replaced it already, so look again."""
        try:
            inode = self.path.stat().st_ino
            with self._open() as db:
                if db.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
                    raise CorruptHistoryError
                db.execute(f"SELECT {', '.join(recording.RUN_COLUMNS)} FROM runs, sessions LIMIT 0")
            self.shapes()
            self.copies()
        except CorruptHistoryError:
            aside = self.path.with_name(f"{FILE_NAME}.corrupt-{time.time_ns()}")
            with contextlib.suppress(OSError):
                if self.path.stat().st_ino == inode:
                    return self.path.rename(aside)
        except (HistoryError, OSError):
            pass
        return None

    @contextlib.contextmanager
    def _open(self, write: bool = False) -> Iterator[Database]:
        """Reading a history that does not exist gives an empty one, and creates nothing."""
        try:
            if write:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.touch(0o600)  # it holds the numbers among commands' arguments
            target = self.path if write or self.path.exists() else ":memory:"
            connection = sqlite3.connect(target, timeout=self.timeout)
            with contextlib.closing(connection):
                db = Database(connection, execute_plugins=False)
                if write or not schema.is_current(db):
                    db.execute("PRAGMA synchronous = NORMAL")
                    # Taking the write lock late could fail at once, whatever the timeout.
                    connection.execute("BEGIN IMMEDIATE")
                    schema.migrate(db)
                    if not write:
                        connection.commit()
                yield db
                connection.commit()
        except (sqlite3.Error, OSError, *_UNREADABLE, schema.NewerHistoryError) as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> HistoryError:
        code = getattr(error, "sqlite_errorname", None) or ""
        prefix = f"Cannot use the history {self.path}:"
        if code.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
            return LockedHistoryError(f"{prefix} another process has it locked.")
        if isinstance(error, schema.NewerHistoryError):
            return schema.NewerHistoryError(f"{prefix} {error}.")
        damaged = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")
        if code.startswith(damaged) or isinstance(error, _UNREADABLE) or "UTF-8" in str(error):
            return CorruptHistoryError(f"{prefix} it is corrupt ({error}).")
        return HistoryError(f"{prefix} {error}. Set HETSCHED_HOME to a writable folder with room.")


def _trim(db: Database, max_runs: int, max_shapes: int) -> None:
    """Hold the size. Counting rows is slow, so the span of ids stands in for it."""
    sql = db.conn.execute
    if sql("DELETE FROM runs WHERE id <= (SELECT max(id) FROM runs) - ?", [max_runs]).rowcount:
        _drop_empty_sessions(db)
    (last_shape,) = sql("SELECT coalesce(max(id), 0) FROM shapes").fetchone()
    if last_shape > max_shapes and db.table("shapes").count > max_shapes:
        latest = "SELECT id FROM shapes ORDER BY updated DESC, id DESC LIMIT ?"
        sql(f"DELETE FROM shapes WHERE id NOT IN ({latest})", [max_shapes * 3 // 4])
        _drop_orphan_runs(db)
        _drop_empty_sessions(db)


def _drop_orphan_runs(db: Database) -> None:
    db.execute("DELETE FROM runs WHERE shape NOT IN (SELECT id FROM shapes)")


def _drop_empty_sessions(db: Database) -> None:
    db.execute(
        "DELETE FROM sessions WHERE NOT EXISTS (SELECT 1 FROM runs WHERE session = sessions.id)"
    )

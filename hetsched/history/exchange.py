"""The history as JSON Lines: for export and import, and for runs that could not be stored."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from hetsched.core.records import Run
from hetsched.core.values import Work
from hetsched.errors import FormatError
from hetsched.history.outcomes import ProgramOutcome
from hetsched.history.records import Batch, Copies, Session, Shape, Sketched
from hetsched.history.store import Record, Store
from hetsched.history.tunings import Trial
from hetsched.predict.correction import SKETCH_METHOD
from hetsched.textfile import json_lines, read_lines
from hetsched.titles import without_text

FORMAT = "hetsched-history"
VERSION = 1
MAX_FILE_BYTES = 1 << 30
_RUNS_AT_ONCE = 5000
"""An import holds so many in memory, about 10 MB."""
_LARGEST = 2**63 - 1


def export_history(store: Store, out: IO[bytes]) -> int:
    """Write everything. Return the number of runs."""
    count = write_batches(out, ((s, store.runs(s)) for s in store.sessions()), store.shapes())
    others: dict[str, Iterable[Any]] = {
        "tuning": store.trials(),
        "outcome": store.all_outcomes(),
        "copies": [Copies(*entry) for entry in store.copies().items()],
        "counts": store.all_sketches(),
    }
    for kind, records in others.items():
        for record in records:
            fields = record._asdict() | (
                {"work": record.work._asdict()} if "work" in record._fields else {}
            )
            fields |= {"method": SKETCH_METHOD} if kind == "counts" else {}
            out.write(msgspec.json.encode({kind: fields}) + b"\n")
    return count


def import_history(store: Store, path: Path) -> int:
    """Add a file's runs, all or none. Return how many were new."""
    return store.merge(_records(path))


def write_batches(
    out: IO[bytes], batches: Iterable[tuple[Session, Iterable[Run]]], shapes: Iterable[Shape] = ()
) -> int:
    def line(record: dict[str, Any]) -> None:
        out.write(msgspec.json.encode(record) + b"\n")

    line({"format": FORMAT, "version": VERSION})
    count = 0
    for session, runs in batches:
        line({"session": session})
        for run in (one for equal in runs for one in equal.each()):
            fields = msgspec.structs.asdict(run) | {"work": run.work._asdict()}
            del fields["repeats"]
            fields["title"] = without_text(run.title)
            line({"run": fields})
            count += 1
    for shape in shapes:
        line({"shape": shape._asdict() | {"work": shape.work._asdict()}})
    return count


def _records(path: Path) -> Iterator[Record]:
    batch: Batch | None = None
    for number, record in json_lines(read_lines(path, MAX_FILE_BYTES), str(path), FORMAT, VERSION):
        try:
            if "session" in record:
                yield from [batch] if batch else ()
                batch = Batch(msgspec.convert(record["session"], Session), [])
            elif "shape" in record:
                shape = _named_tuple(record["shape"], Shape)
                _check(shape.work, shape.runs, *shape.recent)
                if 0 in shape.recent:
                    raise ValueError("a recent time is zero")
                yield shape
            elif "tuning" in record:
                trial = _named_tuple(record["tuning"], Trial)
                if (trial.status == "ok") != (trial.seconds > 0):
                    raise ValueError("a tuning result has a time only if its status is ok")
                yield trial
            elif "outcome" in record:
                yield _named_tuple(record["outcome"], ProgramOutcome)
            elif "copies" in record:
                yield _named_tuple(record["copies"], Copies)
            elif "counts" in record:
                if _with_work(record["counts"]).get("method") == SKETCH_METHOD:
                    yield _named_tuple(record["counts"], Sketched)
            elif "run" in record and batch:
                if len(batch.runs) == _RUNS_AT_ONCE:
                    yield batch
                    batch = Batch(batch.session, [])
                batch.runs.append(
                    run := msgspec.convert(_with_work(record["run"]) | {"repeats": 1}, Run)
                )
                _check(run.work, run.job, abs(run.priority), *msgspec.structs.astuple(run)[4:12])
                if run.end > 1e10:
                    raise ValueError(f"{run.end} is not a possible time")
            else:
                raise ValueError("expected a session, a shape, or a run after its session")
        except (msgspec.ValidationError, ValueError, TypeError) as error:
            raise FormatError(f"{path}, line {number}: {error}. Nothing was imported.") from None
    yield from [batch] if batch else ()


def _with_work(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise ValueError("expected an object")
    if isinstance(fields.get("work"), dict):
        fields = fields | {"work": _named_tuple(fields["work"], Work)}
    return dict(fields)


def _named_tuple(fields: Any, type: Any) -> Any:
    values = type._field_defaults | _with_work(fields)
    if missing := [name for name in type._fields if name not in values]:
        raise ValueError(f"{missing[0]!r} is missing")
    return msgspec.convert([values[name] for name in type._fields], type)


def _check(work: Work, *amounts: float) -> None:
    for amount in (work.items, work.nbytes, *amounts):
        if not 0 <= amount <= _LARGEST:
            raise ValueError(f"{amount} is not a possible time, size or count")

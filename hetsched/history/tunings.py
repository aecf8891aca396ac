"""What the tuner has measured."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from sqlite_utils import Database

from hetsched.core.values import Work
from hetsched.history.records import work_text
from hetsched.variants.forms import Form

MAX_TRIALS = 200_000


class Trial(NamedTuple):
    work: Work
    device: str
    form: Form
    status: str
    seconds: float
    note: str
    constraints: tuple[str, ...]


def add(db: Database, trials: Iterable[Trial], replace: bool = True) -> None:
    statement = (
        f"INSERT OR {'REPLACE' if replace else 'IGNORE'} INTO tunings VALUES (NULL, ?, ?, ?, ?, ?)"
    )
    for trial in trials:
        form, whole = (msgspec.json.encode(value).decode() for value in (trial.form, trial))
        db.conn.execute(
            statement, (trial.work.kernel, trial.device, work_text(trial.work), form, whole)
        )
    db.conn.execute(
        "DELETE FROM tunings WHERE id <= (SELECT max(id) FROM tunings) - ?", [MAX_TRIALS]
    )


def of_kernels(db: Database, kernels: Iterable[str] | None) -> list[Trial]:
    if kernels is None:
        rows = list(db.execute("SELECT trial FROM tunings ORDER BY id"))
    else:
        rows = [
            row
            for k in kernels
            for row in db.execute("SELECT trial FROM tunings WHERE kernel = ?", [k])
        ]
    return [msgspec.json.decode(text, type=Trial) for (text,) in rows]

"""How each program's runs on each device went."""

from typing import NamedTuple

import msgspec
from sqlite_utils import Database

MAX_OUTCOMES = 100_000
MAX_COMMANDS = 64
"""Exact commands remembered for a program and device. A row is rewritten at every run."""


class Outcome(NamedTuple):
    worked: bool
    """Of the last run."""
    outputs: list[int]
    """Positions of the arguments that name files which it writes."""
    failed: tuple[tuple[str, float], ...] = ()
    """The exact commands that have failed since the last success, each with the time."""
    succeeded: tuple[str, ...] = ()

    def after(self, earlier: "Outcome | None") -> "Outcome":
        """This run's outcome added to that of the runs before it."""
        if earlier is None:
            return self
        failed = () if self.worked else tuple(dict(earlier.failed + self.failed).items())
        succeeded = tuple(dict.fromkeys(earlier.succeeded + self.succeeded))
        return self._replace(failed=failed[-MAX_COMMANDS:], succeeded=succeeded[-MAX_COMMANDS:])


class ProgramOutcome(NamedTuple):
    kernel: str
    device: str
    outcome: Outcome


def every(db: Database) -> list[ProgramOutcome]:
    rows = db.execute("SELECT kernel, device, outcome FROM outcomes ORDER BY id")
    return [
        ProgramOutcome(kernel, device, msgspec.json.decode(text, type=Outcome))
        for kernel, device, text in rows
    ]


def add(db: Database, kernel: str, device: str, outcome: Outcome) -> None:
    outcome = outcome.after(of_kernel(db, kernel).get(device))
    row = (kernel, device, msgspec.json.encode(outcome).decode())
    db.conn.execute("INSERT OR REPLACE INTO outcomes VALUES (NULL, ?, ?, ?)", row)
    db.conn.execute(
        "DELETE FROM outcomes WHERE id <= (SELECT max(id) FROM outcomes) - ?", [MAX_OUTCOMES]
    )


def of_kernel(db: Database, kernel: str) -> dict[str, Outcome]:
    rows = db.execute("SELECT device, outcome FROM outcomes WHERE kernel = ?", [kernel])
    return {device: msgspec.json.decode(text, type=Outcome) for device, text in rows}

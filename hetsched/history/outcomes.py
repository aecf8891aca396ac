"""How each program's last run on each device went."""

from typing import NamedTuple

import msgspec
from sqlite_utils import Database

MAX_OUTCOMES = 100_000


class Outcome(NamedTuple):
    worked: bool
    outputs: list[int]
    """Positions of the arguments that name files which it writes."""


def add(db: Database, kernel: str, device: str, outcome: Outcome) -> None:
    row = (kernel, device, msgspec.json.encode(outcome).decode())
    db.conn.execute("INSERT OR REPLACE INTO outcomes VALUES (NULL, ?, ?, ?)", row)
    db.conn.execute(
        "DELETE FROM outcomes WHERE id <= (SELECT max(id) FROM outcomes) - ?", [MAX_OUTCOMES]
    )


def of_kernel(db: Database, kernel: str) -> dict[str, Outcome]:
    rows = db.execute("SELECT device, outcome FROM outcomes WHERE kernel = ?", [kernel])
    return {device: msgspec.json.decode(text, type=Outcome) for device, text in rows}

"""How each program's runs on each device went."""

from typing import TYPE_CHECKING, NamedTuple

import msgspec

if TYPE_CHECKING:  # it takes long to import, and each job's keeper needs this module
    from sqlite_utils import Database

MAX_OUTCOMES = 100_000
MAX_COMMANDS = 256
"""Exact commands remembered for a program and device. A row is rewritten at every run."""


class Usage(NamedTuple):
    """What was seen of one run."""

    seconds: float
    cores: int = 0
    """That it kept busy."""
    card_memory: int = 0
    """Its peak."""
    interfaces: tuple[str, ...] = ()
    """As `commands.watch` names them."""


class Seen(NamedTuple):
    """The last run of an exact command."""

    command: str
    when: float
    usage: Usage
    worked: bool
    launched: bool
    """It launched OpenCL kernels."""
    is_plain: bool
    """It used no card, though it could have."""


class Outcome(NamedTuple):
    worked: bool
    """Of the last run."""
    outputs: list[int]
    """Positions of the arguments that name files which it writes."""
    failed: tuple[tuple[str, float], ...] = ()
    """Exact commands that have failed since the last success, with the first and the last time."""
    succeeded: tuple[str, ...] = ()
    """Exact commands that launched kernels, from before runs were `seen`."""
    seen: tuple[Seen, ...] = ()

    def after(self, earlier: "Outcome | None") -> "Outcome":
        """This run's outcome added to that of the runs before it."""
        if earlier is None:
            return self
        failures = () if self.worked else earlier.failed + self.failed
        ends = {*dict(failures).items(), *dict(reversed(failures)).items()}
        failed = sorted(ends, key=lambda failure: failure[1])
        new = {seen.command for seen in self.seen}
        seen = (*(old for old in earlier.seen if old.command not in new), *self.seen)
        return self._replace(
            failed=tuple(failed[-MAX_COMMANDS:]),
            succeeded=earlier.succeeded or self.succeeded,
            seen=seen[-MAX_COMMANDS:],
        )


class ProgramOutcome(NamedTuple):
    kernel: str
    device: str
    outcome: Outcome


def every(db: "Database") -> list[ProgramOutcome]:
    rows = db.execute("SELECT kernel, device, outcome FROM outcomes ORDER BY id")
    return [
        ProgramOutcome(kernel, device, msgspec.json.decode(text, type=Outcome))
        for kernel, device, text in rows
    ]


def add(db: "Database", kernel: str, device: str, outcome: Outcome) -> None:
    outcome = outcome.after(of_kernel(db, kernel).get(device))
    row = (kernel, device, msgspec.json.encode(outcome).decode())
    db.conn.execute("INSERT OR REPLACE INTO outcomes VALUES (NULL, ?, ?, ?)", row)
    db.conn.execute(
        "DELETE FROM outcomes WHERE id <= (SELECT max(id) FROM outcomes) - ?", [MAX_OUTCOMES]
    )


def of_kernel(db: "Database", kernel: str) -> dict[str, Outcome]:
    rows = db.execute("SELECT device, outcome FROM outcomes WHERE kernel = ?", [kernel])
    return {device: msgspec.json.decode(text, type=Outcome) for device, text in rows}

"""Finding one batch in the history. A daemon's session holds all that it ever scheduled."""

from collections.abc import Sequence

from hetsched.core.records import Run
from hetsched.errors import UsageError
from hetsched.history.records import Session
from hetsched.history.store import Store

MOST_RUNS = 20_000
_PAUSE_SECONDS = 600.0
"""A client that comes back after this, as a queue's runner does, begins a new batch."""


def find_batch(store: Store, name: str | None) -> tuple[Session, list[Run]]:
    """`name` is the start of a run's id, or `last`. `~N` after it goes back so many batches."""
    id, _, back = (name or "last").partition("~")
    if back and not back.isdecimal():
        raise UsageError(f"Cannot read the run {name!r}. Write an id, `last`, or such as last~2.")
    if id in ("", "last"):
        if (session := store.last_active()) is None:
            raise UsageError("The history has no jobs yet. Run something first.")
    else:
        found = [session for session in store.sessions() if session.uuid.startswith(id)]
        if len(found) != 1:
            count = "Several runs start" if found else "No run starts"
            raise UsageError(f"{count} with {id!r}. `hetsched history runs` lists them.")
        session = found[0]
    every = batches(list(store.runs(session, latest=MOST_RUNS)))
    if len(every) <= int(back or 0):
        raise UsageError(
            f"The latest {MOST_RUNS:,} jobs of {session.uuid[:8]} hold {len(every)} batches."
        )
    return session, every[-1 - int(back or 0)]


def batches(runs: Sequence[Run]) -> list[list[Run]]:
    """Jobs belong together if their clients were at work at the same time. Oldest first."""
    spells: list[list[Run]] = []
    latest: dict[str, tuple[list[Run], float]] = {}
    for run in sorted(runs, key=lambda run: run.arrival):
        spell, end = latest.get(run.owner, ([], 0.0))
        if not spell or (run.owner and run.arrival > end + _PAUSE_SECONDS):
            spells.append(spell := [])
        spell.append(run)
        latest[run.owner] = spell, max(end, run.end)
    found: list[list[Run]] = []
    end = -1.0
    for spell in spells:
        if spell[0].arrival > end:
            found.append([])
        found[-1] += spell
        end = max(end, *(run.end for run in spell))
    return found

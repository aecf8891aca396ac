"""The tables, and the steps that bring an older file up to date."""

from collections.abc import Callable

from sqlite_utils import Database

from hetsched.errors import HistoryError

APPLICATION_ID = 0x48545343  # "HTSC"


class NewerHistoryError(HistoryError):
    """The file was written by a later version, and must be left as it is."""


def _create(db: Database) -> None:
    db.table("sessions").create(
        {"id": int, "uuid": str, "started": float, "policy": str, "devices": str, "in_place": str},
        pk="id",
    )
    db.table("sessions").create_index(["uuid"], unique=True)
    db.table("shapes").create(
        {"id": int, "kernel": str, "name": str, "variant": str, "device": str, "work": str}
        | {"runs": int, "recent": str, "updated": float},
        pk="id",
    )
    db.table("shapes").create_index(["kernel", "variant", "device", "work"], unique=True)
    db.table("shapes").create_index(["updated"])
    db.table("runs").create(
        {"id": int, "session": int, "job": int, "shape": int}
        | dict.fromkeys(["arrival", "start", "end"], float)
        | dict.fromkeys(["kernel_seconds", "transfer_seconds", "build_seconds"], float)
        | {"moved_bytes": int, "predicted_seconds": float, "priority": int, "context": str},
        pk="id",
    )
    db.table("runs").create_index(["session", "job"], unique=True)
    db.table("links").create({"device": str, "copies": str}, pk="device")
    db.table("sketches").create(
        {"id": int, "kernel": str, "device": str, "work": str, "method": int, "sketch": str},
        pk="id",
    )
    db.table("sketches").create_index(["kernel", "device", "work"], unique=True)
    db.table("outcomes").create({"id": int, "kernel": str, "device": str, "outcome": str}, pk="id")
    db.table("outcomes").create_index(["kernel", "device"], unique=True)
    db.table("tunings").create(
        {"id": int} | dict.fromkeys(["kernel", "device", "work", "form", "trial"], str), pk="id"
    )
    db.table("tunings").create_index(["kernel", "device", "work", "form"], unique=True)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")


MIGRATIONS: list[Callable[[Database], None]] = [_create]
"""Step n takes a file from version n to n + 1. Append; never edit one that was released."""


def is_current(db: Database) -> bool:
    return _version(db) == len(MIGRATIONS)


def migrate(db: Database) -> None:
    """Apply the missing steps, inside the caller's write transaction."""
    for version in range(_version(db), len(MIGRATIONS)):
        MIGRATIONS[version](db)
        db.execute(f"PRAGMA user_version = {version + 1}")


def _version(db: Database) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise NewerHistoryError(
            f"its format is version {version} and this hetsched knows up to {len(MIGRATIONS)}. "
            "Upgrade hetsched, or set HETSCHED_HOME to another folder"
        )
    return version

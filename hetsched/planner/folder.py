"""A set-up's folder, in which the platform finds analyses, plans and their sources."""

import contextlib
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hetsched.broker import records
from hetsched.home import MAX_CACHED_FILES, prune
from hetsched.planner.messages import Recipe

if TYPE_CHECKING:
    from hetsched.opencl.driver import Driver

_KEPT_PLANS = 256
"""Of one program. Each start reads them all."""


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.host = path, path.parents[1]
        setup, *rest = records.unpack(records.read_checked(path / "setup"))
        assert isinstance(setup, records.Setup)
        self.setup = setup
        self.drivers = [record for record in rest if isinstance(record, records.Driver)]

    def may_open(self, position: int, opened: int) -> bool:
        """A card is not opened unless the program has been granted it."""
        return bool(self.drivers[position].cores or opened >> position & 1)

    def open(self, position: int) -> "Driver":
        from hetsched.opencl import discovery  # most programs need no compiler asked

        return discovery.open_drivers(self.drivers[position].id, self.host)[0]

    def findings(self, digest: str) -> list[records.Record]:
        return list(records.unpack(records.read_checked(self.path / "programs" / digest)))

    def keep(
        self, digest: str, facts: Sequence[records.Record], plans: Iterable[records.Record]
    ) -> None:
        """A plan replaces an earlier one with its id."""
        latest = {plan.id: plan for plan in plans if isinstance(plan, records.Plan)}
        data = records.pack(*facts, *list(latest.values())[-_KEPT_PLANS:])
        records.write_checked(self.path / "programs" / digest, data)

    def add_source(self, text: str, options: str) -> int:
        """Gives the number by which plans name it."""
        number = number_for(data := bytes(Recipe("build", options, (text,))))
        records.write_checked(self.path / "sources" / f"{number:016x}", data)
        return number

    def prune(self) -> None:
        """A capture is named after its process, which may have been killed."""
        for capture in (self.path / "captures").iterdir():
            if not Path("/proc", capture.name.partition("-")[0]).exists():
                capture.unlink(missing_ok=True)
        for part in (self.path / "programs", self.path / "sources", Path(self.setup.binaries)):
            with contextlib.suppress(OSError):
                prune(part, 4 * MAX_CACHED_FILES)  # some frameworks make a program for each kernel


def number_for(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8]) or 1

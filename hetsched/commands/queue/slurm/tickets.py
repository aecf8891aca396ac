"""A job's ticket: a folder that the node and the login nodes all see.

A node runs the command only if it can rename the ticket's offer, and the queue takes a job back
only if it can. One rename wins, so no job runs twice, whatever Slurm has been told or has lost.
The command's words are in the ticket too, which keeps them out of Slurm's records.
"""

import contextlib
import os
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

from hetsched.commands.job import INDEX_VARIABLE, JOB_VARIABLE
from hetsched.history.requests import Request

REFUSED = 125
"""The script's exit status if the offer is gone."""
_SCRIPT = f"""#!/bin/bash
command -p mv -- "$1/offer" "$1/taken" 2>/dev/null || exit {REFUSED}
echo > "$1/began"
trap 'echo > "$1/signalled"' TERM
trap : HUP INT USR1 USR2
(. "$1/command")
set -- "$1" $?
echo "$2" > "$1/ended"
exit "$2"
"""
"""It outlasts SIGTERM, or Slurm would kill the command before that has saved its work. It is for
bash, since other shells drop exported functions such as `module`."""


class Note(NamedTuple):
    """What the node has written down, for when Slurm has forgotten the job."""

    began: float
    ended: float
    status: int
    was_signalled: bool


class Ticket:
    def __init__(self, folder: Path) -> None:
        self.folder, self.script = folder, folder / "job.sh"

    def issue(self, id: int, request: Request) -> None:
        variables = request.variables | {JOB_VARIABLE: str(id)}
        if request.array_index is not None:
            variables[INDEX_VARIABLE] = str(request.array_index)
        lines = [
            f"cd -- {shlex.quote(request.folder)} || exit 126",
            f"umask {request.umask:04o}",
            *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
            f"exec -- {shlex.join(request.argv)}\n",
        ]
        self.folder.mkdir()
        self.script.write_text(_SCRIPT)
        (self.folder / "command").write_bytes(os.fsencode("\n".join(lines)))
        (self.folder / "offer").touch()

    def revoke(self) -> bool:
        """Whether no node has taken it, and so none ever will."""
        try:
            (self.folder / "offer").rename(self.folder / "void")
        except FileNotFoundError:
            return self.is_void
        return True

    @property
    def is_void(self) -> bool:
        return (self.folder / "void").exists()

    def began(self) -> float | None:
        with contextlib.suppress(OSError):
            return (self.folder / "began").stat().st_mtime
        return None

    def note(self) -> Note | None:
        with contextlib.suppress(OSError, ValueError):
            status, ended = int((path := self.folder / "ended").read_text()), path.stat().st_mtime
            return Note(self.began() or ended, ended, status, (self.folder / "signalled").exists())
        return None

    def destroy(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

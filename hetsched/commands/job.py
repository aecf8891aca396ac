"""A command as a job, from its submission to its exit status."""

import secrets
import shlex
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hetsched import titles
from hetsched.broker import processes
from hetsched.commands import blame
from hetsched.commands.identity import Command
from hetsched.core.jobs import Job
from hetsched.core.values import Demand, Option
from hetsched.textfile import printable

if TYPE_CHECKING:  # the history takes long to import, and `run --per-launch` needs none
    from hetsched.history.outcomes import Outcome


_TITLE_CHARACTERS = 200


def title_of(argv: Sequence[str], prefix: str = "") -> str:
    """What tells a job from the program's other runs."""
    words = [Path(argv[0]).name, *argv[1:]]
    return printable(prefix + shlex.join(words)).replace("\n", " ")[:_TITLE_CHARACTERS]


class CommandJob(Job):
    fill = False
    """Whether placeholders in its arguments are filled in."""

    def __init__(
        self, command: Command, priority: int = 0, memory: int = 0, log: Path | None = None
    ) -> None:
        super().__init__(0, priority)
        self.command, self.memory, self.log = command, memory, log
        self.label = ""
        """What tells it from the program's other runs, apart from its text."""
        self.text = title_of(command.argv)
        self.token = secrets.token_hex(8)
        self.allowed: list[str] = []
        self.outcomes: dict[str, Outcome] = {}
        """By device id."""
        self.process: subprocess.Popen[bytes] | None = None
        self.arrival = self.seconds = 0.0
        self.device = self.reason = self.error = ""
        self.status: int | None = None
        """Negative for a signal."""
        self.launches_by_device: dict[str, int] | None = None
        self.notes: list[str] = []

    @property
    def title(self) -> str:  # type: ignore[override]
        """For the daemon and the history, which get no argument's text."""
        return titles.public(f"{self.label}{printable(self.command.name)[:100]}", self.text)

    @property
    def launches(self) -> int | None:
        """None if they could not be counted."""
        return None if self.launches_by_device is None else sum(self.launches_by_device.values())

    @property
    def outputs(self) -> set[int]:
        """The positions of the arguments that name files which the program is known to write."""
        return {at for outcome in self.outcomes.values() for at in outcome.outputs}

    def left_out(self) -> dict[str, str]:
        """The devices to keep off, with the reasons. None are, if that would leave none."""
        avoided = blame.avoided(self.outcomes, self.command.exactly(self.outputs))
        return avoided if set(self.allowed) - avoided.keys() else {}

    def demand(self) -> Demand:
        left_out = self.left_out()
        return Demand(self.work, tuple(Option(id) for id in self.allowed if id not in left_out))

    def send_signal(self, number: int) -> None:
        """A signal that ends a program goes to all of its processes, and any other to the first."""
        assert self.process is not None
        if number in (signal.SIGUSR1, signal.SIGUSR2) and not self.log:
            self.process.send_signal(number)
        elif number:
            processes.signal_tree(self.process.pid, self.token, number)

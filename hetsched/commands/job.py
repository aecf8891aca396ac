"""A command as a job, from its request to its exit status."""

import contextlib
import functools
import os
import re
import secrets
import shlex
from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Mapping
from pathlib import Path
from typing import NamedTuple

from hetsched import titles
from hetsched.broker.protocol import PlaceSpec, named_kernel
from hetsched.commands.identity import Command
from hetsched.commands.knowledge import Knowledge
from hetsched.commands.watch import OPENCL
from hetsched.core.values import Option, Work
from hetsched.errors import HetschedError
from hetsched.history.outcomes import Usage
from hetsched.history.requests import Request
from hetsched.opencl import visibility
from hetsched.textfile import printable

JOB_VARIABLE, INDEX_VARIABLE = "HETSCHED_JOB", "HETSCHED_INDEX"
_TITLE_CHARACTERS = 200
_OF_THE_LOGIN = re.compile(
    r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|DISPLAY|XAUTHORITY|STY|INVOCATION_ID|JOURNAL_STREAM|.*_PID"
    r"|(SSH|TERM|TMUX|WINDOW|XDG_SESSION|DBUS|VSCODE|SLURM|HETSCHED).*"
)
"""Variables that differ from login to login. Any other may decide whether a program uses a card."""

Submitter = Callable[[], tuple[Mapping[str, str], Collection[int]]]
"""Gives the variables and the cores of the process that asked for a job."""


class Alternatives(NamedTuple):
    options: tuple[Option, ...]
    left_out: dict[str, str]
    """By device: why it is in none of them."""
    is_pinned: bool
    """Its cores are known, so it is kept to them. Otherwise it may run on all."""


def this_process() -> tuple[Mapping[str, str], Collection[int]]:
    return os.environ, os.sched_getaffinity(0)


def assignments(variables: Mapping[str, str]) -> str:
    return "".join(f"{name}={shlex.quote(value)} " for name, value in variables.items())


def text_of(request: Request, label: str) -> str:
    """What tells a job from the program's other runs."""
    words = [Path(request.argv[0]).name, *request.argv[1:]] if request.argv else []
    text = (label + assignments(request.variables) + shlex.join(words))[:_TITLE_CHARACTERS]
    return printable(text).replace("\n", " ")[:_TITLE_CHARACTERS]


class CommandJob:
    """Making one is cheap. Its program and its files are read when it is first asked about."""

    label = ""
    """What tells it from the program's other runs, apart from its text."""
    work: Work
    known: Knowledge
    alternatives: Alternatives
    """These three are set when it asks for a place."""
    option: Option | None = None
    place: PlaceSpec | None = None
    device = reason = error = ""
    arrival = started = predicted = 0.0
    status: int | None = None
    """Negative for a signal."""
    usage: Usage | None = None
    launches_by_device: dict[str, int] | None = None

    def __init__(self, id: int, request: Request, submitter: Submitter = this_process) -> None:
        self.id, self.request, self._submitter = id, request, submitter

    @property
    def urgency(self) -> tuple[int, float, int]:
        return self.request.urgency(self.id)

    @functools.cached_property
    def token(self) -> str:
        return secrets.token_hex(8)

    @property
    def cores(self) -> Collection[int]:
        return self._submitter()[1]

    @functools.cached_property
    def environment(self) -> Mapping[str, str]:
        own, index = {JOB_VARIABLE: str(self.id)}, self.request.array_index
        own |= {} if index is None else {INDEX_VARIABLE: str(index)}
        return ChainMap(self.request.variables | own, self._submitter()[0])  # type: ignore[arg-type]

    @functools.cached_property
    def command(self) -> Command:
        request = self.request
        folder = Path(request.folder)
        return Command(request.argv, request.size, self.environment, folder, request.slurm)

    @functools.cached_property
    def _variables(self) -> str:
        found = (pair for pair in self.environment.items() if pair[0] not in visibility.VARIABLES)
        return named_kernel(repr(sorted(p for p in found if not _OF_THE_LOGIN.fullmatch(p[0]))))

    @functools.cached_property
    def kind(self) -> Hashable:
        """Equal for jobs that are declared to want about the same hardware."""
        request, cards = self.request, None
        with contextlib.suppress(HetschedError):  # it is refused when it asks
            cards = visibility.settings(ChainMap(request.variables, self._submitter()[0]))  # type: ignore[arg-type]
        declared = request.devices, request.gpus, request.cpus, request.share
        return request.per_launch or (*declared, request.memory.bit_length(), repr(cards))

    def read_again(self) -> None:
        """Its program and its files may have changed while it waited."""
        self.__dict__.pop("command", None)

    def exactly(self, outputs: Collection[int]) -> list[str]:
        """What is equal for runs of the very same command, and then for those of one index too."""
        command = self.command.exactly(outputs, self._variables)
        index = self.request.array_index
        return [command] if index is None else [command, f"{command} {index}"]

    @property
    def text(self) -> str:
        return text_of(self.request, self.label)

    @property
    def title(self) -> str:
        """For the daemon and the history, which get no argument's text."""
        return titles.public(
            printable(self.label)[:100] + printable(self.command.name)[:100], self.text
        )

    @property
    def seconds(self) -> float:
        return self.usage.seconds if self.usage else 0.0

    @property
    def calls_opencl(self) -> bool:
        return self.usage is not None and OPENCL in self.usage.interfaces

    @property
    def launches(self) -> int | None:
        """None if they could not be counted."""
        return None if self.launches_by_device is None else sum(self.launches_by_device.values())

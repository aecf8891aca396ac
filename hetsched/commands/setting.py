"""Starting a program with a given environment and cores, as a shell would."""

import array
import contextlib
import errno
import functools
import os
import re
import shutil
import signal
import subprocess
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import msgspec

from hetsched.broker.protocol import LeftOut, from_bytes
from hetsched.broker.records import MAX_DEVICES
from hetsched.commands import tripwires
from hetsched.commands.watch import OPENCL
from hetsched.errors import CommandError
from hetsched.history.requests import Request
from hetsched.opencl.cards import Card
from hetsched.opencl.libraries import LAYER

DEVICE_TYPES = {"cpu": 2, "gpu": 4, "accelerator": 8}
VARIABLES = {
    name: f"HETSCHED_{name.upper()}"
    for name in ("device", "platform", "id", "kind", "cores", "threads")
}
"""By the placeholder that stands for each under `--fill`."""
_NAMES = "|".join(VARIABLES)
_PLACEHOLDER = re.compile(rf"\{{\{{({_NAMES})\}}\}}|(?<!\$)\{{({_NAMES})\}}")
"""`{{id}}` is a literal `{id}`, and `${id}` is a shell's own."""
_COUNTED_BYTES = 2 * 8 * MAX_DEVICES
_LOADER_WITHOUT_LAYERS = 1
_T = TypeVar("_T")


class Setting(NamedTuple):
    """Plain values, so that another process can be told to start the program."""

    environment: dict[str, str]
    placeholders: dict[str, str]
    cores: list[int]
    counts: str
    """The file in which launches are counted, by native/layer.c or by the platform's account.c."""
    devices: list[str]
    """Empty if launches are not counted."""
    cards: list[Card] = []  # noqa: RUF012 (it is never changed)
    shares: bool = False

    def start(
        self,
        request: Request,
        output: int | None,
        inherited: int | None = None,
        prepare: Callable[[], None] | None = None,
    ) -> "subprocess.Popen[bytes]":
        """With an `output` the program is detached from the terminal; without, it has our stdio.

        It gets the descriptor `inherited` too. `prepare` is called in its process, and so is only
        for a caller without threads.
        """
        words = _filled(request.argv, self.placeholders) if request.fill else request.argv
        passed, is_detached = [] if inherited is None else [inherited], output is not None
        for descriptor in () if is_detached else passed:
            os.set_inheritable(descriptor, True)
        # A child inherits the affinity of the thread that starts it.
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self.cores)
        try:
            spawn: Callable[[list[str]], Any] = functools.partial(
                subprocess.Popen,
                env=self.environment | {VARIABLES[k]: v for k, v in self.placeholders.items()},
                stdin=subprocess.DEVNULL if is_detached else None,
                stdout=output,
                stderr=output,
                close_fds=is_detached,
                pass_fds=passed if is_detached else (),
                process_group=0 if is_detached else None,
                preexec_fn=prepare,
            )
            return cast("subprocess.Popen[bytes]", _as_a_shell_would(spawn, words))
        finally:
            os.sched_setaffinity(0, allowed)

    def launches(self) -> dict[str, int] | None:
        """The kernels that it has launched, by device. None if they are not counted."""
        numbers = self._numbers()
        if not self.devices or not numbers or numbers[1:] == [_LOADER_WITHOUT_LAYERS]:
            return None
        return {id: count for id, count in zip(self.devices, numbers, strict=False) if count}

    def interfaces(self) -> set[str]:
        """Those that it has left traces of. Without the layer, any program may have used OpenCL."""
        calls_opencl = any(self._numbers()) or not LAYER.exists()
        return tripwires.tripped(Path(self.counts).parent) | ({OPENCL} if calls_opencl else set())

    def notes(self) -> list[str]:
        """After a run on the platform: what was split, and why any device was left out."""
        pieces = zip(self.devices, self._numbers()[MAX_DEVICES:], strict=False)
        notes = [f"{id} ran pieces of {count:,} split launches" for id, count in pieces if count]
        kernels: dict[tuple[int, str], dict[str, None]] = {}
        for line in self._counted()[_COUNTED_BYTES:].splitlines():
            entry = msgspec.json.decode(line, type=LeftOut)
            names = kernels.setdefault((entry.device, from_bytes(entry.why)), {})
            names[from_bytes(entry.name) or "a program"] = None
        for (device, why), names in kernels.items():
            some = textwrap.shorten(", ".join(names), 200, placeholder=" and others")
            notes.append(f"{self.devices[device]} was left out for {some}, since {why}")
        return notes

    def _numbers(self) -> list[int]:
        return list(array.array("Q", self._counted()[:_COUNTED_BYTES]))

    def _counted(self) -> bytes:
        with contextlib.suppress(OSError):  # the program may have cleared its scratch space
            return Path(self.counts).read_bytes()
        return b""


def replace_this_process(argv: Sequence[str], fill: bool) -> NoReturn:
    """For a command inside another's grant, which has confined this process already."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores them
    values = {name: os.environ.get(variable, "") for name, variable in VARIABLES.items()}
    words = _filled(argv, values) if fill else list(argv)
    _as_a_shell_would(lambda words: os.execvp(words[0], words), words)


def _as_a_shell_would(start: Callable[[list[str]], _T], words: list[str]) -> _T:
    """A text file without a `#!` line is a script for `sh`."""
    try:
        try:
            return start(words)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            with Path(script := shutil.which(words[0]) or words[0]).open("rb") as file:
                if 0 in file.readline(80):
                    raise
            return start(["/bin/sh", "--", script, *words[1:]])
    except OSError as error:
        raise CommandError(f"Cannot run {words[0]}: {error.strerror}.", 126) from None


def _filled(argv: Sequence[str], values: dict[str, str]) -> list[str]:
    def fill(match: re.Match[str]) -> str:
        return f"{{{match[1]}}}" if match[1] else values[match[2]]

    return [_PLACEHOLDER.sub(fill, word) for word in argv]

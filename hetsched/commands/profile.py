"""One run of a command on the platform: where its time went, and its launches with their data."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from hetsched.broker import protocol
from hetsched.commands import options
from hetsched.commands.foreground import Foreground, ForegroundJob
from hetsched.errors import CommandError, UsageError, VariantError
from hetsched.kernel.info import KernelInfo, ProgramInfo
from hetsched.planner.analysis import Analysed, analyse
from hetsched.planner.captures import Capture, read_header
from hetsched.planner.folder import Folder
from hetsched.planner.messages import Recipe


@dataclass
class Launches:
    """Of one kernel, with one set of sizes."""

    name: str
    global_size: tuple[int, ...]
    count: float = 0.0
    seconds: float = 0.0
    devices: dict[str, float] = field(default_factory=dict)
    """The seconds on each."""
    captures: list[Path] = field(default_factory=list)


class Captured:
    """A launch of a kernel that hetsched can read. Raises `VariantError` for any other."""

    def __init__(self, profile: "Profile", path: Path) -> None:
        self.path, self.launch = path, read_header(path)
        self.analysed = profile.analysed(self.launch)
        program = self.analysed.info
        if program is None or program.errors or self.launch.kernel not in program.kernels:
            why = "is linked from parts" if self.analysed.recipe.inputs else "cannot be read"
            raise VariantError(f"The program of {self.launch.kernel} {why}.")
        self.program: ProgramInfo = program
        self.info: KernelInfo = program.kernels[self.launch.kernel]


class Profile:
    def __init__(self, setup: Path, captures: Path, seconds: float) -> None:
        self.folder, self.seconds = Folder(setup), seconds
        self._analyse = functools.cache(functools.partial(analyse, self.folder))
        found: dict[str, Launches] = {}
        for path in sorted(captures.glob("*.runs")):
            for line in path.read_bytes().splitlines():
                for run in msgspec.json.decode(line, type=protocol.Ran).runs:
                    if not run.is_probe:
                        new = Launches(run.name, run.global_size)
                        self._add(found.setdefault(f"{path.stem}-{run.shape}", new), run)
        for path in sorted(captures.glob("*.before")):
            if launches := found.get(path.stem.rpartition("-")[0]):
                launches.captures.append(path)
        self.launches = sorted(found.values(), key=lambda launches: -launches.seconds)
        """The costliest first."""
        self.kernel_seconds = sum(launches.seconds for launches in self.launches)

    def analysed(self, launch: Capture) -> Analysed:
        return self._analyse(launch.digest, Recipe.of(launch.recipe), -1)

    def first_capture(self, launches: Launches) -> Captured:
        if not launches.captures:
            raise VariantError(f"The data of {launches.name} was too large to keep.")
        return Captured(self, launches.captures[0])

    def _add(self, launches: Launches, run: protocol.Launched) -> None:
        launches.count += run.count * run.share_ppm / 10**6
        launches.seconds += run.seconds
        id = self.folder.drivers[run.device].id
        launches.devices[id] = launches.devices.get(id, 0.0) + run.seconds


@contextlib.contextmanager
def capture_folder() -> Iterator[Path]:
    """Only its owner can enter it, and it is deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="hetsched-captures-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def profiled(argv: Sequence[str], selection: str | None, pretend: str | None) -> Iterator[Profile]:
    """The command's output goes to standard error, which leaves standard output to the findings."""
    given = {"devices": selection, "pretend": pretend, "per_launch": True}
    job = ForegroundJob(1, options.applied(options.blank(list(argv)), given))
    with capture_folder() as captures:
        settings = {"CAPTURE": str(captures), "SPLIT": "0"}
        with Foreground(job.command.name, settings) as starter:
            starter.callback(os.close, own := os.dup(sys.stdout.fileno()))
            starter.callback(os.dup2, own, sys.stdout.fileno())
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
            list(starter.run([job]))
        if job.status:
            why = job.error or f"{job.command.name} ended with the status {job.status}."
            raise CommandError(f"{why} It must succeed to be examined.", 1)
        if not (
            profile := Profile(starter.admission.platform.folder, captures, job.seconds)
        ).launches:
            raise UsageError(
                f"{job.command.name} launched no OpenCL kernel. If it wants a GPU and this "
                "machine has none, add --pretend gpu."
            )
        yield profile

"""Where a user's queue lives, and how its processes find each other."""

import contextlib
import fcntl
import os
import re
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from hetsched.broker.processes import GRANT_VARIABLE, MARK_VARIABLE, start_tick
from hetsched.child import module_command
from hetsched.commands.job import INDEX_VARIABLE, JOB_VARIABLE
from hetsched.commands.setting import VARIABLES
from hetsched.environment import unconfined
from hetsched.errors import UsageError
from hetsched.history.jobs import Entry, JobStore
from hetsched.opencl import visibility

_READ_ALLOCATION = "HETSCHED_ALLOCATION"
_ENDING_SECONDS = 5.0
_OF_A_JOB = (GRANT_VARIABLE, MARK_VARIABLE, JOB_VARIABLE, INDEX_VARIABLE, *VARIABLES.values())


def own_variables() -> dict[str, str]:
    """This process's, without what it has as a job itself."""
    return {name: value for name, value in unconfined().items() if name not in _OF_A_JOB}


class QueueFiles:
    """Each Slurm allocation has its own queue, since only its processes can reach its cards."""

    is_slurm = False
    """Its jobs are handed to Slurm."""
    runner_module = "runner"

    def __init__(self, host_folder: Path) -> None:
        self.host_folder = host_folder
        variables: Mapping[str, str] = {} if self.is_slurm else os.environ
        self._allocation = variables.get(visibility.ALLOCATION, "")
        named = variables.get(_READ_ALLOCATION) or self._allocation
        self._is_outside = named != self._allocation
        name = "queue-slurm-" + re.sub(r"\W", "_", named)[:40] if named else "queue"
        self.folder = folder = host_folder / name
        self.store = JobStore(folder / "jobs.sqlite", after_upgrade=self._end_runner)
        self.forecast, self.runner_log = folder / "forecast.json", folder / "runner.log"
        self.logs, self.scratch, self.bell = folder / "logs", folder / "scratch", folder / "bell"
        self.machine, self.forkers = folder / "machine.json", folder / "forkers"
        self._lock = folder / "lock"

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"Cannot use {self.folder}: {error.strerror}. Make room there, or set "
                "HETSCHED_HOME to a folder that you can write."
            ) from None

    def prepare(self) -> None:
        """Make the folder, which only this user can enter."""
        with self.writing():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if self.folder.stat().st_uid != os.getuid():
                raise PermissionError(1, "it belongs to another user")
            self.folder.chmod(0o700)
            for folder in (self.logs, self.scratch, self.forkers):
                folder.mkdir(0o700, exist_ok=True)
            self.store.path.touch(0o600)

    def log(self, id: int, attempt: int) -> Path:
        return self.logs / self.log_name(id, attempt)

    @staticmethod
    def log_name(id: int, attempt: int) -> str:
        return f"{id}.log" if attempt == 1 else f"{id}.{attempt}.log"

    def take_lock(self) -> int | None:
        """The runner's. None if another process has it."""
        with self.writing():
            lock = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            self.lock(lock)
        except BlockingIOError:
            os.close(lock)
            return None
        return lock

    def lock(self, descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def called_off(self, entries: Sequence[Entry]) -> contextlib.AbstractContextManager[None]:
        """For a change to those that wait. Here the change itself voids an order to start one."""
        return contextlib.nullcontext()

    def open_bell(self) -> int:
        self.bell.unlink(missing_ok=True)
        os.mkfifo(self.bell, 0o600)
        return os.open(self.bell, os.O_RDWR)

    def _end_runner(self) -> None:
        """An earlier hetsched's cannot read what this one writes. Its jobs go on."""
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            runner = psutil.Process(int(self._lock.read_text()))
            if runner.pid != os.getpid() and re.search(
                r"hetsched\b.*runner", " ".join(runner.cmdline())
            ):
                runner.kill()
                give_up = time.monotonic() + _ENDING_SECONDS
                while (lock := self.take_lock()) is None and time.monotonic() < give_up:
                    time.sleep(0.01)
                if lock is not None:
                    os.close(lock)

    def has_runner(self) -> bool:
        """Slurm's may be on another login node, which cannot be seen from here."""
        return self.is_slurm or tell(self.bell, b"")

    def ring(self) -> None:
        """Tell the runner, if there is one, that the queue has changed."""
        tell(self.bell, b".")

    def wake_runner(self) -> None:
        """Start one if need be. It is handed the lock, so that no second is started meanwhile."""
        if (lock := self.take_lock()) is None:
            return self.ring()
        try:
            with self.writing():
                self.machine.unlink(missing_ok=True)
                self.start_service(self.runner_module, [str(lock), str(self.host_folder)], lock)
        finally:
            os.close(lock)

    def start_service(self, module: str, args: Sequence[str], descriptor: int) -> None:
        """It serves every job, so it sees every card, unless those are an allocation's."""
        if self._is_outside:
            raise UsageError(
                f"Its jobs run only inside their allocation. Unset {_READ_ALLOCATION}."
            )
        hidden = () if self._allocation else visibility.VARIABLES
        environment = {name: value for name, value in own_variables().items() if name not in hidden}
        with self.runner_log.open("ab") as log:
            subprocess.Popen(
                module_command(f"{__package__}.{module}", *args),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=environment | {"HETSCHED_HOME": str(self.host_folder.parent)},
                pass_fds=[descriptor],
                start_new_session=True,
            )


def tell(fifo: Path, data: bytes) -> bool:
    """Whether anybody has it open for reading, and it had room."""
    with contextlib.suppress(OSError):
        descriptor = os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
        try:
            return os.write(descriptor, data) == len(data)
        finally:
            os.close(descriptor)
    return False


def process_mark(pid: int) -> str:
    """Unlike a process id, this is never used again. Empty if the process has ended."""
    return "" if (tick := start_tick(pid)) is None else f"{boot_id()} {pid} {tick}"


def living_pid(mark: str) -> int | None:
    words = mark.split()
    pid = int(words[1]) if len(words) == 3 and words[1].isdecimal() else None
    return pid if pid and process_mark(pid) == mark else None


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()

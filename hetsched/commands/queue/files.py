"""Where a user's queue lives, and how its processes find each other."""

import contextlib
import fcntl
import os
import subprocess
from pathlib import Path

from hetsched.broker.processes import start_tick
from hetsched.child import module_command
from hetsched.environment import unconfined
from hetsched.errors import UsageError
from hetsched.history.jobs import JobStore


class QueueFiles:
    def __init__(self, host_folder: Path) -> None:
        self.host_folder = host_folder
        self.folder = folder = host_folder / "queue"
        self.store = JobStore(folder / "jobs.sqlite")
        self.forecast, self.runner_log = folder / "forecast.json", folder / "runner.log"
        self.logs, self.scratch, self.bell = folder / "logs", folder / "scratch", folder / "bell"
        self._lock = folder / "lock"

    def prepare(self) -> None:
        """Make the folder, which only this user can enter."""
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if self.folder.stat().st_uid != os.getuid():
                raise PermissionError(1, "it belongs to another user")
            self.folder.chmod(0o700)
            self.logs.mkdir(0o700, exist_ok=True)
            self.store.path.touch(0o600)
        except OSError as error:
            raise UsageError(
                f"Cannot use {self.folder}: {error.strerror}. Set HETSCHED_HOME to a folder of "
                "your own."
            ) from None

    def log(self, id: int, attempt: int) -> Path:
        return self.logs / self.log_name(id, attempt)

    @staticmethod
    def log_name(id: int, attempt: int) -> str:
        return f"{id}.log" if attempt == 1 else f"{id}.{attempt}.log"

    def take_lock(self) -> int | None:
        """The runner's. None if another process has it."""
        lock = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            return None
        return lock

    def ring(self) -> None:
        """Tell the runner, if there is one, that the queue has changed."""
        with contextlib.suppress(OSError):
            bell = os.open(self.bell, os.O_WRONLY | os.O_NONBLOCK)
            with os.fdopen(bell, "wb", 0) as pipe:
                pipe.write(b".")

    def wake_runner(self) -> None:
        """Start one if need be. It is handed the lock, so that no second is started meanwhile."""
        if (lock := self.take_lock()) is None:
            return self.ring()
        command = module_command("hetsched.commands.queue.runner", str(lock))
        environment = unconfined() | {"HETSCHED_HOME": str(self.host_folder.parent)}
        with self.runner_log.open("ab") as log:
            subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=environment,
                pass_fds=[lock],
                start_new_session=True,
            )
        os.close(lock)


def process_mark(pid: int) -> str:
    """Unlike a process id, this is never used again. Empty if the process has ended."""
    return "" if (tick := start_tick(pid)) is None else f"{boot_id()} {pid} {tick}"


def living_pid(mark: str) -> int | None:
    pid = int(mark.split()[1])
    return pid if process_mark(pid) == mark else None


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()

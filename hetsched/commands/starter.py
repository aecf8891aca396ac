"""Starting commands, passing signals to them, and hearing of their ends."""

import contextlib
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from queue import SimpleQueue
from time import perf_counter

from hetsched.commands.job import CommandJob
from hetsched.commands.setting import Setting
from hetsched.errors import CommandError


class Starter(contextlib.ExitStack):
    folder: Path
    """The platform's set-up, if its programs are on the platform."""

    def __init__(self) -> None:
        super().__init__()
        self._events: SimpleQueue[CommandJob | None] = SimpleQueue()
        """Jobs that have ended, and None for any other news."""
        self._jobs: list[CommandJob] = []
        self._stopping = False
        self._missed: list[int] | None = None
        """Signals that came while a program was being started."""

    def run(self, jobs: Sequence[CommandJob]) -> Iterator[CommandJob]:
        """Give each job as it ends. Call from the main thread."""
        raise NotImplementedError

    def forward(self, number: int, stop: bool = True) -> bool:
        """Pass a signal to the programs that are running. Say whether there was any."""
        self._stopping |= stop
        self._events.put(None)
        if self._missed is not None:
            self._missed.append(number)
        running = [job for job in self._jobs if job.process is not None and job.status is None]
        for job in running:
            job.send_signal(number)
        return bool(running)

    def _start_program(self, job: CommandJob, setting_in: Callable[[Path], Setting]) -> None:
        resources = contextlib.ExitStack()
        began = perf_counter()
        try:
            scratch = resources.enter_context(tempfile.TemporaryDirectory(prefix="hetsched-run-"))
            setting = setting_in(Path(scratch))
            log = resources.enter_context(job.log.open("wb")) if job.log else None
            missed = self._missed = []
            try:
                job.process = process = setting.start(job.command.argv, job.fill, log)
            finally:
                self._missed = None
            for number in missed:
                job.send_signal(number)
        except (CommandError, OSError) as error:
            resources.close()
            job.status, job.error = 126, str(error)
            return self._events.put(job)

        def wait() -> None:
            with resources:
                job.status = process.wait()
                job.seconds = perf_counter() - began
                with contextlib.suppress(OSError):
                    job.launches_by_device, job.notes = setting.launches(), setting.notes()
            self._events.put(job)

        threading.Thread(target=wait, daemon=True).start()

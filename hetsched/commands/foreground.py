"""Running commands as this process's own children, for `run` and `batch`."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from queue import Empty, SimpleQueue

from hetsched.broker import processes
from hetsched.broker.address import Address
from hetsched.commands.admission import Admission
from hetsched.commands.job import CommandJob
from hetsched.commands.membership import Membership
from hetsched.commands.output import Output
from hetsched.commands.queue.files import QueueFiles
from hetsched.commands.setting import Setting
from hetsched.commands.watch import Watch
from hetsched.daemon import control
from hetsched.errors import DaemonError, HetschedError, HetschedWarning
from hetsched.history.jobs import RUNNING

_LONGEST_WAIT_SECONDS = 1.0
_DECLARING_SECONDS = 10.0
"""For a runner to start, on a busy machine."""
_DRAINING_SECONDS = 2.0
"""For the rest of a job's output. A process that it has left behind may never close the pipe."""


class ForegroundJob(CommandJob):
    log: Path | None = None
    """Without one, it has our stdio."""
    process: "subprocess.Popen[bytes] | None" = None
    notes: Sequence[str] = ()
    lingers = False
    """It has left processes behind, which keep its place."""
    invocation = ""
    """Its id in the journal."""
    began = 0.0
    offered: Sequence[str] = ()
    """The devices that it could have used."""

    @property
    def title(self) -> str:
        return f"{self.invocation} {super().title}".lstrip()

    def send_signal(self, number: int) -> None:
        """A signal that ends a program goes to all of its processes, and any other to the first."""
        assert self.process is not None
        if number in (signal.SIGUSR1, signal.SIGUSR2) and not self.log:
            os.kill(self.process.pid, number)
        elif number:
            processes.signal_all(processes.heirs_of(self.token, self.process.pid), number)


class Foreground(contextlib.ExitStack):
    """Joins the daemon, starting it if need be."""

    def __init__(self, name: str, platform_settings: Mapping[str, str] | None = None) -> None:
        """`platform_settings` are further variables of the platform's, without their prefix."""
        super().__init__()
        self._events: SimpleQueue[ForegroundJob | None] = SimpleQueue()
        """Jobs that have ended, and None for any other news."""
        self.member = Membership(name)
        self.callback(self.member.link.close)
        if self.member.has_started_daemon:
            _let_the_queue_declare(self.member.address)
        self.admission = Admission(
            self.member,
            lambda: self._events.put(None),
            self._launch,
            self._refuse,
            platform_settings,
        )
        self.callback(self.admission.close)
        self._stopping = False
        self._missed: list[int] | None = None
        """Signals that came while a program was being started."""

    def run(self, jobs: Sequence[ForegroundJob]) -> Iterator[ForegroundJob]:
        """Give each job as it ends. Call from the main thread."""
        admission, left, told = self.admission, len(jobs), set[str]()
        admission.add(list(jobs))
        while left and (admission.running or not self._stopping):
            patience = _LONGEST_WAIT_SECONDS if self._stopping else admission.step()
            if self._stopping and not admission.running and self._events.empty():
                return
            try:
                job = self._events.get(timeout=max(min(patience, _LONGEST_WAIT_SECONDS), 0))
            except Empty:
                admission.look_again()
                with contextlib.suppress(DaemonError):  # the jobs can go on without it
                    self._tell_of_bars(told)
                continue
            if job is not None:
                if job in admission.running:
                    admission.conclude(job, self._stopping, job.lingers)
                left -= 1
                yield job

    def forward(self, number: int, stop: bool = True) -> None:
        """Pass a signal to the programs that are running."""
        self._stopping |= stop
        self._events.put(None)
        if self._missed is not None:
            self._missed.append(number)
        for job in list(self.admission.running):
            if isinstance(job, ForegroundJob) and job.process is not None and job.status is None:
                with contextlib.suppress(ProcessLookupError):
                    job.send_signal(number)

    def _tell_of_bars(self, told: set[str]) -> None:
        """Nothing else would say why a free machine starts no job."""
        if self.admission.asking and not self.admission.running:
            wanted = {o.device for job in self.admission.asking for o in job.alternatives.options}
            for device in (control.status(self.member.address) or {}).get("devices", ()):
                if device["id"] in wanted - told and (why := device.get("barred")):
                    told.add(device["id"])
                    warnings.warn(f"Waiting for {device['id']}: {why}.", HetschedWarning, 1)

    def _refuse(self, job: CommandJob, error: Exception) -> None:
        assert isinstance(job, ForegroundJob)
        job.status, job.error = getattr(error, "status", 126 if job.device else 2), str(error)
        self._events.put(job)

    def _launch(self, job: CommandJob, setting_in: Callable[[Path], Setting]) -> None:
        assert isinstance(job, ForegroundJob)
        missed = self._missed = []  # before the check, so that no signal falls between the two
        if self._stopping:
            return self.admission.remove(job)
        with contextlib.ExitStack() as resources:
            scratch = resources.enter_context(tempfile.TemporaryDirectory(prefix="hetsched-run-"))
            setting, output = setting_in(Path(scratch)), Output(job.log) if job.log else None
            # The program inherits it, so its grant lasts even if this process is killed.
            with processes.hold(job.token) as held:
                try:
                    job.began = time.monotonic()
                    job.process = setting.start(
                        job.request, output.inlet if output else None, held.fileno()
                    )
                finally:
                    self._missed = None
                    if output:
                        output.start()
            for number in missed:
                job.send_signal(number)
            arguments = job, setting, output, resources.pop_all()
        threading.Thread(target=self._wait, args=arguments, daemon=True).start()

    def _wait(
        self,
        job: ForegroundJob,
        setting: Setting,
        output: Output | None,
        resources: contextlib.ExitStack,
    ) -> None:
        assert job.process is not None
        watch = Watch(job.process.pid, False, setting.cards, setting.shares)
        has_ended = threading.Event()

        def look() -> None:
            while not has_ended.wait(watch.look()):
                pass

        if not job.request.per_launch:
            threading.Thread(target=look, daemon=True).start()
        with resources:
            _, status, used = os.wait4(job.process.pid, 0)
            seconds = time.monotonic() - job.began
            has_ended.set()
            job.status = job.process.returncode = os.waitstatus_to_exitcode(status)
            job.usage = watch.usage(seconds, used.ru_utime + used.ru_stime, setting.interfaces())
            job.launches_by_device, job.notes = setting.launches(), setting.notes()
            if job.request.per_launch:
                counts, job.offered = job.launches_by_device or {}, setting.devices
                job.device = ",".join(counts)
                job.reason = ", ".join(f"{id} ({n:,})" for id, n in counts.items()) or "any device"
            else:
                job.offered = [option.device for option in job.alternatives.options]
                if job.calls_opencl:
                    left_out = job.alternatives.left_out.items()
                    job.notes = [f"{id} was left out: {why}" for id, why in left_out]
                job.lingers = bool(processes.in_use([job.token]))
            while output and not output.finish(_DRAINING_SECONDS):
                if self._stopping or not output.is_stalled:
                    break
        self._events.put(job)


def _let_the_queue_declare(address: Address) -> None:
    """A new daemon does not know which devices the queue's running jobs have."""
    with contextlib.suppress(HetschedError):
        files, give_up = QueueFiles(address.host_folder), time.monotonic() + _DECLARING_SECONDS
        while time.monotonic() < give_up and any(
            not entry.request.per_launch for entry in files.store.entries(states=[RUNNING])
        ):
            files.wake_runner()
            if any(user["running"] for user in (control.status(address) or {}).get("users", ())):
                return
            time.sleep(0.05)

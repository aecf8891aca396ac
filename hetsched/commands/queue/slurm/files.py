"""Where a cluster's queue lives. Unlike a machine's, it is one for all login nodes."""

import contextlib
import fcntl
import hashlib
import os
import re
import struct
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from hetsched.commands.queue.files import QueueFiles
from hetsched.commands.queue.slurm import client
from hetsched.commands.queue.slurm.tickets import Ticket
from hetsched.errors import HetschedWarning, UsageError
from hetsched.history.jobs import RUNNING, WAITING, Entry
from hetsched.home import SLURM_FOLDER, FileCache

_LOCAL_LOCKS = re.compile(r"nolock|local_lock=(all|posix)|localflock|noflock")
"""Options of NFS and Lustre."""
_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_RETRY_SECONDS = 5.0


class SlurmFiles(QueueFiles):
    is_slurm = True
    runner_module = "slurm.runner"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.tag = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:4]
        """In its jobs' names. It tells them from those of the user's other queues."""

    def prepare(self) -> None:
        real = self.folder.resolve()
        mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
        options = max(reversed(mounts), key=lambda m: len(m.mountpoint)).opts if mounts else ""
        if found := next(filter(_LOCAL_LOCKS.fullmatch, options.split(",")), None):
            raise UsageError(
                f"{self.folder} is mounted with {found}, so two login nodes could damage the "
                "queue. Set HETSCHED_HOME to a shared folder whose locks hold for all machines."
            )
        super().prepare()

    def lock(self, descriptor: int, waits: bool = False) -> None:
        """GPFS keeps `flock` to one machine, and this kind of lock to none."""
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW if waits else fcntl.F_OFD_SETLK, _WHOLE_FILE)

    @contextlib.contextmanager
    def holding(self, name: str) -> Iterator[int]:
        with self.writing():
            descriptor = os.open(self.folder / name, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            self.lock(descriptor, waits=True)
            yield descriptor
        finally:
            os.close(descriptor)

    def ticket(self, token: str) -> Ticket:
        return Ticket(self.scratch / token)

    @contextlib.contextmanager
    def called_off(self, entries: Sequence[Entry]) -> Iterator[None]:
        """The runner then tells Slurm."""
        with self.holding("handing"), self.writing():
            handed = [e for e in self.store.entries([e.id for e in entries], [WAITING]) if e.token]
            for entry in handed:
                job, ticket = [(entry.id, entry.attempt)], self.ticket(entry.token)
                if ticket.revoke():
                    self.store.change(job, [WAITING], token="", place=None, device=None)
                else:
                    self.store.change(job, [WAITING], state=RUNNING, started=time.time())
            yield
        if handed:
            self.wake_runner()


def of_cluster(host_folder: Path, waits: bool) -> SlurmFiles:
    """Several clusters may share a home folder. Each machine asks once which is its own."""
    names, key = FileCache(host_folder / "clusters"), os.environ.get("SLURM_CONF", "")
    while (name := names.get(key)) is None:
        try:
            names.put(key, name := client.Slurm().cluster_name().encode())
            break
        except client.UnreachableError as error:
            if not waits:
                raise
            warnings.warn(f"Waiting for Slurm. {error}", HetschedWarning, stacklevel=1)
            time.sleep(_RETRY_SECONDS)
    return SlurmFiles(host_folder.parent / (SLURM_FOLDER + re.sub(r"[^\w.-]", "_", name.decode())))

"""A user has a queue on this machine, and may have one over Slurm. No id is in both."""

import os
import warnings
from collections.abc import Iterable, Sequence

from hetsched.commands import quantities
from hetsched.commands.queue.files import QueueFiles
from hetsched.errors import HetschedError, HetschedWarning, UsageError
from hetsched.history.jobs import Entry
from hetsched.home import SLURM_FOLDER, host_folder

Selection = list[tuple[QueueFiles, list[Entry]]]


def wants_slurm(option: bool | None) -> bool:
    if (default := os.environ.get("HETSCHED_QUEUE") or "local") not in ("local", "slurm"):
        raise UsageError(f"HETSCHED_QUEUE is slurm or local, not {default!r}.")
    return default == "slurm" if option is None else option


def one(slurm: bool) -> QueueFiles:
    if not slurm:
        return QueueFiles(host_folder())
    from hetsched.commands.queue.slurm.files import of_cluster

    return of_cluster(host_folder(), waits=True)


def every() -> list[QueueFiles]:
    found = [QueueFiles(folder := host_folder())]
    if any(folder.parent.glob(f"{SLURM_FOLDER}*")):
        from hetsched.commands.queue.slurm import client, files

        try:
            cluster = [files.of_cluster(folder, waits=False)] if client.is_installed() else []
            found += [own for own in cluster if own.store.path.exists()]
        except HetschedError as error:
            message = f"Your jobs in Slurm are left out. {error}"
            warnings.warn(message, HetschedWarning, stacklevel=1)
    return found


def select(queues: Sequence[QueueFiles], texts: Iterable[str]) -> Selection:
    """A range stands for the jobs in it, since some may have been cleaned away."""
    ranges = quantities.ranges(texts, "The ids of jobs")
    if not ranges:
        raise UsageError("An id is empty. Did the `hetsched submit` that was to give it fail?")
    ids = {own.start for own in ranges if len(own) == 1}
    if wide := [own for own in ranges if len(own) > 1]:
        known = {id for files in queues for id in files.store.ids()}
        for own in wide:
            if not (inside := {id for id in known if id in own}):
                raise UsageError(f"You have no job from {own.start} to {own.stop - 1}.")
            ids |= inside
    found = [(files, entries) for files in queues if (entries := files.store.entries(ids))]
    if unknown := ids - {entry.id for _, entries in found for entry in entries}:
        raise UsageError(f"You have no job {min(unknown)}. `hetsched queue --all` lists yours.")
    return found


def ids_of(files: QueueFiles, texts: Iterable[str]) -> list[int]:
    """Of the jobs that a new one in that queue is to follow."""
    others = [own for own in every() if own.is_slurm != files.is_slurm]
    (own, entries), *rest = select([*others, files], texts)
    if own is not files or rest:
        raise UsageError(
            f"A job in Slurm and one on this machine cannot follow each other. Run `hetsched wait "
            f"{entries[0].id}` first, or submit the next job with --notify."
        )
    return [entry.id for entry in entries]

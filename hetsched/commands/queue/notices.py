"""Running the command of --notify, once, when a job or its whole array has ended."""

import contextlib
import subprocess
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from hetsched.commands.job import JOB_VARIABLE
from hetsched.commands.queue import standing
from hetsched.commands.queue.files import QueueFiles
from hetsched.errors import HistoryError
from hetsched.history.jobs import CANCELLED, DONE, FAILED, Entry, JobStore


def send(files: QueueFiles, ended: Sequence[Entry] | None, store: JobStore | None = None) -> None:
    """For these jobs' arrays, or for all. Whoever ends a job calls this."""
    store = store or files.store
    firsts = (
        None if ended is None else {entry.array.start for entry in ended if entry.request.notify}
    )
    if ended is None or firsts:
        with contextlib.suppress(HistoryError):  # the next runner sends what is left
            for entries in store.take_notices(firsts):
                _run(files, entries, store)


def _run(files: QueueFiles, entries: list[Entry], store: JobStore) -> None:
    counts, request = Counter(entry.state for entry in entries), entries[0].request
    state = next(state for state in (FAILED, CANCELLED, DONE) if counts[state])
    telling = next(entry for entry in entries if entry.state == state)
    outcome = {
        JOB_VARIABLE: telling.id,
        "HETSCHED_NAME": request.name,
        "HETSCHED_STATE": state,
        "HETSCHED_EXIT_STATUS": "" if telling.exit_status is None else telling.exit_status,
        "HETSCHED_LOG": files.log(telling.id, telling.attempt),
        **{f"HETSCHED_{own.upper()}": counts[own] for own in (DONE, FAILED, CANCELLED)},
    }
    variables = standing.restored(store.environment(telling.environment))[0] | request.variables
    with contextlib.suppress(OSError), files.runner_log.open("ab") as log:
        subprocess.Popen(
            ["/bin/sh", "-c", request.notify],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=request.folder if Path(request.folder).is_dir() else "/",
            env=variables | {name: str(value) for name, value in outcome.items()},
            umask=request.umask,
            start_new_session=True,
        )

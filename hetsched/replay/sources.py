"""Finding what to replay: a table, a trace, a job log, the user's history, or the example."""

import os
from pathlib import Path

from hetsched.core.records import PROBED, Run
from hetsched.errors import FormatError, UsageError
from hetsched.history import subjects
from hetsched.history.records import Session
from hetsched.history.summary import open_history
from hetsched.home import Home
from hetsched.replay.from_trace import workload_of
from hetsched.replay.logs import columns, swf
from hetsched.replay.logs.log import JobLog
from hetsched.replay.sheets import MAX_TITLE_LINES
from hetsched.replay.table import read_table
from hetsched.replay.trace import Trace, build_trace, read_trace
from hetsched.replay.workload import MAX_JOBS, Workload
from hetsched.textfile import read_text

EXAMPLE = Path(__file__).with_name("example.jsonl")
EXAMPLE_NAME = "the example trace"
MAX_FILE_BYTES = 256 << 20
HISTORY_JOBS = 20_000
"""Earlier runs are taken from the history until there are this many jobs."""


def load_file(path: str | os.PathLike[str]) -> Workload | JobLog:
    text = read_text(Path(path), MAX_FILE_BYTES)
    name = EXAMPLE_NAME if path is EXAMPLE else os.fspath(path)
    if text[:1000].lstrip().startswith("{"):
        return workload_of(read_trace(text, name), name)
    if text.count("\n") > MAX_JOBS + MAX_TITLE_LINES:
        raise FormatError(
            f"{name} is over the limit of {MAX_JOBS:,} lines. Split it, or keep fewer."
        )
    if swf.is_swf(text):
        return swf.read_swf(text, name)
    if layout := columns.find_layout(text):
        return columns.read_columns(text, layout, name)
    return read_table(text, name)


def history_trace(run: str | None = None, home: Home = None) -> Trace | None:
    """One run, as `report` names it; else the latest runs on the same devices. None if empty."""
    store = open_history(home)
    sessions = store.sessions()[::-1]
    if run is not None and sessions and (run == "last" or "~" in run):
        subject = subjects.find(store, run, with_runs=True)
        kept = [r for r in subject.runs if r.why != PROBED and (r.title or not r.error)]
        if subject.session is None or not kept:
            return None
        return build_trace([(subject.session, kept)], store.shapes({r.work.kernel for r in kept}))
    if run is not None:
        sessions = [session for session in sessions if session.uuid.startswith(run)]
        if len(sessions) != 1:
            count = "Several runs start" if sessions else "No run starts"
            raise UsageError(f"{count} with {run!r}. `hetsched history runs` lists them.")
    chosen: list[tuple[Session, list[Run]]] = []
    jobs = 0
    for session in sessions:
        if jobs >= HISTORY_JOBS:
            break
        alike = (session.devices, session.in_place) == (sessions[0].devices, sessions[0].in_place)
        if alike and (runs := [r for r in store.runs(session) if r.title or not r.error]):
            chosen.append((session, runs))
            jobs += len(runs)
    if not chosen:
        return None
    kernels = sorted({run.work.kernel for _, runs in chosen for run in runs})
    return build_trace(chosen[::-1], store.shapes(kernels))

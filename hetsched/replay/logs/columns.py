"""Job logs with a header: Slurm's `sacct -P` or `-p`, and CSV files."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

from hetsched.errors import FormatError
from hetsched.replay import sheets
from hetsched.replay.logs import times
from hetsched.replay.logs.log import CARD, NEVER_RAN, UNFINISHED, JobLog, LoggedJob

_SACCT = (
    "sacct -aXP -S now-30days "
    "-o JobID,JobName,User,Submit,Start,End,Elapsed,Timelimit,State,AllocTRES"
)
_WHEN = "(at|on|time|timestamp|ts|date|datetime)?(utc)?"
_COUNT = "(n|num|numberof|alloc|allocated|req|requested)?%ss?(num|count|requested|allocated)?"
_NAMES = {
    "submit": "(time|date)?(submit|submitted|submission|arrival|arrive|arrived|queued|enqueued"
    f"|created|creation){_WHEN}",
    "eligible": f"(time)?eligible{_WHEN}",
    "start": f"(time)?(start|started|starting|begin|began|scheduled){_WHEN}",
    "end": f"(time)?(end|ended|finish|finished|stop|stopped|completed|completion){_WHEN}",
    "seconds": "elapsed(raw|time)?|duration|(run|wall|execution|exec|kernel)time|wallclock|time|",
    "wait": "planned|reserved|(wait|waiting|queue)time|wait",
    "limit": "timelimit(raw)?|(requested|req|estimated)(time|walltime)|estimate",
    "id": "jobid(raw)?|id",
    "name": "jobname|name|program|kernel|application|app|executable|command|model(name)?|job",
    "user": "user(name|id)?|owner|uid",
    "state": "(job)?(state|status)",
    "tres": "alloctres|allocgres|reqtres|reqgres|tres|gres",
    "cards": _COUNT % "(gpu|card)",
    "cores": _COUNT % "(cpu|core|proc|processor)",
    "card": "(gpu|card)(type|model|name)|device",
    "kind": "devicekind",
    "partition": "partition",
}
"""For each column, what its heading may be, without spaces and punctuation."""
_TIMED = ("submit", "eligible", "start", "end", "seconds", "wait", "limit")
_RAW_UNITS = {"elapsedraw": 1.0, "timelimitraw": 60.0}
_OF_SLURM = {"jobid", "jobidraw", "jobname", "elapsed", "elapsedraw", "alloctres", "alloccpus"}
_STEP = re.compile(r"[0-9]+(_[0-9]+)?(\+[0-9]+)?\.(batch|extern|interactive|[0-9]+(\+[0-9]+)?)")
_GPUS = re.compile(
    r"(?:^|[,/:])gpu(?::(?![0-9]+(?:[,(]|$))([^:=,(]+))?(?:[:=]([0-9]{1,9}))?(?=[,(]|$)"
)
_CPUS = re.compile(r"(?:^|,)cpu=([0-9.]{1,9}K?)")
_WAITING = ("pending", "pd", "waiting", "queued", "held")
_RUNNING = ("running", "r", "suspended", "s", "completing", "cg")
_FAILED = re.compile(
    r"fail|cancel|kill|abort|error|timeout|out_of|deadline|preempt|requeue|revoke|resiz"
    r"|^(f|bf|nf|ca|to|oom|dl|pr|rq|rv|rs)$"
)
_MOST_UNITS = 1e8


class Layout(NamedTuple):
    header: sheets.Header
    positions: dict[str, int]
    units: dict[str, float]
    """Of the times whose headings name one."""
    is_slurm: bool


def find_layout(text: str) -> Layout | None:
    """None if the text is no job log: it has neither arrivals nor starts, and is not Slurm's."""
    for header in sheets.possible_headers(text):
        found: dict[str, list[tuple[int, bool, int, float | None]]] = defaultdict(list)
        for at, word in enumerate(words := header.words):
            for column, pattern in _NAMES.items():
                unit = f"((?:in)?(?P<unit>{'|'.join(times.UNITS)}))?" * (column in _TIMED)
                if word and (match := re.fullmatch(f"(?P<name>{pattern}){unit}", word)):
                    seconds = times.UNITS.get(
                        match.groupdict().get("unit") or "", _RAW_UNITS.get(word)
                    )
                    rank = pattern.find(match["name"]) % 1000 if match["name"] else 1000
                    found[column].append((rank, seconds is None, at, seconds))
                    break
        is_slurm = len(_OF_SLURM.intersection(words)) >= (1 if header.delimiter == "|" else 2)
        is_slurm &= "_" not in "".join(header.cells)
        if len(found) > 1 and (is_slurm or "submit" in found or "start" in found):
            best = {column: min(own, key=lambda each: each[:3]) for column, own in found.items()}
            units = {column: own[3] for column, own in best.items() if own[3]}
            return Layout(header, {column: own[2] for column, own in best.items()}, units, is_slurm)
    return None


def read_columns(text: str, layout: Layout, source: str) -> JobLog:
    log, has = JobLog(source), layout.positions
    _check(layout, source)
    rows = _jobs_rows(text, layout, log)
    timed = _times(rows, layout, log)
    seen, late = set(), 0
    for (line, row), (submit, eligible, start, end, seconds, wait, limit) in zip(
        rows, timed, strict=True
    ):
        state = row["state"].lower().partition(" ")[0]
        if start is None and None not in (submit, wait):
            start = submit + wait  # type: ignore[operator]
        if seconds is None and start is not None and end is not None:
            seconds = end - start
        worked = not _FAILED.search(state)
        if submit is None and "submit" in has:
            log.skipped["have no submit time"] += 1
        elif state in _WAITING or ("start" in has and start is None) or not (worked or seconds):
            log.skipped[NEVER_RAN] += 1
        elif state in _RUNNING or seconds is None or ("end" in has and end is None):
            log.skipped[UNFINISHED] += 1
        elif seconds < 0:
            log.skipped["end before they start"] += 1
        elif row["id"] and (key := (row["id"], row["name"], submit, start, seconds)) in seen:
            log.skipped["are listed twice"] += 1
        else:
            if row["id"]:
                seen.add(key)
            if start is None and end is not None:
                start = end - seconds
            arrival = submit if submit is not None else (start or 0.0) - (wait or 0.0)
            late += eligible is not None and eligible > arrival
            arrival = min(max(arrival, eligible or arrival), math.inf if start is None else start)
            job = LoggedJob(
                row["id"] or str(line), row["name"], row["user"], arrival, seconds, start
            )
            job.limit, job.worked, job.end = limit or 0.0, worked, end
            _give_hardware(job, row, layout, f"{source}, line {line}")
            log.jobs.append(job)
    _note_assumptions(log, layout, late, {row["partition"] for _, row in rows})
    if "cards" in has and (blank := sum(times.is_missing(row["cards"]) for _, row in rows)):
        log.assumed.append(f"{blank:,} have no number of cards, and are taken to need none.")
    return log


def _check(layout: Layout, source: str) -> None:
    has, where = layout.positions, f"{source}, line {layout.header.line}"
    if "seconds" not in has and not {"start", "end"} <= has.keys():
        fix = (
            f"Export it with: {_SACCT}"
            if layout.is_slurm
            else "Add a column duration, or start and end."
        )
        raise FormatError(f"{where}: no column says how long the jobs ran. {fix}")
    for column in has.keys() & _TIMED:
        if (words := layout.header.words).count(words[has[column]]) > 1:
            name = layout.header.cells[has[column]]
            raise FormatError(f"{where}: two columns are named {name}. Rename one.")


def _jobs_rows(text: str, layout: Layout, log: JobLog) -> list[tuple[int, dict[str, str]]]:
    """Without Slurm's job steps. A column that is missing reads as empty."""
    header, has = layout.header, layout.positions
    # sacct quotes nothing, and a job's name may hold any character.
    is_raw = layout.is_slurm and header.delimiter == "|" and '"' not in text.partition("|")[0]
    free = has.get("name") if is_raw else None
    columns = sorted(has, key=lambda column: column not in ("submit", "start"))
    rows = []
    for line, cells in sheets.rows(
        text, header, log.source, [*map(has.__getitem__, columns)], 1, free
    ):
        row = defaultdict(str, zip(columns, cells, strict=True))
        is_step = (
            _STEP.fullmatch(row["id"])
            if "id" in has
            else (not row["user"] if "user" in has else row["name"] in ("batch", "extern"))
        )
        if layout.is_slurm and is_step:
            log.skipped["are steps of other jobs"] += 1
        else:
            rows.append((line, row))
    return rows  # type: ignore[return-value]


def _times(
    rows: list[tuple[int, dict[str, str]]], layout: Layout, log: JobLog
) -> list[tuple[float | None, ...]]:
    """Of each row, in the order of `_TIMED`."""
    cells = {c: [(line, row[c]) for line, row in rows] for c in _TIMED if c in layout.positions}
    for column in cells.keys() - _TIMED[:4] - layout.units.keys():
        if not any(times.is_bare(text) and not times.is_missing(text) for _, text in cells[column]):
            continue
        if column == "limit" or {"start", "end"} <= cells.keys():
            del cells[column]  # its unit is unknown, and it is not needed
        else:
            heading = layout.header.cells[layout.positions[column]]
            log.assumed.append(f"The column {heading} is taken to be in seconds.")
    moments = [cell for column in _TIMED[:4] for cell in cells.get(column, ())]
    others = [cell for column in _TIMED[4:] for cell in cells.get(column, ())]
    reader = times.Reader(layout.header, log.source, moments, others)
    # One heading's unit stands for the other moments', since they are subtracted.
    unit = next((layout.units[c] for c in _TIMED[:4] if c in layout.units), None)
    found = {
        column: reader.moments(own, layout.units.get(column, unit))
        if column in _TIMED[:4]
        else reader.durations(own, layout.units.get(column), layout.is_slurm)
        for column, own in cells.items()
    }
    return list(zip(*(found.get(column, [None] * len(rows)) for column in _TIMED), strict=True))


def _give_hardware(job: LoggedJob, row: dict[str, str], layout: Layout, where: str) -> None:
    has, tres = layout.positions, row["tres"]

    def count(text: str, what: str) -> int:
        if text.isdecimal() and len(text) < 8:
            return int(text)
        number, scale = (text[:-1], 1024) if text.endswith("K") else (text, 1)
        if times.is_missing(text):
            return 0
        return math.ceil(scale * sheets.number(number, ".", what, _MOST_UNITS, where, whole=True))

    cpus = _CPUS.search(tres)
    job.cores = count(cpus[1] if cpus else row["cores"], "number of cores")
    if typed := {kind: int(number or 1) for kind, number in _GPUS.findall(tres)}:
        job.cards = max(typed.pop("", 0), sum(typed.values()))
        job.card = _pool(max(typed, key=typed.__getitem__, default=""))
    elif row["kind"].lower() != "cpu" and row["card"].lower() != "cpu":
        is_counted = "cards" in has or "tres" in has or ("cores" in has and not row["card"])
        job.cards = count(row["cards"], "number of cards") if is_counted else 1
        job.card = _pool(row["card"])
    job.cores = job.cores or int(not job.cards)


def _pool(name: str) -> str:
    """Cards that differ only in their number are equal."""
    name = re.sub(r"^(gpu|cuda|card)?[-_:# ]?[0-9]{1,2}$|#[0-9]+$", "", name.casefold())
    return CARD if times.is_missing(name) else name


def _note_assumptions(log: JobLog, layout: Layout, late: int, partitions: set[str]) -> None:
    has = layout.positions.keys()
    if "submit" not in has and not {"start", "wait"} <= has:
        when = "when it started" if has & {"start", "end"} else "at the same moment"
        log.assumed.append(f"There are no submit times, so each job arrives {when}.")
    if late:
        log.assumed.append(
            f"{late:,} were held or followed others, and arrive when they became eligible."
        )
    if not has & {"cards", "cores", "tres", "card"}:
        log.assumed.append("No column gives cards or cores, so each job takes one card.")
    elif layout.is_slurm and not has & {"cards", "tres"}:
        log.assumed.append("There is no column AllocTRES, so the jobs' cards are unknown.")
    if len(partitions - {""}) > 1:
        log.assumed.append("Partitions are ignored: a job may run on any card of its type.")

"""The queue's ended jobs as a log that can be replayed."""

import json
import re
from pathlib import Path

from hetsched.commands.queue.files import QueueFiles
from hetsched.history.jobs import DONE, RUNNING, Entry
from hetsched.replay.logs.log import CORE, NEVER_RAN, UNFINISHED, JobLog, LoggedJob


def as_log(files: QueueFiles) -> JobLog:
    log, entries = JobLog("your queue"), files.store.entries()
    ends, places = {entry.id: entry.ended or 0.0 for entry in entries}, {}
    for entry in entries:
        if entry.started is None or entry.ended is None:
            log.skipped[UNFINISHED if entry.state == RUNNING else NEVER_RAN] += 1
        elif place := _place(entry):
            places[entry.id] = place
        else:
            log.skipped["ran on the platform, or have no record of their place"] += 1
    ids = {id for cards, _ in places.values() for id in cards}
    # Twins have one name, and from the second on a number after it.
    types = {id: stem if (stem := re.sub(r"-[0-9]+$", "", id)) in ids else id for id in ids}
    for entry in (entry for entry in entries if entry.id in places):
        assert entry.started is not None and entry.ended is not None
        request, (cards, cores) = entry.request, places[entry.id]
        ready = max(
            entry.submitted, request.at or 0.0, *(ends.get(id, 0.0) for id in request.awaited)
        )
        arrival = entry.started if entry.attempt > 1 else min(ready, entry.started)
        seconds = max(entry.ended - entry.started, 0.0)
        job = LoggedJob(
            str(entry.id), _name(entry), "", arrival, seconds, entry.started, len(cards)
        )
        job.card, job.cores = types[cards[0]] if cards else job.card, len(cores)
        job.limit, job.worked = request.time or 0.0, entry.state == DONE
        log.jobs.append(job)
    if any(entry.request.awaited or entry.attempt > 1 for entry in entries):
        log.assumed.append(
            "A job that followed others, or was retried, arrives when it could first start."
        )
    if any(entry.request.priority or entry.request.deadline for entry in entries):
        log.assumed.append("Priorities and deadlines are ignored.")
    return log


def _place(entry: Entry) -> tuple[list[str], list[int]] | None:
    """Its cards and cores. The first release kept only the device."""
    if entry.place:
        place = json.loads(entry.place)["place"]
        return place.get("cards", []), place.get("cores", [])
    if not entry.device or entry.request.per_launch:
        return None
    return ([], [0]) if CORE in entry.device else ([entry.device], [])


def _name(entry: Entry) -> str:
    """With its script, and without the arguments, which may be secret."""
    program, *words = entry.request.argv
    scripts = [word for word in words[:1] if re.fullmatch(r"[\w./-]+\.\w+", word)]
    return entry.request.name or " ".join(Path(word).name for word in (program, *scripts))

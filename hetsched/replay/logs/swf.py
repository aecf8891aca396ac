"""The Standard Workload Format of the Parallel Workloads Archive, version 2.2."""

import io
import itertools
import re

from hetsched.errors import FormatError
from hetsched.replay.logs.log import CORE, NEVER_RAN, JobLog, LoggedJob
from hetsched.replay.workload import MAX_SECONDS

_FIELDS = 18
_JOB = re.compile(rf"\s*((?:-?[0-9]+(?:\.[0-9]*)?(?:\s+|$)){{{_FIELDS}}})")
_LONGEST_HEADER = 1000
_PARTS = (2, 3, 4)
"""Statuses of the parts of a job that was interrupted. Another line sums them up."""
_FAILED = (0, 5)
_LATEST = 1e10
"""Some logs count from 1970."""


def is_swf(text: str) -> bool:
    return any(map(_JOB.match, itertools.islice(io.StringIO(text), _LONGEST_HEADER)))


def read_swf(text: str, source: str) -> JobLog:
    log, stated = JobLog(source), {}
    for line, content in enumerate(io.StringIO(text), 1):
        if not (found := _JOB.match(content)):
            if size := re.match(r"\s*;\s*Max(Procs|Nodes):\s*([1-9][0-9]{0,8})\b", content):
                stated[size[1]] = int(size[2])
            elif re.match(r"\s*-?[0-9]" if not log.jobs else r"\s*[^;#\s]", content):
                raise FormatError(
                    f"{source}, line {line}: a job of the Standard Workload Format has {_FIELDS} "
                    "numbers, and a comment begins with ';'. Mend the line, or remove it."
                )
            continue
        words = found[1].split()
        _, submit, wait, seconds, cores, _, _, asked, limit, _, status = map(float, words[:11])
        if max(submit, wait) > _LATEST or max(seconds, cores, asked, limit) > MAX_SECONDS:
            raise FormatError(f"{source}, line {line}: a number is too large. Times are seconds.")
        if status in _PARTS:
            log.skipped["are parts of other jobs"] += 1
        elif status == 5 and seconds <= 0:
            log.skipped[NEVER_RAN] += 1
        elif min(submit, seconds) < 0 or max(cores, asked) < 1:
            log.skipped["lack their submit time, run time or processors"] += 1
        else:
            name = "" if words[13] == "-1" else f"program {words[13]}"
            job = LoggedJob(words[0], name, words[11].replace("-1", ""), submit, seconds)
            job.start = None if wait < 0 else submit + wait
            job.cores, job.limit = int(cores if cores >= 1 else asked), max(limit, 0.0)
            job.worked = status not in _FAILED
            log.jobs.append(job)
    if size_stated := stated.get("Procs"):
        log.sizes[CORE] = size_stated
    return log

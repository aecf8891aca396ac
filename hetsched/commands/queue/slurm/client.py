"""Calling Slurm's commands, and reading what they print, from version 22.05 on."""

import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from hetsched.errors import HetschedError, UsageError

PENDING, COMPLETED, CANCELLED, TIMEOUT = "PENDING", "COMPLETED", "CANCELLED", "TIMEOUT"
NODE_FAULTS = ("BOOT_FAIL", "NODE_FAIL", "PREEMPTED")
_ENDED = (COMPLETED, CANCELLED, TIMEOUT, *NODE_FAULTS, "FAILED", "DEADLINE", "OUT_OF_MEMORY")
_BURST, _CALLS_PER_SECOND = 30, 2
"""The defaults of Slurm's own limit on a user's calls: rl_bucket_size and rl_refill_rate."""
_PATIENCE_SECONDS = 180.0
"""sbatch retries a full controller for two minutes by itself."""
_PASSING = re.compile(
    r"unable to contact|timed out|zero bytes|standby|rate limit|try again|temporarily"
    r"|communication|authentication|connection|socket|unexpected message|presently disabled"
    r"|nodes are busy|maxjobcount",
    re.IGNORECASE,
)
"""In Slurm's errors that are not about the job."""
_OWN_SETTINGS = re.compile(r"(SQUEUE|SINFO|SCANCEL|SACCT|SCONTROL)_.*|SLURM_CLUSTERS")
"""Variables that would narrow or reshape an answer."""


class UnreachableError(HetschedError):
    """Slurm has given no answer. It may have done what was asked all the same."""


class RejectedError(HetschedError):
    """With Slurm's own message."""


class Record(NamedTuple):
    """Of one job. Moments are seconds since the epoch."""

    id: int
    state: str
    start: float | None
    """For one that is pending, Slurm's estimate."""
    end: float | None
    seconds: float
    status: int | None
    """Negative for a signal."""
    nodes: str
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def is_installed() -> bool:
    return shutil.which("sbatch") is not None


def seconds_of(text: str) -> float:
    """From [days-][hours:]minutes:seconds. Any word, such as UNLIMITED, means no limit."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)):
        return math.inf
    units = zip(match.groups("0"), (86400, 3600, 60, 1), strict=True)
    return float(sum(int(count) * unit for count, unit in units))


def records_of(text: str) -> dict[str, Record]:
    """By name. The user's other jobs may have any name, so a line that fits no job is skipped."""
    found = {}
    for cells in (line.split("|", 8) for line in text.splitlines()):
        if len(cells) == 9 and cells[0].isdecimal():
            id, state, start, end, used, code, nodes, reason, name = map(str.strip, cells)
            moments = (float(own) if own.isdecimal() else None for own in (start, end))
            about = next(moments), next(moments), seconds_of(used), _status(code), nodes, reason
            found[name] = Record(int(id), state.partition(" ")[0], *about)
    return found


def _status(text: str) -> int | None:
    """22.05's squeue gives it as `wait` does. Later ones, and sacct, give code:signal."""
    if not (match := re.fullmatch(r"(\d{1,5})(?::(\d+))?", text)):
        return None
    code, signal = (
        (int(match[1]), int(match[2])) if match[2] else (int(text) >> 8, int(text) & 0x7F)
    )
    return -signal or code


def _format(*fields: str) -> str:
    """With a size of 0, a field is neither padded nor cut."""
    return "--Format=" + "|,".join(f"{field}:0" for field in fields)


class Slurm:
    def __init__(self) -> None:
        self._paid_until = 0.0

    def cluster_name(self) -> str:
        found = re.search(r"(?m)^ClusterName\s*= *(\S+)", self._ask("scontrol", "show", "config"))
        return found[1] if found else "cluster"

    def partitions(self) -> list[dict[str, str]]:
        """Those that are neither hidden nor kept for other groups."""
        lines = self._ask("scontrol", "--oneliner", "show", "partition").splitlines()
        return [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines if "=" in line]

    def nodes(self) -> list[list[str]]:
        """A row for each node in each of its partitions."""
        fields = "NodeList", "PartitionName", "StateLong", "CPUsState", "Gres", "GresUsed"
        text = self._ask("sinfo", "--noheader", "--Node", _format(*fields, "Features"))
        return [[cell.strip() for cell in line.split("|", 6)] for line in text.splitlines()]

    def jobs(self) -> dict[str, Record]:
        """All of the user's that the controller remembers, by default for five minutes."""
        fields = "JobID", "State", "StartTime", "EndTime", "TimeUsed", "exit_code", "NodeList"
        options = "--me", "--all", "--noheader", "--states=all"
        return records_of(self._ask("squeue", *options, _format(*fields, "Reason", "Name")))

    def accounted(self, names: Collection[str], since: float) -> dict[str, Record]:
        """Those that have ended. There are none without an accounting database."""
        options = ["--noheader", "--parsable2", "--allocations", f"--name={','.join(names)}"]
        options += [f"--starttime=now-{max(time.time() - since, 0) + 3600:.0f}"]
        options += ["--format=JobIDRaw,State,Start,End,Elapsed,ExitCode,NodeList,Reason,JobName"]
        try:
            found = records_of(self._ask("sacct", *options))
        except UnreachableError:
            return {}
        return {name: record for name, record in found.items() if record.has_ended}

    def wall_limits(self) -> set[float]:
        """All that the site has set for any QOS or association."""
        texts = (
            self._ask("sacctmgr", "--noheader", "--parsable2", "show", what, "format=MaxWall")
            for what in ("qos", "association")
        )
        return {seconds_of(word) for text in texts for word in text.split()}

    def cancel(self, ids: Collection[int], only_pending: bool) -> None:
        self._ask("scancel", "--quiet", *["--state=PENDING"] * only_pending, *map(str, ids))

    def submit(self, words: Sequence[str], variables: Mapping[str, str], **how: Any) -> int | None:
        """Gives its id, unless a site's wrapper hides it. `how` is for `subprocess.run`."""
        done = self._run("sbatch", words, variables, **how)
        if done.returncode:
            is_passing = done.returncode < 0 or _PASSING.search(done.stderr)
            raise (UnreachableError if is_passing else RejectedError)(_message(done))
        found = re.search(r"(?m)^(\d+)(;.*)?$", done.stdout)
        return int(found[1]) if found else None

    def _ask(self, program: str, *words: str) -> str:
        own = {name: text for name, text in os.environ.items() if not _OWN_SETTINGS.fullmatch(name)}
        done = self._run(program, words, own | {"SLURM_TIME_FORMAT": "%s"})
        if done.returncode:
            raise UnreachableError(_message(done))
        return done.stdout

    def _run(
        self, program: str, words: Sequence[str], variables: Mapping[str, str], **how: Any
    ) -> "subprocess.CompletedProcess[str]":
        if (path := shutil.which(program)) is None:
            raise (UsageError if not is_installed() else UnreachableError)(
                f"Slurm's {program} is not on the PATH. Use a login node, or load Slurm's module."
            )
        now = time.monotonic()
        self._paid_until = max(self._paid_until, now) + 1 / _CALLS_PER_SECOND
        time.sleep(max(self._paid_until - now - _BURST / _CALLS_PER_SECOND, 0.0))
        try:
            return subprocess.run(
                [path, *words],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                env=variables,
                timeout=_PATIENCE_SECONDS,
                **how,
            )
        except subprocess.TimeoutExpired:
            raise UnreachableError(f"{program} has not answered.") from None


def _message(done: "subprocess.CompletedProcess[str]") -> str:
    lines = (re.sub(r"^\w+: (error|fatal): ", "", line) for line in done.stderr.splitlines())
    text = "; ".join(dict.fromkeys(filter(None, lines)))[:1000].rstrip(".")
    return f"{text or f'{done.args[0]} ended with the status {done.returncode}'}."

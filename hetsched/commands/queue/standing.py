"""What a process passes on to its children, beside its folder, its umask and its variables."""

import contextlib
import json
import math
import os
import re
import resource
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from hetsched.broker.processes import GRANT_VARIABLE

_KEY = "=standing"
"""It is stored among its submitter's variables, under a name that no variable can have."""
_LIMITS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})
_NAMESPACES = ("cgroup", "ipc", "mnt", "net", "user", "uts")
_SETTABLE = set(signal.valid_signals()) - {signal.SIGKILL, signal.SIGSTOP}
_OOM = Path("/proc/self/oom_score_adj")


class Standing(NamedTuple):
    niceness: int
    limits: list[tuple[int, int, int]]
    """Each resource, with its soft and its hard limit."""
    cores: list[int]
    policy: tuple[int, int]
    io: tuple[int, int]
    oom: int
    ignored: list[int]
    """Signals."""
    fixed: str
    """What no process can change for its children: its groups, namespaces and restrictions."""

    @classmethod
    def own(cls) -> "Standing":
        status = Path("/proc/self/status").read_text(errors="replace")
        fixed = re.findall(r"(?m)^(?:Gid|Groups|NoNewPrivs|Seccomp|CapBnd):.*", status)
        fixed += [
            str(link.readlink()) for n in _NAMESPACES if (link := Path("/proc/self/ns", n)).exists()
        ]
        # A job's cores are its own, and not those of the jobs that it submits.
        cores = (
            range(os.cpu_count() or 1) if GRANT_VARIABLE in os.environ else os.sched_getaffinity(0)
        )
        io, by_python = psutil.Process().ionice(), (signal.SIGPIPE, signal.SIGXFSZ)
        return cls(
            os.getpriority(os.PRIO_PROCESS, 0),
            [(which, *resource.getrlimit(which)) for which in _LIMITS],
            sorted(cores),
            (os.sched_getscheduler(0), os.sched_getparam(0).sched_priority),
            (int(io.ioclass), io.value),
            int(_OOM.read_text()),
            [
                int(n)
                for n in _SETTABLE
                if signal.getsignal(n) is signal.SIG_IGN and n not in by_python
            ],
            " ".join(fixed),
        )

    def can_give(self, other: "Standing") -> bool:
        """Without privileges a process can lower what it has, and never raise it."""
        most = {which: _ordered(hard) for which, _, hard in self.limits}
        return (
            (self.fixed, self.policy)
            in ((other.fixed, other.policy), (other.fixed, (os.SCHED_OTHER, 0)))
            and self.niceness <= other.niceness
            and self.oom <= other.oom
            and all(_ordered(hard) <= most.get(which, 0) for which, _, hard in other.limits)
        )

    def take(self) -> None:
        """As far as this process can. Its cores are left to its grant."""
        for number in _SETTABLE:
            signal.signal(number, signal.SIG_IGN if number in self.ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, self.policy[0], os.sched_param(self.policy[1]))
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, self.niceness)
        with contextlib.suppress(psutil.Error, OSError, ValueError):
            psutil.Process().ionice(self.io[0], self.io[1] if self.io[0] in (1, 2) else None)
        with contextlib.suppress(OSError):
            _OOM.write_text(str(self.oom))
        for which, soft, hard in self.limits:
            with contextlib.suppress(OSError, ValueError):
                most = resource.getrlimit(which)[1]
                resource.setrlimit(which, (min(soft, most, key=_ordered), most))
                resource.setrlimit(which, (soft, hard))


def _ordered(limit: int) -> float:
    return math.inf if limit == resource.RLIM_INFINITY else limit


def shed() -> None:
    """For the queue's own processes, which must not be held to their starter's cores and limits."""
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    for which in (
        resource.RLIMIT_CPU,
        resource.RLIMIT_FSIZE,
        resource.RLIMIT_AS,
        resource.RLIMIT_DATA,
    ):
        resource.setrlimit(which, (most := resource.getrlimit(which)[1], most))


def stored(variables: Mapping[str, str], standing: Standing) -> dict[str, str]:
    return {**variables, _KEY: json.dumps(standing)}


def restored(variables: Mapping[str, str]) -> tuple[dict[str, str], Standing]:
    """A job that was stored without a standing gets this process's."""
    rest = {name: value for name, value in variables.items() if name != _KEY}
    if _KEY not in variables:
        return rest, Standing.own()._replace(ignored=[])
    return rest, msgspec.json.decode(variables[_KEY], type=Standing)

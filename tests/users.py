"""Running a command as another Unix user, for tests and benchmarks that have root."""

import stat
import sys
from pathlib import Path

import hetsched


def as_user(uid, groups, command):
    listed = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", listed, *command]


def hetsched_as(uid, groups, *args):
    """Python or the checkout may lie in a folder that only root can enter. The user then keeps
    root's access to files, so check who can read what with `as_user`.
    """
    needed = [Path(p).resolve() for p in (sys.executable, sys.prefix, hetsched.__file__)]
    closed = any(not p.stat().st_mode & stat.S_IXOTH for path in needed for p in path.parents)
    access = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"] * closed
    python = ["env", "PYTHONDONTWRITEBYTECODE=1", sys.executable, "-m", "hetsched"]
    return as_user(uid, groups, [*access, *python, *map(str, args)])

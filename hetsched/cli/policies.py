"""Policies named on the command line."""

import sys
from collections.abc import Iterable
from pathlib import Path


def allow_local_policies(names: Iterable[str]) -> None:
    """Let `module:Class` name a file in the current folder, as it would under `python -m`."""
    if any(":" in name for name in names):
        sys.path.append(str(Path.cwd()))

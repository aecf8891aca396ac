"""What launches of one kernel with equal sizes and options have in common."""

from dataclasses import dataclass
from typing import Any

from hetsched.core.values import Work
from hetsched.execution.grid import Grid


@dataclass(slots=True, eq=False)
class Binding:
    grid: Grid
    work: Work
    allowed: tuple[str, ...]
    analysis: Any
    """What `explain` needs of the kernel."""
    why_whole: str = ""
    """Why the launches cannot be split, where there are devices to split them between."""

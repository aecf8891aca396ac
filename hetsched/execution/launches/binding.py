"""What launches of one kernel with equal sizes and options have in common."""

from dataclasses import dataclass, field, replace
from typing import Any

from hetsched.core.values import Work
from hetsched.execution.launches.grid import Grid


@dataclass(slots=True, eq=False)
class Binding:
    grid: Grid
    work: Work
    allowed: tuple[str, ...]
    analysis: Any
    """What `explain` needs of the kernel."""
    why_whole: str = ""
    """Why the launches cannot be split, where there are devices to split them between."""
    twins: "dict[tuple[tuple[str, str], ...], Binding]" = field(default_factory=dict)

    def with_forms(self, labels: tuple[tuple[str, str], ...]) -> "Binding":
        """Launches that take other forms, by device, must not share its prices."""
        return self.twins.get(labels) or self.twins.setdefault(labels, replace(self, twins={}))

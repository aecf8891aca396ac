"""Which pending jobs a use of a managed array must follow. Call under the engine's lock."""

from collections.abc import Iterable

from hetsched.execution.jobs.tasks import Task
from hetsched.memory.operands import Managed


def conflicts(uses: Iterable[Managed], found: dict[Task, None]) -> None:
    """Add to `found` the writers of these ranges, and the readers of those to be written."""
    for use in uses:
        for region in use.storage.overlapping(use.region) if use.storage.slices else use.alone:
            if region.writer is not None:
                found[region.writer] = None
            if use.written and region.readers:
                found.update(region.readers)


def enter(task: Task, uses: Iterable[Managed]) -> None:
    for use in uses:
        region = use.region
        if not use.written:
            region.readers[task] = None
            continue
        # Whoever touches what this covers will follow this task, and so all before it.
        for other in use.storage.overlapping(region) if use.storage.slices else use.alone:
            if region.lo <= other.lo and other.hi <= region.hi:
                other.writer = None
                other.readers.clear()
        region.writer = task


def leave(task: Task) -> None:
    for use in task.managed:
        region = use.region
        if not use.written:
            region.readers.pop(task, None)
            continue
        if region.writer is task:
            region.writer = None
        if task.report is not None:
            use.storage.mark(region, task.report)

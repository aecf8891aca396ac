"""The history as people ask about it: by kernel name, not by digest."""

from collections.abc import Sequence

from hetsched.errors import UsageError
from hetsched.history.recorder import collect_unwritten
from hetsched.history.records import Shape
from hetsched.history.store import Store
from hetsched.home import SLURM_FOLDER, Home, host_folder


def open_history(home: Home = None) -> Store:
    store = Store(host_folder(home))
    collect_unwritten(store)
    return store


def history_with(run: str | None) -> Store:
    """This machine's or a cluster's: the one that has that run, or else the latest job."""
    own = open_history()
    clusters = [Store(path) for path in own.path.parent.parent.glob(f"{SLURM_FOLDER}*")]
    if not clusters:
        return own
    if (id := (run or "").partition("~")[0]) not in ("", "last"):
        return next((s for s in clusters if any(o.uuid.startswith(id) for o in s.sessions())), own)
    return max(
        [own, *clusters], key=lambda s: max((o.updated for o in s.shapes(latest=1)), default=0)
    )


def device_id(key: str) -> str:
    return key.partition("|")[0]


def device_label(key: str) -> str:
    """`pocl-cpu@1` for a device key."""
    _, pinned, cores = key.partition("|cores ")
    return f"{device_id(key)}@{cores}" if pinned else device_id(key)


def shapes_of(shapes: Sequence[Shape], kernel: str) -> list[Shape]:
    """Those of a kernel given by name, or by the start of its digest."""
    found = [shape for shape in shapes if shape.work.name == kernel]
    found = found or [shape for shape in shapes if shape.work.name.partition(" ")[0] == kernel]
    if len(kernel) >= 4:
        found = found or [shape for shape in shapes if shape.work.kernel.startswith(kernel)]
    if not found:
        known = ", ".join(sorted({shape.work.name for shape in shapes})[:40]) or "none yet"
        raise UsageError(f"The history has no kernel {kernel!r}. It has: {known}.")
    return found

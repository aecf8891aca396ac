"""A tuned form is a claim about all inputs, so it is checked at each new set of sizes.

The check runs in a child process, beside the original, on copies of the launch's own data and on
random data. Its verdict is kept on disk.
"""

import contextlib
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from hetsched.child import Child
from hetsched.errors import HetschedError
from hetsched.execution.engine.engine import Engine
from hetsched.execution.launches.launch import Launch
from hetsched.history.summary import device_label
from hetsched.home import FileCache
from hetsched.kernel.info import KernelInfo, ProgramInfo
from hetsched.routines.copies import copies_of
from hetsched.tuning.bench import Bench
from hetsched.tuning.orders import Setup
from hetsched.tuning.space import Candidate
from hetsched.variants.forms import Form, Shape

_KEPT = 1024
_MOST_UNREPAID = 8
"""A check costs several launches, and is lost on arguments that never come again, such as the
number of a step. Beyond so many of those, new arguments must be seen twice first."""
_IDLE_SECONDS = 20.0
"""Then the child ends, and with it its memory on the device."""
_PASSED = b"passed"


@dataclass(eq=False)
class FormCheck:
    """Of one form, on one device, for one set of sizes and integer arguments."""

    owner: "FormChecks"
    key: str
    candidate: Candidate
    verdict: bool | None
    is_due: bool
    launches: int = 0

    def run(self, launch: Launch, id: str) -> None:
        self.owner.run(self, launch, id)


class FormChecks:
    """One for a kernel."""

    def __init__(self, engine: Engine, program: ProgramInfo, info: KernelInfo, cache: Path) -> None:
        self._engine, self._program, self._info = engine, program, info
        self._files, self._folder = FileCache(cache), cache.parent
        self._checks: LRUCache[Hashable, FormCheck] = LRUCache(_KEPT)
        self._children: dict[str, Child] = {}
        self._lock, self._unrepaid = threading.Lock(), 0
        params = list(enumerate(info.params))
        numbers = [(i, p) for i, p in params if not p.is_memory and not _is_real(p.type)]
        self._integers = _getter([i for i, _ in numbers])
        # A generated form is proved for all values that only enter arithmetic.
        self._shaping = _getter([i for i, p in numbers if p.steers or p.indexes])

    def of(self, launch: Launch, id: str, form: Form, candidate: Candidate) -> FormCheck | None:
        """None if this launch is to run as written."""
        key = self._key(launch, id, form)
        with self._lock:
            if (check := self._checks.get(key)) is None:
                stored = self._files.get(text := self._text(key))
                verdict = None if stored is None else stored == _PASSED
                is_due = verdict is None and self._unrepaid < _MOST_UNREPAID
                check = self._checks[key] = FormCheck(self, text, candidate, verdict, is_due)
                self._unrepaid += is_due
            elif check.launches == 1:
                self._unrepaid, check.is_due = self._unrepaid - check.is_due, True
            check.launches += 1
        return check if check.verdict or (check.verdict is None and check.is_due) else None

    def passed(self, launch: Launch, id: str, form: Form) -> None:
        """The tuner has made the same check."""
        with self._lock:
            self._checks.pop(key := self._key(launch, id, form), None)
        self._files.put(self._text(key), _PASSED)

    def run(self, check: FormCheck, launch: Launch, id: str) -> None:
        """Needs the device, with the launch's data at rest."""
        target, grid = self._engine.devices[id], launch.grid
        if id not in self._children:
            self._children[id] = Child(idle_seconds=_IDLE_SECONDS)
            self._engine.when_stopped.append(self._children[id].close)
        shape = Shape(grid.global_size, grid.local_sizes[id] or ())
        original, check.verdict = Candidate(self._program, self._info.name, shape), False
        with contextlib.suppress(HetschedError):
            args = copies_of(launch, lambda _, use: use.contents())
            setup = Setup(device_label(target.device.key), str(self._folder), args)
            if result := Bench(setup, self._children[id]).check(original, check.candidate):
                check.verdict = result.status == "ok"
                if result.status in ("ok", "wrong", "crashed"):
                    self._files.put(check.key, _PASSED if check.verdict else result.note.encode())

    def _key(self, launch: Launch, id: str, form: Form) -> tuple[Any, ...]:
        bound, grid = launch.bound, launch.grid
        integers = self._integers if form.macros or form.alternative else self._shaping
        sizes = grid.global_size, grid.local_sizes[id], layout_of(launch)
        return id, form, sizes, integers(bound.values)

    def _text(self, key: tuple[Any, ...]) -> str:
        device = self._engine.devices[key[0]].device
        return repr(("form", self._program.digest, self._info.name, device.key, *key[1:]))


def layout_of(launch: Launch) -> tuple[tuple[int, int, int], ...]:
    """For each array: its position, its size, and the first position at which it is passed."""
    bound, first = launch.bound, dict[object, int]()
    return tuple(
        (at, bound.array(at, use).nbytes, first.setdefault(getattr(use, "region", use), at))
        for at, use in bound.operands
    )


def _is_real(type: Any) -> bool:
    return getattr(getattr(type, "element", type), "kind", "") == "f"


def _getter(positions: list[int]) -> Any:
    """Local memory counts by its size."""
    return lambda values: tuple([getattr(values[i], "size", values[i]) for i in positions])

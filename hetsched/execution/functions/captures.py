"""PyOpenCL objects that a function holds: in its closure, its globals, its defaults or its self."""

import contextlib
import dis
import functools
import itertools
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from hetsched.opencl.values import context_of

_MOST_ITEMS, _DEEPEST = 64, 4
"""Of a container, and of helpers and containers in each other. It is done at every call."""


class Capture(NamedTuple):
    value: Any
    how: str
    """`own` if the function names it itself, so that a copy can stand in; `deep` if a helper or an
    attribute does; `stored` if it lies where it may be one of several, as in a cache."""


def captures(function: Any) -> Iterator[Capture]:
    return _held(function, "own", _DEEPEST, set())


def uses_queue(function: Any) -> bool:
    """If it never names its first parameter, it cannot mix that queue with another's objects."""
    if not isinstance(function, FunctionType) or not function.__code__.co_argcount:
        return True
    steps, name = dis.get_instructions(function), function.__code__.co_varnames[0]
    return any(name == s.argval or (type(s.argval) is tuple and name in s.argval) for s in steps)


def _held(value: Any, how: str, depth: int, seen: set[int]) -> Iterator[Capture]:
    if context_of(value) is not None:
        yield Capture(value, how)
    if context_of(value) is not None or not depth or id(value) in seen:
        return
    seen.add(id(value))
    below = how if how == "stored" or depth == _DEEPEST else "deep"
    parts: list[tuple[Any, str]] = []
    if isinstance(value, FunctionType):
        assigned = _names(value.__code__)[1]
        for name, part in _variables(value):
            is_elsewhere = isinstance(part, FunctionType) and part.__module__ != value.__module__
            parts += [] if is_elsewhere else [(part, "stored" if name in assigned else below)]
    elif isinstance(value, functools.partial):
        parts = [(part, below) for part in (value.func, *value.args, *value.keywords.values())]
    elif isinstance(value, MethodType):
        parts = [(value.__self__, below), (value.__func__, below)]
    elif isinstance(value, tuple | list | dict):
        # A dictionary with other keys than names is a cache, which may yet serve any device.
        is_cache = isinstance(value, dict) and not isinstance(next(iter(value), ""), str)
        items = () if is_cache else value.values() if isinstance(value, dict) else value
        inside = "deep" if isinstance(value, tuple) and how != "stored" else "stored"
        parts = [(item, inside) for item in tuple(itertools.islice(items, _MOST_ITEMS))]
    elif (
        not isinstance(value, ModuleType | type)
        and type(value).__module__.partition(".")[0] != "hetsched"
    ):
        parts = [(getattr(value, "__dict__", None), below)]
    for part, kind in parts:
        yield from _held(part, kind, depth - 1, seen)


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that it reads, and the globals and cells that it assigns."""
    steps = list(dis.get_instructions(code))
    read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for inner in (_names(const) for const in code.co_consts if isinstance(const, CodeType)):
        read, assigned = read | inner[0], assigned | inner[1]
    return frozenset(read), frozenset(assigned)


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not bound yet
            yield name, cell.cell_contents
    yield from ((name, function.__globals__.get(name)) for name in _names(function.__code__)[0])
    for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        yield "", value


@contextlib.contextmanager
def with_copies(function: Any, change: Callable[[Any], Any]) -> Iterator[Any]:
    """The function with `change` applied to the objects that it names itself."""
    own = (c.value for c in captures(function) if c.how == "own")
    copies = {id(value): copy for value in own if (copy := change(value)) is not value}

    def swap(value: Any) -> Any:
        return copies.get(id(value), value)

    if not copies:
        yield function
    elif isinstance(function, functools.partial):
        keywords = {name: swap(value) for name, value in function.keywords.items()}
        yield functools.partial(function.func, *map(swap, function.args), **keywords)
    else:
        code, cells = function.__code__, list(function.__closure__ or ())
        for name, value in _variables(function):
            if name in code.co_freevars and id(value) in copies:
                cells[code.co_freevars.index(name)] = CellType(swap(value))
        before = {name: swap(value) for name, value in dict(function.__globals__).items()}
        defaults = tuple(map(swap, function.__defaults__ or ()))
        twin = FunctionType(code, dict(before), function.__name__, defaults, tuple(cells))
        twin.__kwdefaults__ = {k: swap(v) for k, v in (function.__kwdefaults__ or {}).items()}
        try:
            yield twin
        finally:
            for name in _names(code)[1] & twin.__globals__.keys():
                if twin.__globals__[name] is not before.get(name):
                    function.__globals__[name] = twin.__globals__[name]

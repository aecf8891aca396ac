"""What the platform may do with each kernel of a program."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from hetsched.broker import protocol, records
from hetsched.errors import HetschedError
from hetsched.history.store import Store
from hetsched.history.tunings import Trial
from hetsched.home import FileCache
from hetsched.kernel import branches, splitting
from hetsched.kernel.cache import cached_program
from hetsched.kernel.info import KernelInfo, ProgramInfo, kernel_key
from hetsched.kernel.source import Source
from hetsched.kernel.types import Pointer, Scalar
from hetsched.planner.folder import Folder
from hetsched.planner.messages import Recipe
from hetsched.planner.sources import source_of

_DESCRIBED_ARGUMENTS = 64
"""The platform has a bit for each."""
_WIDEST_TYPE = 128
"""The bytes of a long16."""
_TYPE_EXTENSIONS = ("cl_khr_fp64", "cl_khr_fp16")
_UNREAD = "hetsched cannot read all of its source"
_UNASKED = "its #if may depend on the device"


@dataclass
class Analysed:
    digest: str
    """Of its recipe."""
    recipe: Recipe
    info: ProgramInfo | None
    """None for a program that is linked from parts, or cannot be read."""
    facts: list[records.Record]
    description: protocol.Described
    trials: list[Trial]
    allowed: int

    def function(self, name: str) -> records.Function:
        functions = {f.name: f for f in self.facts if isinstance(f, records.Function)}
        return functions.get(name, functions[""])


def analyse(
    folder: Folder, digest: str, recipe: Recipe, opened: int, build_ns: int = 0
) -> Analysed:
    info, why_fixed, allowed, why_barred = None, _UNREAD, -1, ""
    functions, kernels, trials = list[records.Function](), {}, list[Trial]()
    with contextlib.suppress(HetschedError):
        sources = [source_of(leaf) for leaf in recipe.leaves()]
        # What is proved of a literal that is not UTF-8 would not hold for its bytes.
        if recipe.step == "build" and not any("\ufffd" in line for line in sources[0].lines):
            info = _read(folder, sources[0], opened)
        elif not any(map(_may_depend_on_the_device, sources)):
            why_fixed = ""
        allowed, why_barred = _allowed(folder, sources, info)
    if info is not None:
        keys = {name: kernel_key(info.digest, name) for name in info.kernels}
        with contextlib.suppress(HetschedError):
            trials = Store(folder.host).trials(keys.values())
        tuned = {trial.work.kernel for trial in trials}
        for name, kernel in info.kernels.items():
            functions.append(function := _function(info, kernel, keys[name] in tuned, build_ns))
            kernels[name] = protocol.Kernel(keys[name], _steering(kernel), not function.why_whole)
    description = protocol.Described(digest, kernels)
    why_whole = why_fixed or ("it is linked from parts" if recipe.inputs else _UNREAD)
    rest = records.Function("", 0, 0, -1, _WIDEST_TYPE, True, False, False, 0, why_fixed, why_whole)
    head = records.Analysis(allowed, why_barred, protocol.line(description))
    facts: list[records.Record] = [head, *functions, rest]
    return Analysed(digest, recipe, info, facts, description, trials, allowed)


def _read(folder: Folder, source: Source, opened: int) -> ProgramInfo:
    """Of equal cards, any one answers for all."""
    models = {driver.key.partition("|")[2] + driver.library for driver in folder.drivers}
    asked = {
        driver.key.partition("|")[2] + driver.library: position
        for position, driver in enumerate(folder.drivers)
        if folder.may_open(position, opened)
    }

    def compilers() -> Iterator[branches.Compiler]:
        for position in asked.values():
            yield lambda text, options, at=position: folder.open(at).kernel_names(text, options)  # type: ignore[misc]

    keys = [driver.key for driver in folder.drivers] + ["not asked"] * (len(asked) < len(models))
    return cached_program(
        source,
        keys,
        lambda: branches.taken_by(source, compilers()) if len(asked) == len(models) else None,
        FileCache(folder.host / "builds"),
    )


def _may_depend_on_the_device(source: Source) -> bool:
    from hetsched.kernel.analysis import MAY_BE_IN_STEP, asks_about_the_device  # loads libclang

    return asks_about_the_device(source) or any(map(MAY_BE_IN_STEP.search, source.lines))


def _allowed(folder: Folder, sources: list[Source], info: ProgramInfo | None) -> tuple[int, str]:
    """The platform offers a type if any device has it, and the program then passes that type."""
    text = "\n".join(line for source in sources for line in source.lines)
    devices, missing = -1, []
    for name in _TYPE_EXTENSIONS:
        is_asked = re.search(rf"#\s*(el)?if.*\b{name}\b", text) and (info is None or info.varies)
        is_used = (
            info and name == "cl_khr_fp64" and any(k.needs_doubles for k in info.kernels.values())
        )
        having = sum(1 << i for i, driver in enumerate(folder.drivers) if name in driver.extensions)
        if (is_asked or is_used) and devices & having:
            devices &= having
            missing += [name] * (having.bit_count() < len(folder.drivers))
    return devices, f"it lacks {' or '.join(missing)}"


def _function(
    program: ProgramInfo, info: KernelInfo, is_tuned: bool, build_ns: int
) -> records.Function:
    params = list(enumerate(info.params))[:_DESCRIBED_ARGUMENTS]
    why_fixed, why_whole = info.why_fixed or info.varying, info.why_whole or _UNASKED
    alignment, is_pure = _WIDEST_TYPE, False
    if info.is_one_tree:
        module, kernel = program.module, program.module.kernels[info.name]
        why_whole = splitting.why_whole(module, kernel, merges=False)
        is_pure = splitting.is_pure(module, kernel)
        if name := splitting.own_variable(module, kernel):
            why_fixed, is_tuned = f"it uses '{name}', of which each build has its own", False
        types = [p.type for p in kernel.params] + [
            getattr(n, "type", None) for n in module.nodes(kernel)
        ]
        sizes = (t.target.size for t in types if isinstance(t, Pointer) and t.space != "private")
        alignment = min(max((size & -size for size in sizes), default=1), _WIDEST_TYPE)
    elif program.varies:
        why_fixed = why_fixed or _UNASKED
    return records.Function(
        info.name,
        len(info.params),
        sum(1 << i for i, p in params if p.is_memory and not p.written and not program.errors),
        sum(1 << i for i, p in params if p.steers),
        alignment,
        info.sees_groups,
        is_pure,
        is_tuned,
        build_ns // 2 if info.queries else 0,
        why_fixed,
        why_fixed or why_whole,
    )


def _steering(info: KernelInfo) -> list[tuple[int, protocol.Role, str]]:
    return [
        (i, "loop" if p.steers == "loop" else "branch", f"{p.type.kind}{p.type.size}")
        for i, p in enumerate(info.params)
        if p.steers and isinstance(p.type, Scalar)
    ]

"""`hetsched.explain`: where a launch's time goes, without running it."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hetsched.compilers.asking import ask
from hetsched.core.values import Device
from hetsched.errors import ArgumentError, DeviceError, UsageError, VariantError
from hetsched.execution.launches.sizes import checked_global, checked_local
from hetsched.home import Home, host_folder
from hetsched.kernel.analysis import read_for_counting, valid
from hetsched.kernel.counting import Memory, Subject, count_launch
from hetsched.kernel.counts import Counts
from hetsched.kernel.info import KernelInfo, Param, ProgramInfo, choose_kernel
from hetsched.kernel.source import load_any_source
from hetsched.kernel.types import ArrayOf, Image, Opaque, Pointer, Scalar, Struct, Type, Vector
from hetsched.memory import dtypes, scalars
from hetsched.predict import catalogue
from hetsched.predict.explanation import Explanation, explain_counts
from hetsched.predict.profiles import GpuProfile, Profile
from hetsched.variants.coarsening import coarsened
from hetsched.variants.staging import staged

if TYPE_CHECKING:
    from hetsched.profiling.analyst import KernelAnalysis
    from hetsched.runtime.future import JobFuture

_Target = str | os.PathLike[str] | Device | None


def explain(
    source: "str | os.PathLike[str] | JobFuture",
    kernel: str | None = None,
    global_size: Any = None,
    local_size: Any = None,
    args: Mapping[str, Any] | None = None,
    device: _Target = None,
    options: str | Sequence[str] = "",
    *,
    model: str = "default",
    compiler: bool = True,
    home: Home = None,
) -> Explanation:
    """Predict a launch's time from its source, and say what limits it.

    Args:
        source: OpenCL C, CUDA or HIP, as text or a `Path`. Or a finished launch, alone.
        kernel: May be left out if there is only one. A template takes its arguments: `k<16>`.
        args: Every scalar, by name. An array is needed only where indices or loops depend on its
            contents. For a `local` pointer, its bytes; they are otherwise worked out.
        device: A profile's name, a `.toml` file, or a device here. The default is the first here.
        model: `default`, `hong-kim` or `gpuperf`.
        compiler: Ask the card's compiler for the registers and spills, if it is installed.
    """
    if isinstance(source, Future):
        if any(value is not None for value in (kernel, global_size, local_size, args)) or options:
            raise UsageError("A job brings its own launch. Pass only device= and model= with it.")
        return _explain_job(source, device, model, compiler, home)
    program, name, counts = counted(source, kernel, global_size, local_size, args, options)
    return explained(program, name, counts, find_profile(device, home), model, compiler, home)


def explained(
    program: ProgramInfo,
    kernel: str,
    counts: Counts,
    profile: Profile,
    model: str = "default",
    compiler: bool = True,
    home: Home = None,
) -> Explanation:
    origin = "estimated from the source"
    if counts.registers != program.kernels[kernel].registers:
        origin = "by the driver's build log"
    elif compiler and isinstance(profile, GpuProfile) and profile.target:
        answer = ask(program, kernel, profile.target, host_folder(home))
        if isinstance(answer, str):
            origin += f" ({answer})"
        else:
            counts, origin = replace(counts, compiled=answer), f"by {answer.compiler}"
    result = explain_counts(kernel, counts, profile, model, program.source.where)
    advice = [replace(a, tunable=_is_tunable(a.cause, program, kernel)) for a in result.advice]
    return replace(result, advice=advice, registers_from=origin)


def _is_tunable(cause: str, program: ProgramInfo, kernel: str) -> bool:
    """Whether `tune` has a form of the kernel that makes this change."""
    if program.source.cuda or program.kernels[kernel].why_fixed:
        return False
    if cause in ("small work-groups", "too few work-groups"):
        return not program.kernels[kernel].sees_groups
    for dim in (0, 1) if cause == "missed reuse" else ():
        with contextlib.suppress(VariantError):
            # Coarsening pays where the copies share a read, which it then makes only once.
            if re.search(r"\bshared\d* = ", coarsened(program, kernel, 2, dim, 1)):
                return True
        with contextlib.suppress(VariantError):
            return bool(staged(program, kernel, (16, 16)[: dim + 1], 16))
    return False


def counted(
    source: str | os.PathLike[str],
    kernel: str | None,
    global_size: Any,
    local_size: Any,
    args: Mapping[str, Any] | None,
    options: str | Sequence[str],
) -> tuple[ProgramInfo, str, Counts]:
    """The program, the kernel's name, and what the launch does on any device."""
    program = valid(read_for_counting(load_any_source(source, options or "", kernel)))
    info = choose_kernel(program.kernels, kernel, program.module.unread)
    sizes = checked_global(info.name, global_size, least=1)
    local = checked_local(info.name, local_size, sizes) or ()
    subject = Subject(program, info.name, sizes, local, bind_by_name(info, args or {}))
    return program, info.name, count_launch(subject)


def _explain_job(
    job: "JobFuture", device: _Target, model: str, compiler: bool, home: Home
) -> Explanation:
    from hetsched.execution.launches.binding import Binding  # these load OpenCL
    from hetsched.execution.launches.launch import Launch

    task: Any = job._task
    if not isinstance(task, Launch) or not isinstance(binding := task.likeness, Binding):
        raise UsageError(f"{job.name} is not a kernel launch, so it has no source to explain.")
    job.result()
    assert job.device is not None
    values = task.values
    if job._number:
        _, _, binding, values, _ = task.batch.members[job._number - 1]
    analysis: KernelAnalysis = binding.analysis
    scalars = [value for value in values if type(value) is bytes]
    counts = analysis.counts_of_finished(binding.grid, binding.work, scalars, job.device.id)
    profile = (
        analysis.analyst.profile(job.device.id) if device is None else find_profile(device, home)
    )
    result = explained(analysis.program, job.name, counts, profile, model, compiler, home)
    return replace(result, measured_seconds=job.kernel_seconds) if device is None else result


def find_profile(device: _Target, home: Home = None) -> Profile:
    name = device.id if isinstance(device, Device) else "" if device is None else os.fspath(device)
    if name.lower().endswith(".toml"):
        return catalogue.read_profile(Path(name))
    if name.strip().lower() in catalogue.shipped_names():
        return catalogue.shipped(name.strip().lower())
    from hetsched.opencl import discovery  # only now is OpenCL needed
    from hetsched.profiling.profiles import profile_of

    folder = host_folder(home)
    try:
        return profile_of(discovery.open_drivers(name or None, folder)[0], folder)
    except (DeviceError, UsageError) as error:
        raise DeviceError(
            f"{error} Profiles that need no device: {', '.join(catalogue.shipped_names())}."
        ) from None


def bind_by_name(info: KernelInfo, args: Mapping[str, Any]) -> tuple[bytes | Memory | None, ...]:
    names = [param.name for param in info.params]
    if not isinstance(args, Mapping):
        raise ArgumentError(f"args must be a dict by name. {info.name} takes: {', '.join(names)}.")
    if unknown := [name for name in args if name not in names]:
        raise ArgumentError(
            f"{info.name} has no argument {unknown[0]!r}. It has: {', '.join(names)}."
        )
    by_value = (p for p in info.params if p.name and _numbers_in(p.type, 0))
    if missing := [f"'{p.type} {p.name}'" for p in by_value if p.name not in args]:
        raise ArgumentError(
            f"{info.name} needs a value for {', '.join(missing)}. Give each by name."
        )
    return tuple(_bind(info, param, args.get(param.name)) for param in info.params)


def _numbers_in(type_: Type, at: int) -> list[tuple[int, Scalar]]:
    """With their offsets, in order."""
    match type_:
        case Scalar():
            return [(at, type_)]
        case Vector(element, count) | ArrayOf(element, count):
            return [n for i in range(count) for n in _numbers_in(element, at + i * element.size)]
        case Struct():
            fields = type_.fields[: 1 if type_.union else None]
            return [n for field in fields for n in _numbers_in(field.type, at + field.offset)]
    return []


def _bind(info: KernelInfo, param: Param, value: Any) -> bytes | Memory | None:
    where = f"{info.name}'s argument '{param.type} {param.name}'"
    if isinstance(param.type, Opaque):
        return None
    if not isinstance(param.type, Pointer | Image):
        places = _numbers_in(param.type, 0)
        if value is None:  # it has no name, or holds no number
            return bytes(param.type.size)
        if isinstance(param.type, Struct) and isinstance(value, list | tuple | int | float):
            numbers, data = (
                value if isinstance(value, list | tuple) else [value],
                bytearray(param.type.size),
            )
            if len(numbers) != len(places):
                raise ArgumentError(f"{where} needs {len(places)} numbers, one for each field.")
            for (at, type_), number in zip(places, numbers, strict=True):
                data[at : at + type_.size] = scalars.packer(type_, where)(number)
            return bytes(data)
        return scalars.packer(param.type, where)(value)
    if value is None:
        return Memory()
    if not param.is_memory:
        nbytes = value.size if type(value).__name__ == "LocalMemory" else value
        if not isinstance(nbytes, int | np.integer) or not 0 < nbytes < 2**31:
            raise ArgumentError(f"{where} needs its size in bytes, not {scalars.shown(value)}.")
        return Memory(int(nbytes))
    try:
        array = np.asarray(value)
    except ValueError:
        raise ArgumentError(f"{where} needs an array, not {scalars.shown(value)}.") from None
    if isinstance(param.type, Image):
        return Memory(array.nbytes, None, array.shape[: 3 if "3d" in param.type.name else 2][::-1])
    if not array.ndim or not dtypes.fits(array.dtype, param.type.target):
        wanted = dtypes.describe(param.type.target)
        raise ArgumentError(
            f"{where} needs an array of {wanted}, or nothing; not {scalars.shown(value)}."
        )
    native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return Memory(array.nbytes, native.reshape(-1).view(np.uint8))

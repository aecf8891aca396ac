"""Kernel launches on the cluster. The client reads the source, and needs no OpenCL device."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetsched.cluster.jobs import ClusterFuture
from hetsched.cluster.remote import KernelCall
from hetsched.core.values import Work
from hetsched.errors import ArgumentError, BuildError, UnknownKernelError
from hetsched.execution.jobs.placement import checked_key
from hetsched.execution.launches.sizes import checked_global, checked_local
from hetsched.kernel.analysis import read_program
from hetsched.kernel.info import kernel_key
from hetsched.kernel.source import Source

Submit = Callable[[str, object, Callable[[Sequence[int]], Work], int], ClusterFuture]


class ClusterProgram:
    """Its kernels are its attributes. A launch's result is the array that it writes, or a tuple."""

    def __init__(self, source: Source, submit: Submit) -> None:
        self._info, self._submit = read_program(source), submit
        if errors := self._info.errors:
            raise BuildError("\n".join(["The program does not compile.", *errors[:5]]))

    def __getattr__(self, name: str) -> Callable[..., ClusterFuture]:
        return self[name]

    def __getitem__(self, name: str) -> Callable[..., ClusterFuture]:
        kernels = vars(self)["_info"].kernels if "_info" in vars(self) else {}
        if name not in kernels:
            raise UnknownKernelError(
                f"The program has no kernel {name!r}. It has: {', '.join(kernels)}."
            )
        params = kernels[name].params

        def launch(
            global_size: Any,
            local_size: Any,
            *args: Any,
            priority: int = 0,
            key: object = None,
            global_offset: Any = None,
            **unknown: Any,
        ) -> ClusterFuture:
            if unknown:
                raise ArgumentError(
                    f"On a cluster, {name} takes no {next(iter(unknown))}=, only priority=, key= "
                    "and global_offset=. A worker's devices are those of its HETSCHED_DEVICES."
                )
            if len(args) != len(params):
                raise ArgumentError(
                    f"{name} takes {len(params)} arguments after the global and local sizes, but "
                    f"{len(args)} were given."
                )
            sizes = checked_global(name, global_size, least=1)
            local = None if callable(local_size) else checked_local(name, local_size, sizes)
            numbers = [
                (p, a)
                for p, a in zip(params, args, strict=True)
                if isinstance(a, int | float | np.number)
            ]
            trips, scalars = (
                tuple(float(a) for p, a in numbers if p.steers == s and math.isfinite(a))
                for s in ("loop", "branch")
            )
            own = sum(arg.nbytes for arg in args if isinstance(arg, np.ndarray))
            label = "" if key is None else checked_key(key)
            work = Work(
                kernel_key(self._info.digest, name),
                name,
                float(math.prod(sizes)),
                own,
                trips,
                scalars,
                sizes,
                local or (),
                label,
            )
            call = KernelCall(
                self._info.source,
                name,
                (sizes, local_size),
                args,
                {"key": key, "global_offset": global_offset},
            )
            return self._submit(
                name, call, lambda others: work._replace(nbytes=own + sum(others)), priority
            )

        return launch

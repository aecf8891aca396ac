"""Starting a program so that it sees one device and no other."""

import errno
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar, cast

from hetsched.broker.processes import GRANT_VARIABLE
from hetsched.broker.protocol import Access
from hetsched.core.values import Device
from hetsched.errors import CommandError
from hetsched.opencl.libraries import LAYER

DEVICE_TYPES = {"cpu": 2, "gpu": 4, "accelerator": 8}
_THREAD_LIMITS = (
    *("DPCPP_CPU_NUM_CUS", "POCL_CPU_MAX_CU_COUNT", "POCL_MAX_PTHREAD_COUNT"),
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
)
_UNDONE = ("OCL_ICD_FILENAMES", "HETSCHED_DEVICES", "HETSCHED_LAYER_TYPE", "PYOPENCL_TEST")
"""Inherited, these would show other devices or ask for them."""
_PLACEHOLDERS = "HETSCHED_PLACEHOLDERS"
_NAMES = "device|platform|id|kind|cores|threads"
_PLACEHOLDER = re.compile(rf"\{{\{{({_NAMES})\}}\}}|(?<!\$)\{{({_NAMES})\}}")
"""`{{id}}` is a literal `{id}`, and `${id}` is a shell's own."""
_T = TypeVar("_T")


class Confinement:
    """`folder` is scratch space that lasts while the program runs."""

    def __init__(
        self, device: Device, access: Access, folder: Path, token: str, pretend: str | None
    ) -> None:
        self._cores = set(device.cores) & os.sched_getaffinity(0)
        self._count = folder / "launches"
        self._count.write_bytes(bytes(8))
        threads = str(len(self._cores) or 1)
        env = {name: value for name, value in os.environ.items() if name not in _UNDONE}
        if access.library:
            (folder / "granted.icd").write_text(access.library + "\n")
            env |= dict.fromkeys(["OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH"], str(folder))
        if device.cores:
            env |= {
                name: threads for name in _THREAD_LIMITS if not _lower(env.get(name, ""), threads)
            }
        hidden = _hide_other_gpus(device, access, env)
        index = "0" if hidden or LAYER.exists() else str(access.index)
        env |= {GRANT_VARIABLE: token, "PYOPENCL_CTX": f"0:{index}"}
        if LAYER.exists():
            # The last layer is the nearest to the program, so ours sees what the others add.
            env["OPENCL_LAYERS"] = ":".join(filter(None, [env.get("OPENCL_LAYERS"), str(LAYER)]))
            settings = {"PLATFORM": access.platform, "DEVICE": access.index, "COUNT": self._count}
            settings["NAMESAKE"] = access.namesake
            settings |= {"TYPE": DEVICE_TYPES[pretend]} if pretend else {}
            env |= {f"HETSCHED_LAYER_{name}": str(value) for name, value in settings.items()}
        self._environment = env
        cores = ",".join(map(str, sorted(self._cores)))
        self._placeholders = {
            "device": index,
            "platform": "0",
            "id": device.id,
            "kind": device.kind,
        }
        self._placeholders |= {"cores": cores, "threads": threads}
        env[_PLACEHOLDERS] = json.dumps(self._placeholders)

    def start(self, argv: Sequence[str], log: IO[bytes] | None) -> "subprocess.Popen[bytes]":
        """With a log the program is detached from the terminal; without, it has our stdio."""
        words = _filled(argv, self._placeholders)
        # A child inherits the affinity of the thread that starts it.
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self._cores or allowed)
        try:
            spawn: Callable[[list[str]], Any] = functools.partial(
                subprocess.Popen,
                env=self._environment,
                stdin=log and subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                close_fds=log is not None,
                process_group=0 if log else None,
            )
            return cast("subprocess.Popen[bytes]", _as_a_shell_would(spawn, words))
        finally:
            os.sched_setaffinity(0, allowed)

    def launches(self) -> int | None:
        """None without the layer."""
        return int.from_bytes(self._count.read_bytes(), sys.byteorder) if LAYER.exists() else None


def replace_this_process(argv: Sequence[str]) -> NoReturn:
    """For a command inside another's grant, which has confined this process already."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores them
    words = _filled(argv, json.loads(os.environ.get(_PLACEHOLDERS, "{}")))
    _as_a_shell_would(lambda words: os.execvp(words[0], words), words)


def _as_a_shell_would(start: Callable[[list[str]], _T], words: list[str]) -> _T:
    """A text file without a `#!` line is a script for `sh`."""
    try:
        try:
            return start(words)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            with Path(script := shutil.which(words[0]) or words[0]).open("rb") as file:
                if 0 in file.readline(80):
                    raise
            return start(["/bin/sh", "--", script, *words[1:]])
    except OSError as error:
        raise CommandError(f"Cannot run {words[0]}: {error.strerror}.", 126) from None


def _filled(argv: Sequence[str], values: dict[str, str]) -> list[str]:
    def fill(match: re.Match[str]) -> str:
        return f"{{{match[1]}}}" if match[1] else values.get(match[2], match[0])

    return [_PLACEHOLDER.sub(fill, word) for word in argv]


def _lower(own: str, threads: str) -> bool:
    return own.isdecimal() and 0 < int(own) < int(threads)


def _hide_other_gpus(device: Device, access: Access, env: dict[str, str]) -> bool:
    """By the vendors' variables, which CUDA and HIP obey too. Say whether its own are hidden."""
    nvidia, amd = (device.kind != "cpu" and device.vendor == name for name in ("nvidia", "amd"))
    if not nvidia or access.uuid:
        env["CUDA_VISIBLE_DEVICES"] = f"GPU-{access.uuid}" if nvidia else ""
    else:
        env["CUDA_VISIBLE_DEVICES"] = _entry(env.get("CUDA_VISIBLE_DEVICES", ""), access.index)
    if amd:
        env["GPU_DEVICE_ORDINAL"] = _entry(env.get("GPU_DEVICE_ORDINAL", ""), access.index)
    return nvidia or amd


def _entry(visible: str, index: int) -> str:
    """What stands for the device at `index` among those that such a list leaves visible."""
    return (visible.split(",")[index : index + 1] or [""])[0].strip() or str(index)

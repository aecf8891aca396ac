"""Simulated discrete GPUs: see fake_gpu.c. A loader finds its drivers once, so tests that use them
run in a process of their own.
"""

import ctypes
import functools
import hashlib
import inspect
import mmap
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hetsched.opencl import icd

SOURCE = Path(__file__).with_suffix(".c")


class Card(ctypes.Structure):
    """`taken` is memory that others hold. `broken` fails every command, `wrong` skips every kernel,
    `exclusive` refuses contexts, `deaf` fails every wait, and `rejected` names a kernel that cannot
    be launched. The numbers from `used` on only count.
    """

    _fields_ = (
        *((n, ctypes.c_int64) for n in ("memory", "taken", "broken", "wrong", "platform")),
        *((n, ctypes.c_int64) for n in ("anonymous", "exclusive", "group_limit", "deaf")),
        *((f"{n}_seconds", ctypes.c_double) for n in ("launch", "item", "byte", "jitter")),
        ("clock_rate", ctypes.c_double),
        ("free_seconds", ctypes.c_double),
        *((n, ctypes.c_int64) for n in ("used", "launches", "uploaded", "downloaded")),
        *((n, ctypes.c_int64) for n in ("pinned", "overlapped", "contexts", "waits")),
        ("rejected", ctypes.c_char * 64),
    )


class Settings(ctypes.Structure):
    """The `fail_call`th call is refused. The `fail_command`th command is taken, and then fails."""

    _fields_ = (
        *((n, ctypes.c_int64) for n in ("count", "calls", "fail_call", "commands", "fail_command")),
        ("platform_name", ctypes.c_char * 64),
        ("real_library", ctypes.c_char * 1024),
        ("cards", Card * 4),
    )


def attach(path=None):
    """The settings of the cards that this process has been given."""
    with Path(path or os.environ["FAKE_GPU_SETTINGS"]).open("r+b") as file:
        return Settings.from_buffer(mmap.mmap(file.fileno(), 0))


def install(folder, cards=1, compiler="cc", **each):
    """Give the cards to this process, if it has not used OpenCL yet, and to its children."""
    sources = [SOURCE, *sorted((SOURCE.parents[1] / "native").glob("*.h"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    library = SOURCE.parent / "__pycache__" / f"fake_gpu-{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            flags = ["-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]
            flags += ["-Wl,-z,nodelete"]
            subprocess.run(
                [compiler, *flags, SOURCE, "-o", built := Path(scratch, "so")], check=True
            )
            built.replace(library)
    (path := Path(folder, "fake-gpu-settings")).write_bytes(bytes(ctypes.sizeof(Settings)))
    settings = attach(path)
    settings.count, settings.platform_name = cards, b"Fake"
    for card in settings.cards:
        for name, value in (
            {"memory": 1 << 28, "clock_rate": 1, "launch_seconds": 2e-5} | each
        ).items():
            setattr(card, name, value)
    drivers = [name for names in icd.driver_libraries() for name in names if "fake" not in name]
    # PoCL, if it is there: it builds faster, and starts a launch sooner after a user event.
    cpus = (name for word in ("pocl", "intelocl") for name in drivers if word in Path(name).name)
    settings.real_library = os.fsencode(next(cpus))
    (vendors := Path(folder, "fake-gpu-vendors")).mkdir(exist_ok=True)
    for number, name in enumerate([*drivers, library]):
        (vendors / f"{number}.icd").write_text(f"{name}\n")
    os.environ |= {"OCL_ICD_VENDORS": f"{vendors}/", "FAKE_GPU_SETTINGS": str(path)}
    for name in ("CUDA_VISIBLE_DEVICES", "RUSTICL_ENABLE"):
        os.environ.pop(name, None)
    return settings


def with_fake_gpus(cards=1, **each):
    """Run a test in a fresh process. It gets the settings, and then plain values or paths."""

    def decorate(test):
        @functools.wraps(test)
        def in_child(**params):
            from support import python, tool

            code = f"""
                import faulthandler, os, pathlib, runpy, warnings, fake_gpu, hetsched
                from pathlib import PosixPath
                faulthandler.dump_traceback_later(140, exit=True)
                warnings.simplefilter("error", hetsched.HetschedWarning)
                home = os.environ["HETSCHED_HOME"]
                gpus = fake_gpu.install(home, {cards}, {tool("cc")!r}, **{each!r})
                test = runpy.run_path({sys.modules[test.__module__].__file__!r})[{test.__name__!r}]
                test.__wrapped__(gpus, **{params!r})
            """
            python(code)

        signature = inspect.signature(test)
        in_child.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
        return in_child

    return decorate

"""Simulated discrete GPUs: see fake_gpu.c. A loader reads its layers once, so tests that use them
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

SOURCE = Path(__file__).with_suffix(".c")


class Card(ctypes.Structure):
    """`taken` is memory that others hold. `broken` fails every command, `wrong` skips every kernel,
    and `rejected` names a kernel that cannot be launched. The last four numbers only count.
    """

    _fields_ = (
        *(
            (n, ctypes.c_int64)
            for n in ("memory", "taken", "broken", "wrong", "platform", "anonymous")
        ),
        *((f"{n}_seconds", ctypes.c_double) for n in ("launch", "item", "byte", "jitter")),
        ("clock_rate", ctypes.c_double),
        *((n, ctypes.c_int64) for n in ("used", "launches", "uploaded", "downloaded")),
        ("rejected", ctypes.c_char * 64),
    )


class Settings(ctypes.Structure):
    """The `fail_call`th call is refused. The `fail_command`th command is taken, and then fails."""

    _fields_ = (
        *((n, ctypes.c_int64) for n in ("count", "calls", "fail_call", "commands", "fail_command")),
        ("platform_name", ctypes.c_char * 64),
        ("cards", Card * 4),
    )


def install(folder, cards=1, compiler="cc", **each):
    """Give the cards to this process, if it has not used OpenCL yet, and to its children."""
    sources = [SOURCE, *sorted((SOURCE.parents[1] / "native").glob("*.h"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    library = SOURCE.parent / "__pycache__" / f"fake_gpu-{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            flags = ["-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]
            subprocess.run(
                [compiler, *flags, SOURCE, "-o", built := Path(scratch, "so")], check=True
            )
            built.replace(library)
    (path := Path(folder, "fake-gpu-settings")).write_bytes(bytes(ctypes.sizeof(Settings)))
    with path.open("r+b") as file:
        settings = Settings.from_buffer(mmap.mmap(file.fileno(), 0))
    settings.count, settings.platform_name = cards, b"Fake"
    for card in settings.cards:
        for name, value in (
            {"memory": 1 << 28, "clock_rate": 1, "launch_seconds": 2e-5} | each
        ).items():
            setattr(card, name, value)
    os.environ |= {"OPENCL_LAYERS": str(library), "FAKE_GPU_SETTINGS": str(path)}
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
                faulthandler.dump_traceback_later(110, exit=True)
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

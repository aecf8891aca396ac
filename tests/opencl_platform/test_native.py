"""The order of the platform's layers, its locking, and what it declares of OpenCL."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from platform_support import TESTS
from support import c_program, cli, tool, wheel_loader

from hetsched.broker import records

NATIVE = TESTS.parent / "native"
RANKS = {"base": 0, "drivers": 1, "memory": 2, "programs": 2, "queue": 3, "placement": 4, "api": 5}
SOURCES = sorted(NATIVE.glob("platform/*/*.c"))
KHRONOS = """#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_icd.h>
#include <CL/cl_layer.h>
#define OURS(name) ((struct dispatch *)0)->name
#define THEIRS(name) ((cl_icd_dispatch *)0)->cl##name
#define SAME_TYPE(name) __builtin_types_compatible_p(typeof(OURS(name)), typeof(THEIRS(name)))
#define SAME_PLACE(name) \\
    __builtin_offsetof(struct dispatch, name) == __builtin_offsetof(cl_icd_dispatch, cl##name)
"""


def test_each_layer_uses_only_those_below_it(tmp_path):
    defined, used = {}, set()
    for layer in {source.parent.name for source in SOURCES}:
        own = [source for source in SOURCES if source.parent.name == layer]
        subprocess.run([tool("cc"), "-r", "-nostdlib", *own, "-o", tmp_path / layer], check=True)
        listing = subprocess.check_output([tool("nm"), "-gP", tmp_path / layer], text=True)
        for name, kind, *_ in map(str.split, listing.splitlines()):
            used.add((layer, name)) if kind in "Uw" else defined.update({name: layer})
    uses = {(layer, defined[name], name) for layer, name in used if name in defined}
    assert uses and not [use for use in uses if RANKS[use[0]] <= RANKS[use[1]]]


def test_the_records_are_declared_as_python_packs_them():
    assert (NATIVE / "platform/base/records.h").read_text() == records.c_header() + "\n"
    some = [records.Lease(1, 2, 3, 4, 5, 6, (7, 8)), records.Analysis(1, "\udcff é", b"12345678")]
    assert list(records.unpack(records.pack(*some))) == some


@pytest.mark.system
def test_the_lock_is_held_where_it_is_marked():
    flags = ["-std=gnu11", "-fsyntax-only", "-Wthread-safety", "-Werror"]
    subprocess.run([tool("clang"), *flags, *SOURCES], check=True)


@pytest.mark.system
def test_the_declarations_agree_with_khronoss_headers():
    ours = subprocess.check_output([tool("cc"), "-E", "-P", NATIVE / "opencl.h"], text=True)
    ours = ours[ours.index("typedef int32_t cl_int") :]
    constants = set(re.findall(r"\bCL_\w+", ours))
    entries = re.findall(r"\(\*([A-Z]\w+)\)\((void\))?", ours)
    checks = [f"(long)OUR_{name} == (long){name}" for name in constants]
    checks += [f"sizeof(OUR_{t}) == sizeof({t})" for t in ("cl_image_format", "cl_image_desc")]
    checks += [f"SAME_PLACE({name})" for name, _ in entries]
    checks += [f"SAME_TYPE({name})" for name, is_only_refused in entries if not is_only_refused]
    checks += ["sizeof(struct dispatch) == sizeof(cl_icd_dispatch)"]
    ours = re.sub(r"\b(CL_\w+|cl_image_\w+(?=;))", r"OUR_\1", ours)
    text = KHRONOS + ours + "".join(f'_Static_assert({check}, "{check}");\n' for check in checks)
    assert len(constants) > 100 and len(entries) > 140
    subprocess.run(["cc", "-fsyntax-only", "-xc", "-"], input=text, text=True, check=True)


def cuda_loader():
    found = list(Path(sys.prefix).glob("lib/*/site-packages/nvidia/*/lib/libOpenCL.so.1"))
    return found[0] if found else tool("the CUDA toolkit's loader")


def system_loader():
    command = [tool("cc"), "-print-file-name=libOpenCL.so.1"]
    return Path(subprocess.check_output(command, text=True).strip())


@pytest.mark.parametrize(
    "loader", [wheel_loader, cuda_loader, pytest.param(system_loader, marks=pytest.mark.system)]
)
def test_each_loader_finds_the_device_and_an_exit_handler_sees_all_work(daemon, tmp_path, loader):
    program = c_program(TESTS / "opencl_platform/at_exit.c", tmp_path, loader())
    placed = cli("run", "-v", "--per-launch", "--", program)
    assert placed.stdout == "0 20\n" and " 20 kernels" in placed.stderr
    program = c_program(TESTS.parent / "benchmarks/programs/wants_gpu.c", tmp_path, loader())
    confined = cli("run", "-v", "--", "sh", "-c", f"{program} hash 9; true")
    assert ("an unknown number of" if loader is cuda_loader else " 1 kernels") in confined.stderr

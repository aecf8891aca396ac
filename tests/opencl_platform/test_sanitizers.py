"""The platform under GCC's sanitizers."""

import re
import subprocess
import sys

import pytest
from platform_support import TESTS, launches, on_platform, script
from support import tool

from hetsched.broker import records
from hetsched.planner.messages import Recipe

pytestmark = pytest.mark.sanitizer
SOURCES = sorted((TESTS.parent / "native/platform").glob("*/*.c"))
FLAGS = ["-std=gnu11", "-O1", "-g", "-fno-omit-frame-pointer", "-pthread", "-fvisibility=hidden"]
CHECKS = {"asan": "address,undefined", "tsan": "thread"}
PROGRAMS = {
    "host interface": ["opencl_platform/host_api.py"],
    "random commands": ["random_commands.py", "platform", 0, 4],
    "faults": ["opencl_platform/fault_sweep.py", 3],
}
OURS = re.compile(r"(?:Direct leak|of size).*\n(?:.*#0 .*libsanitizer.*\n)?.*native/platform")
"""Python and the drivers have leaks of their own, in which the first caller is not the platform."""
PLANTED = """#include <pthread.h>
#include <stdlib.h>
#line 1 "native/platform/planted.c"
static void *volatile kept;
static void *lose(void *unused) {
    for (int i = 0; i < 100; i++) kept = malloc(64);
    return unused;
}
__attribute__((visibility("default"))) void plant(void) {
    pthread_t other;
    if (!pthread_create(&other, 0, lose, 0)) pthread_join(other, lose(0));
}"""


@pytest.fixture(scope="module", params=CHECKS)
def checked(request, tmp_path_factory):
    """The words that put a command on a platform with that sanitizer."""
    folder, name = tmp_path_factory.mktemp("checked"), request.param
    flags = [*FLAGS, f"-fsanitize={CHECKS[name]}", "-shared", "-fPIC", "-Wl,-Bsymbolic,-z,nodelete"]
    (planted := folder / "planted.c").write_text(PLANTED)
    subprocess.run(
        [tool("gcc"), *flags, *SOURCES, planted, "-o", folder / "checked.so"], check=True
    )
    (folder / "checked.icd").write_text(f"{folder}/checked.so\n")
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={file}"], text=True).strip()
        for file in (f"lib{name}.so", "libstdc++.so.6")
    ]
    settings = [f"LD_PRELOAD={' '.join(runtimes)}", f"OCL_ICD_VENDORS={folder}/"]
    settings += ["ASAN_OPTIONS=alloc_dealloc_mismatch=0", "LSAN_OPTIONS=exitcode=0"]
    settings += ["TSAN_OPTIONS=exitcode=0:ignore_noninstrumented_modules=1:die_after_fork=0"]
    return ["setarch", "--addr-no-randomize", "env", *settings]


@pytest.mark.parametrize("mode", ["0", "pieces"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_on_a_card_beside_a_cpu(with_card, checked, program, mode):
    with_card()
    path, *args = PROGRAMS[program]
    result = on_platform([*checked, sys.executable, TESTS / path, *args], mode=mode)
    assert launches(result) and "runtime error" not in result.stderr
    assert not (found := OURS.search(result.stderr)), result.stderr[found.start() :][:4000]


def test_a_planted_leak_or_race_is_found(with_card, checked):
    with_card()
    code = "import ctypes; ctypes.CDLL(os.environ['OCL_ICD_VENDORS'] + 'checked.so').plant()"
    assert OURS.search(on_platform([*checked, *script(code)]).stderr)


def test_damaged_records_and_binaries_are_read_safely(tmp_path):
    ways, access = (0, 64, 0, 0, 8, 0, 0, 0) * 2, (0, 1, 0, 7, 32, 0, 31, 1, 0)
    shape, cut = (1, 64, *[0] * 8), (0, 8, 1, (1, 1), access, "")
    facts = [records.Function(name, 1, 0, 0, 4, 0, 1, 0, 0, "", "") for name in ("k", "")]
    facts += [records.Plan("k", 1, shape, (0, 4), 0, ways, ways, *cut)]
    leases = records.Lease(1, 0, 9, 9, 9, 9, (1, 2)), records.Help(2, 1, 1), records.Recall(1, 0, 0)
    advice = records.Times(1, (5, 5)), records.Prepare(1, 1), records.Probe(1, 1, 1, 0)
    part = bytes(Recipe("compile", '-I"a" -cl-std=CL2', ('#include "h"', "h", "cl_khr_fp16")))
    seeds = [records.pack(records.Analysis(3, "", b"{}"), *facts), records.pack(*leases, *advice)]
    seeds += [b"hetsched program 1\0" + recipe for recipe in (part, b"link\0\0002\0" + 2 * part)]
    for number, seed in enumerate(seeds):
        records.write_checked(tmp_path / f"seed-{number}", seed)
    flags = [*FLAGS, "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    fuzzer, source = tmp_path / "fuzz", TESTS / "opencl_platform/fuzz.c"
    subprocess.run([tool("gcc"), *flags, *SOURCES, source, "-o", fuzzer], check=True)
    accepted = subprocess.check_output([fuzzer, "200000", *tmp_path.glob("seed-*")]).split()
    assert min(map(int, accepted)) > 100_000

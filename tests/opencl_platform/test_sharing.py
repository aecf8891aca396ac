"""One queue's work on several devices, and the kernels that must keep to one."""

import pytest
from platform_support import launches, on_platform, sharers

HASH = """
source = '''kernel void hash(global uint *y, uint rounds) {
    uint h = get_global_id(0);
    for (uint i = 0; i < rounds; i++) h = (h ^ h >> 15) * 2246822519u + get_global_size(0);
    y[get_global_id(0)] += h;
    EXTRA
}'''
def expected(n, rounds):
    h = np.arange(n, dtype="u4")
    for _ in range(rounds): h = (h ^ h >> 15) * np.uint32(2246822519) + np.uint32(n)
    return h
"""
UNTIL_SPLIT = """
hash, y, turns = kernel(source), buffer(np.zeros(1 << 14, "u4")), 0
for _ in ever():
    (event := hash(queue, (1 << 14,), None, y, np.uint32(2000))).wait()
    times, turns = event.profile, turns + 1
    assert times.queued <= times.submit <= times.start < times.end
    if shared() >= 3 or turns == int(os.environ.get("MOST", 0)): break
assert (read(y) == expected(1 << 14, 2000) * np.uint32(turns)).all()"""


def test_a_long_launch_is_split_and_the_next_run_starts_with_its_plan(bed, tmp_path):
    code = HASH.replace("EXTRA", "") + UNTIL_SPLIT
    assert len(sharers(on_platform(code))) == 2
    assert len(sharers(on_platform(code, HETSCHED_PLATFORM_LOG=str(log := tmp_path / "log")))) == 2
    assert "ran slabs" in log.read_text() and "planner" not in log.read_text()
    assert not sharers(on_platform(code, "--no-split", MOST="30"))


def test_a_known_kernel_gets_a_plan_for_a_new_size(bed):
    code = """
k, y = kernel("kernel void k(global uint *y) { y[get_global_id(0)]++; }"), np.zeros(SIZE, "u4")
k(queue, y.shape, (16,), y := buffer(y))
assert (read(y) == 1).all()"""
    for size in ("1024", "2048"):
        assert len(sharers(on_platform(code.replace("SIZE", size), mode="pieces"))) == 2


def test_independent_launches_of_one_queue_run_side_by_side(bed):
    code = """
hash, turns = kernel(source), 0
ys = [buffer(np.zeros(1 << 12, "u4")) for _ in range(30)]
for _ in ever():
    events = [hash(queue, (1 << 12,), None, y, np.uint32(1000)) for y in ys]
    events[-1].wait()
    assert not any(event.command_execution_status for event in events)
    starts, turns = [event.profile.start for event in events], turns + 1
    if starts != sorted(starts): break
assert all((read(y) == expected(1 << 12, 1000) * np.uint32(turns)).all() for y in ys)"""
    assert len(launches(on_platform(HASH.replace("EXTRA", "") + code, "--no-split"))) == 2


@pytest.mark.parametrize(
    "extra, why",
    [
        ("local volatile uint t[64]; t[get_local_id(0)] = h; y[0] |= 0 & t[0];", "in step"),
        ("\n#ifdef POCL_DEVICE_ADDRESS_BITS\ny[0] += 0 * h;\n#endif\n", "different branches"),
    ],
    ids=["in step", "branches"],
)
def test_a_kernel_that_depends_on_its_device_stays_there(bed, extra, why):
    code = """
hash, y = kernel(source), buffer(np.zeros(256, "u4"))
for _ in range(4): hash(queue, (256,), (64,), y, np.uint32(1)).wait()"""
    result = on_platform(HASH.replace("EXTRA", extra) + code, mode="pieces")
    assert len(launches(result)) == 1 and not sharers(result) and why in result.stderr


def test_a_kernel_that_uses_an_atomics_result_stays_whole(bed):
    code = """
k = kernel("kernel void k(global uint *y) { y[1 + atomic_inc(y)] = 1; }")
k(queue, (256,), (16,), y := buffer(np.zeros(257, "u4")))
assert read(y).tolist() == [256] + [1] * 256"""
    assert not sharers(on_platform(code, mode="pieces"))


def test_an_open_local_size_is_the_librarys_on_every_device(bed):
    code = """
from hetsched.execution.launches.sizes import fixed_local_size
k = kernel("kernel void k(global int *y) { for (int d = 0; d < 3; d++) y[d] = get_local_size(d); }")
y = buffer(np.zeros(3, "u4"))
for size in [(7,), (1000,), (4096,), (30011,), (48, 100), (1, 5000), (4, 4, 128), (64, 64, 9)]:
    for _ in range(2):
        k(queue, size, None, y)
        assert tuple(read(y)[: len(size)]) == fixed_local_size(size, 256), size"""
    assert len(launches(on_platform(code, mode="1"))) == 2


def test_pyopencls_own_kernels_are_split(bed):
    code = """
import pyopencl.array as arrays, pyopencl.clmath as clmath
x = arrays.to_device(queue, values := np.arange(100_003, dtype="f"))
for _ in ever():
    assert np.allclose(clmath.sqrt(x).get(), np.sqrt(values))
    if shared(): break"""
    assert len(sharers(on_platform(code, mode="pieces"))) == 2


def test_headers_mean_what_they_do_to_a_compiler(bed, tmp_path):
    files = {
        "new/config.h": b"#define ANGLED 1",
        "lib/config.h": b"#define ANGLED 2",
        "lib/angled.h": b"#include <config.h>",
        "lib/self.h": b'#ifndef P\n#define P\n#include "self.h"\n#else\n#define TWICE 1\n#endif',
        "lib/latin.h": b'constant char name[] = "\xe9\xc2\xa0";',
        "far/target.h": b'#include "near.h"',
        "far/near.h": b"#define NEAR 2",
        "lib/near.h": b"#define NEAR 1",
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data + b"\n")
    (tmp_path / "lib/link.h").symlink_to(tmp_path / "far/target.h")
    source = "".join(f'#include "{name}.h"\n' for name in ("angled", "self", "latin", "link"))
    source += "kernel void k(global uint4 *y) { *y = (uint4)(ANGLED, TWICE, NEAR, sizeof name); }"
    code = f"""
os.chdir({str(tmp_path)!r})
k = cl.Program(context, {source!r}).build("-I new -I lib").k
for _ in range(2):
    k(queue, (1,), None, y := buffer(np.zeros(4, "u4")))
    assert read(y).tolist() == [1, 1, 1, 4]"""
    assert len(launches(on_platform(code, mode="1", PYOPENCL_NO_CACHE="1"))) == 2

"""One launch on several devices gives what it gives on one."""

import concurrent.futures
import dataclasses
import random
import threading

import numpy as np
import pyopencl as cl
import pytest
from fake_gpu import with_fake_gpus
from random_kernels import random_kernel
from support import KERNELS, PATIENCE, blocked, validated

import hetsched
from hetsched.errors import DriverError
from hetsched.opencl import discovery
from hetsched.opencl.driver import Driver
from hetsched.replay import replay
from hetsched.suite.cases import make_cases
from hetsched.suite.watching import Watcher

IDS = """
#define ASK(f) for (int e = 0; e < d; e++) *out++ = f(e);
void ask(global uint *out) {
    ASK(get_global_id) ASK(get_group_id) ASK(get_local_id) ASK(get_num_groups)
    ASK(get_global_size) ASK(get_local_size) ASK(get_global_offset)
    *out = get_work_dim();
}
kernel void ids(global uint *out) {
    size_t at = 0;
    for (int e = 2; e >= 0; e--)
        at = at * get_global_size(e) + get_global_id(e) - get_global_offset(e);
    ask(out + 22 * at);
}"""
HEAT = """
kernel void heat(global uint *out, global const uint *in, int n) {
    int x = get_global_id(0), y = get_global_id(1);
    out[y * n + x] = in[max(y - 1, 0) * n + x] * 3 + in[min(y + 1, n - 1) * n + x];
}"""


@pytest.fixture
def twins(drivers, monkeypatch):
    """A runtime on two contexts of one driver, with separate buffers."""
    one = next(driver for driver in drivers if driver.device.kind == "cpu")
    twin = dataclasses.replace(one.device, id="twin", resources=frozenset(["twin"]))
    other = Driver(twin, one.facts, one.context.devices[0], (), one._opening)
    other.open()
    monkeypatch.setattr(discovery, "open_drivers", lambda *_: [one, other])
    with validated(), hetsched.Runtime(zero_copy=False) as rt:
        yield rt


def devices_of(job):
    job.result(PATIENCE)
    return {part.device for part in job.parts}


@pytest.mark.parametrize(
    ("size", "local", "offset"),
    [((64,), (4,), (5,)), ((32, 2), (2, 2), None), ((2, 4, 24), (2, 1, 3), (1, 2, 3))],
)
def test_pieces_see_the_whole_launch(rt, size, local, offset):
    ids, (whole, split) = rt.program(IDS, "-Dd=3").ids, np.zeros((2, np.prod(size), 22), np.uint32)
    one = ids(size, local, whole, global_offset=offset, device=rt.devices[1])
    job = ids(size, local, split, global_offset=offset, split=True)
    assert devices_of(job) == set(rt.devices) and devices_of(one) == {rt.devices[1]}
    assert np.array_equal(whole, split)
    groups = np.prod(size) // np.prod(local)
    assert sum(part.groups for part in job.parts) == groups
    assert [(part.groups, part.seconds) for part in one.parts] == [(groups, one.seconds)]
    done = {d: sum(part.groups for part in job.parts if part.device == d) for d in rt.devices}
    assert done[job.device] == max(done.values()) and "pieces" in job.reason


@with_fake_gpus(cards=2)
def test_linear_ids_and_a_local_size_that_is_left_open(gpus):
    source = """kernel void k(global uint *y) {
        y[get_global_linear_id()] = get_global_id(0) + 1000 * get_global_id(1)
            + (get_group_id(1) * get_local_size(1) + get_local_id(1) + 7 != get_global_id(1));
    }"""
    with validated(), hetsched.Runtime("gpu") as rt:
        y = np.zeros((90, 50), np.uint32)
        job = rt.program(source, "-cl-std=CL3.0").k(
            (50, 90), None, y, global_offset=(2, 7), split=True
        )
        assert len(devices_of(job)) == 2
        assert np.array_equal(y, np.arange(2, 52) + 1000 * np.arange(7, 97)[:, None])


@pytest.mark.parametrize(
    "body",
    [
        "y[i] += x[i];",
        "y[x[i]] = i;",  # a scatter
        "y[n - 1 - i] = x[i];",
        "if (i % 2) y[i] = y[i - 1] + y[(i + 1) % n];",  # reads what other pieces leave alone
        "y[(i % 64) * (n / 64) + i / 64] = i;",
        "((global uchar *)y)[x[i]] = i;",  # two devices write in one word
        "if (x[i] == 5) y[0] = 0x7fc00000; else if (x[i] == 6) y[n - 1] = 0x80000000;",
        "if (x[i] < 1800) ((global odd *)y)[x[i]].v[0] = ((global odd *)y)[x[i]].v[1] = ~i;",
        "if (i < n / 4) ((global uint4 *)y)[i].wzyx[0] = i;",
        "y[(ushort)(i * 17) % n] = 1;",
    ],
)
def test_results_are_those_of_the_whole_launch(rt, body):
    head = "typedef struct __attribute__((packed)) { uchar tag; int v[2]; } odd;"
    head += "kernel void k(global uint *y, global const uint *x, int n)"
    kernel, n = rt.program(f"{head} {{ int i = get_global_id(0); {body} }}").k, 4096
    x, start = (
        np.random.default_rng(0).permutation(n).astype(np.uint32),
        np.arange(n, dtype=np.uint32),
    )
    kernel((n,), None, expected := start.copy(), x, n, device=rt.devices[1]).result()
    outputs = {
        "numpy": start.copy(),
        "strided": np.repeat(start, 2)[::2],
        "swapped": start.astype(">u4"),
        "managed": rt.array(start),
        "slice": rt.array(np.uint32([9, *start, 9]))[1:-1],
    }
    is_odd = "odd" in body or "wzyx" in body
    for name, y in outputs.items():
        job = kernel((n,), None, y, rt.array(x), n, split=True)
        assert len(devices_of(job)) == 2 or (is_odd and "one known width" in job.reason)
        assert np.array_equal(np.asarray(y), expected), name


def test_arrays_that_alias(rt, prog):
    values = np.arange(4097, dtype=np.uint32)
    for make in (np.array, rt.array):
        a = make(values)
        prog.mix_in((4096,), None, a, a, 1, split=True)
        prog.copy((4096,), None, a[1:], a[:-1], split=True).result()
        assert np.array_equal(np.asarray(a)[1:], 4 * values[:-1] + 1)


def test_images_local_memory_and_empty_arguments(rt):
    source = """
    kernel void k(global float *y, read_only image2d_t image, local float *t, global int *none) {
        t[get_local_id(0)] = read_imagef(image, (int2)(get_global_id(0), get_global_id(1))).x;
        barrier(CLK_LOCAL_MEM_FENCE);
        y[get_global_id(1) * 8 + get_global_id(0)] = t[7 - get_local_id(0)];
    }"""
    pixels, y = (
        np.random.default_rng(0).random((64, 8, 4), np.float32),
        np.zeros((64, 8), np.float32),
    )
    job = rt.program(source).k(
        (8, 64), (8, 1), y, pixels, cl.LocalMemory(32), np.int32([]), split=True
    )
    assert len(devices_of(job)) == 2 and np.array_equal(y, pixels[:, ::-1, 0])


def test_random_kernels_match_bit_for_bit_on_two_instances_of_one_driver(twins, seed):
    rng, names = random.Random(seed), [f"k{i}" for i in range(16)]
    program = twins.program("\n".join(random_kernel(rng, name) for name in names))
    for name in names:
        whole = np.zeros(4096, np.uint32)
        split = rng.choice([np.zeros, twins.zeros])(4096, np.uint32)
        program[name]((256,), (8,), whole, 9, split=False)
        assert len(devices_of(program[name]((256,), (8,), split, 9, split=True))) == 2
        twins.wait()
        assert np.array_equal(whole, np.asarray(split)), name


@with_fake_gpus(cards=3)
def test_three_devices_share_a_launch(gpus):
    with validated(), hetsched.Runtime("gpu") as rt:
        bump, a = rt.program(KERNELS).bump, rt.zeros(4096, np.uint32)
        assert all(len(devices_of(bump((4096,), (16,), a, split=True))) == 3 for _ in range(9))
        assert (a.get() == 9).all()


def test_the_suite_matches_bit_for_bit_on_two_instances_of_one_driver(twins):
    rt, compared = twins, set()

    def compare(launch):
        key = launch.source, launch.kernel
        kernel, results = rt.program(launch.source, launch.options)[launch.kernel], []
        if (
            key in compared
            or not kernel._info.splittable
            or launch.global_size == launch.local_size
        ):
            return
        for split in (False, True):
            copies = {id(a): a.get() for a in launch.args if isinstance(a, hetsched.Array)}
            copies |= {id(a): a.copy() for a in launch.args if isinstance(a, np.ndarray)}
            args = [copies.get(id(a), a) for a in launch.args]
            job = kernel(launch.global_size, launch.local_size, *args, split=split)
            job.result()
            results.append([copy.tobytes() for copy in copies.values()])
        assert results[0] == results[1], launch.kernel
        if len(devices_of(job)) == 2:
            compared.add(key)

    with rt.pinned(rt.devices[0]), concurrent.futures.ThreadPoolExecutor(1) as unpinned:
        for case in make_cases(sizes=["small"]):
            watcher = Watcher(rt, lambda launch: unpinned.submit(compare, launch).result())
            assert case.matches(case.run(watcher))
    assert len(compared) >= 20


@with_fake_gpus(cards=2, item_seconds=4e-7)
def test_a_chain_is_split_unasked_and_exchanges_only_its_halos(gpus):
    n, steps = 512, 12
    start = expected = np.arange(n * n, dtype=np.uint32).reshape(n, n)
    with validated(), hetsched.Runtime("gpu") as rt:
        heat, grids = rt.program(HEAT).heat, [rt.array(start), rt.array(start)]
        jobs = [heat((n, n), None, grids[1 - i % 2], grids[i % 2], n) for i in range(steps)]
        for _ in range(steps):
            padded = np.pad(expected, ((1, 1), (0, 0)), "edge")
            expected = padded[:-2] * 3 + padded[2:]
        assert np.array_equal(grids[0].get(), expected)
        # On a busy machine a step may rightly run whole, or move its cut.
        split = [job for job in jobs if len(devices_of(job)) == 2]
        assert len(split) >= steps // 2
        assert min(sum(part.moved_bytes for part in job.parts) for job in split) == 2 * 2 * 4 * n
        # Its pieces have taught the time of a whole launch.
        for prediction in heat.predict((n, n), None, start.copy(), start, n).values():
            assert prediction.seconds > 0.9 * n * n * 4e-7
        for how in ({"split": False}, {"device": "gpu"}):
            assert len(devices_of(heat((n, n), None, *grids, n, **how))) == 1
        with rt.pinned():
            assert len(devices_of(heat((n, n), None, *grids, n))) == 1
    again = replay(run="last", oracle=True, policies="throughput")
    assert again.jobs == steps + 3
    with hetsched.Runtime("gpu", split=False) as rt:
        heat, args = rt.program(HEAT).heat, ((n, n), None, start.copy(), start, n)
        assert len(devices_of(heat(*args))) == 1 and len(devices_of(heat(*args, split=True))) == 2


@with_fake_gpus(cards=2)
def test_an_untried_device_is_probed_with_a_small_piece(gpus):
    source = """kernel void k(global float *y, int rounds) {
        float x = 0;
        for (int i = 0; i < rounds && x < 9; i++) x += 1 + erf(x);
        y[get_global_id(0)] = x;
    }"""
    n = 1 << 16
    with validated(), hetsched.Runtime("gpu") as rt:
        kernel, (slow, fast) = rt.program(source).k, rt.devices
        gpus.cards[0].item_seconds, gpus.cards[1].item_seconds = 4 / n, 0.2 / n
        kernel((n,), None, y := rt.zeros(n, np.float32), 1000, device=fast).result()
        y.fill(0)
        with blocked(rt, devices=[fast]):
            job = kernel((n,), None, y, 1000)
            while not gpus.cards[0].launches > 1 and not job.done():
                threading.Event().wait(0.01)
        assert devices_of(job) == {slow, fast} and job.device == fast and y.get().all()
        groups = [part.groups for part in job.parts if part.device == slow]
        assert groups[0] <= sum(part.groups for part in job.parts) / 16


@pytest.mark.parametrize(
    ("body", "cause"), [("atomic_inc(y);", "atomic_inc"), ('if (y[0] > 99) printf("!");', "printf")]
)
def test_an_unsafe_kernel_runs_whole_and_says_why(rt, body, cause):
    kernel, y = rt.program(f"kernel void k(global int *y) {{ {body} }}").k, np.zeros(1, np.int32)
    with pytest.raises(hetsched.HetschedError, match=f"cannot be split.*{cause}"):
        kernel((64,), (1,), y, split=True)
    job = kernel((64,), (1,), y)
    assert len(devices_of(job)) == 1 and cause in job.reason


def test_what_cannot_be_divided(rt, prog):
    y = np.zeros(64, np.uint32)
    with pytest.raises(hetsched.ArgumentError, match="split must be"):
        prog.bump((64,), None, y, split="yes")
    with pytest.raises(hetsched.HetschedError, match="local size differs"):
        prog.bump((64,), lambda device: (2 + 2 * rt.devices.index(device),), y, split=True)
    assert len(devices_of(prog.bump((16,), (16,), y, split=True))) == 1
    assert devices_of(prog.bump((64,), None, y, split=True, device=rt.devices[1])) == {
        rt.devices[1]
    }
    assert prog.bump((0,), None, y, split=True).result() is None
    rt.submit(lambda queue, y: prog.bump((64,), None, y, split=True).result(), y).result()
    assert y.tolist() == [3] * 16 + [2] * 48


def test_devices_on_the_same_hardware_do_not_split(drivers, open_runtime, monkeypatch):
    twin = dataclasses.replace(drivers[1].device, resources=drivers[0].device.resources)
    monkeypatch.setattr(drivers[1], "device", twin)
    job = open_runtime().program(KERNELS).bump((64,), None, np.zeros(64, np.uint32), split=True)
    assert len(devices_of(job)) == 1 == len(job.parts)


@pytest.mark.parametrize("refused", range(3))
def test_a_piece_that_is_refused_runs_elsewhere(rt, prog, drivers, monkeypatch, refused):
    launch, calls = drivers[refused % 2].launch, iter(range(10**6))

    def refusing(*args):
        if next(calls) >= refused // 2:
            raise DriverError("refused", drivers[refused % 2].device.id, job_specific=True)
        return launch(*args)

    monkeypatch.setattr(drivers[refused % 2], "launch", refusing)
    for y in (np.ones(4096, np.uint32), rt.array(np.ones(4096, np.uint32))):
        prog.bump((4096,), None, y, split=True).result(PATIENCE)
        assert (np.asarray(y) == 2).all()


@with_fake_gpus(cards=2)
def test_whichever_call_or_command_fails_the_result_is_right_or_an_error(gpus):
    source = (
        KERNELS
        + "kernel void scatter(global uint *y, global uint *x) { y[x[get_global_id(0)]] += 1; }"
    )
    order, outcomes = np.arange(256, dtype=np.uint32)[::-1], set()
    with validated(), hetsched.Runtime("gpu") as rt:
        program = rt.program(source)
        program.bump((256,), (16,), order.copy(), split=True).result()
        for counter, fault in (("calls", "fail_call"), ("commands", "fail_command")):
            for nth in range(1, 60):
                a, y = rt.array(order), np.zeros(256, np.uint32)
                setattr(gpus, fault, getattr(gpus, counter) + nth)
                program.bump((256,), (16,), a, split=True)
                program.scatter((256,), (16,), a, order, split=True)
                error = program.copy((256,), (16,), y, a, split=True).exception(PATIENCE)
                setattr(gpus, fault, 0)
                assert isinstance(error, hetsched.HetschedError) or np.array_equal(y, order + 2)
                outcomes.add(error is None)
                rt._engine.wait()
                rt._engine.take_unread()
    assert outcomes == {True, False}


def test_a_launch_that_has_begun_cannot_be_cancelled_and_is_ordered(rt, prog):
    a = rt.zeros(4096, np.uint32)
    for device in rt.devices:
        prog.bump((4096,), None, a, device=device).result()
    with blocked(rt, devices=rt.devices[:1]):
        job = prog.bump((4096,), None, a, split=True)
        after = prog.mix_in((4096,), None, a, a, 0)
        while not job.running():
            threading.Event().wait(0.01)
        assert not job.cancel() and not job.done() and job.parts == []
    assert not concurrent.futures.wait([job, after], PATIENCE).not_done
    assert (a.get() == 12).all()


def test_split_launches_from_several_threads(rt, prog):
    def chain(seed):
        rng, a = random.Random(seed), rt.zeros(1024, np.uint32)
        for _ in range(15):
            prog.bump((1024,), (16,), a, split=rng.choice([True, True, None]))
        return a.get()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all((result == 15).all() for result in pool.map(chain, range(4)))

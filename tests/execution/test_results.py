"""Wherever work is placed, its result is one that a single device could have given."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from support import KERNELS, PATIENCE

import hetsched
from hetsched.opencl import preludes

BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"


def with_tile(body, tile="local int s[512]"):
    return f"""int next(local int *p) {{ return p[1]; }}
    kernel void k(global int *a, int n) {{
        {tile}; int t = get_local_id(0), x = 0; s[t] = a[get_global_id(0)]; {BARRIER}
        {body.replace("@", BARRIER)} {BARRIER} a[get_global_id(0)] = s[0] + x;
    }}"""


@pytest.mark.parametrize(
    "body",
    [
        "if (t < 4) { s[t] += s[t + 4]; s[t] += s[t + 2]; }",
        "for (int d = 16; d; d /= 2) if (t < d) s[t] += s[t + d];",
        "for (int d = 1; d < n; d *= 2) { if (t >= d) s[t] += s[t - d]; @ }",
        "if (t == 0) s[0] = n; x = s[0];",
        "s[t] = n; mem_fence(CLK_LOCAL_MEM_FENCE); x = s[t ^ 1];",
        "s[t] = n; x = next(s + t);",
        "local int *p = s + t; *p = 0; atomic_inc(s + a[t]);",
        "for (int i = 0; i < n; i++) { x += s[t + 1]; @ s[t] = x; }",
        "int y = get_local_id(1); s[16 * y + t] = n; x = s[16 * t + y];",
        "vstore2((int2)n, t, s); x = s[t];",
        "x = ((volatile local int *)s)[t];",
        "((volatile global int *)a)[t] = 1;",
    ],
)
def test_work_items_that_count_on_running_in_step_are_found(body):
    info = hetsched.analyze(with_tile(body))["k"]
    assert info.why_fixed and not info.splittable
    with pytest.raises(hetsched.VariantError):
        hetsched.coarsen(with_tile(body), "k", 2)


@pytest.mark.parametrize(
    "body",
    [
        "for (int d = get_local_size(0) / 2; d; d >>= 1) { if (t < d) s[t] += s[t + d]; @ }",
        "for (int d = 1; d < n; d *= 2) { if (t % (2 * d) == 0) s[t] += s[t + d]; @ }",
        "for (int d = 1; d < n; d *= 2) { int i = 2 * d * t; if (i < n) s[i] += s[i + d]; @ }",
        "for (int d = 1; d < n; d *= 2) { x = t >= d ? s[t - d] : 0; @ s[t] += x; @ }",
        "for (int i = t; i < n; i += get_local_size(0)) s[i] += 1;",
        "if (t == 0) for (int i = 1; i < n; i++) s[0] += s[i];",
        "atomic_inc(s + a[t]); atomic_add((volatile local int *)s, 2);",
        "int y = get_local_id(1); s[n * y + t] += 1;",
    ],
)
def test_kernels_that_keep_to_their_barriers_stay_free(body):
    assert hetsched.analyze(with_tile(body))["k"].splittable


def test_such_a_kernel_stays_on_one_device_and_says_why(rt):
    kernel = rt.program(with_tile("", "volatile local int s[64]")).k
    jobs = [kernel((1 << 14,), (32,), np.ones(1 << 14, np.int32), 1) for _ in range(24)]
    rt.wait()
    assert {part.device for job in jobs for part in job.parts} == {rt.devices[0]}
    assert f"stays on {rt.devices[0].id}, since it uses volatile" in jobs[0].reason
    kernel((256,), (64,), np.ones(256, np.int32), 1).result(PATIENCE)  # past the limit on rusticl


def test_a_kernel_that_sees_its_groups_gets_the_same_ones_everywhere(rt):
    source = "kernel void k(global int *a) { a[get_global_id(0)] = get_local_size(0); }"
    kernel, found = rt.program(source).k, np.zeros((3, 3 << 12), np.int32)
    for row, how in zip(
        found, [*({"device": d} for d in rt.devices), {"split": True}], strict=True
    ):
        kernel(row.shape, None, row, **how).result(PATIENCE)
    assert len(np.unique(found)) == 1


@pytest.mark.parametrize(
    ("type", "value"),
    [
        ("ulong", "i * 0x100000001UL"),
        ("uint2", "(uint2)(i % 2 * i, (1 - i % 2) * i)"),
        ("Triple", "(Triple){i % 2 * i, (1 - i % 2) * i, 0}"),
    ],
)
@pytest.mark.parametrize("detour", ["", "goto on; on:"])
def test_a_race_leaves_a_value_that_some_work_item_wrote(open_runtime, type, value, detour):
    source = f"""typedef struct {{ uint a, b, c; }} Triple;
    kernel void k(global uchar *out, global const int *to) {{
        uint i = get_global_id(0); {detour} ((global {type} *)out)[to[i]] = {value};
    }}"""
    kernel, n, size = (
        open_runtime(zero_copy=False).program(source).k,
        4096,
        12 if "T" in type else 8,
    )
    every, raced = np.zeros((n, size), np.uint8), np.zeros((64, size), np.uint8)
    kernel((n,), (64,), every, np.arange(n, dtype=np.int32), split=False).result(PATIENCE)
    to = np.random.default_rng(0).integers(0, 64, n, np.int32)
    (job := kernel((n,), (32,), raced, to, split=True)).result(PATIENCE)
    assert all((every[to == at] == cell).all(1).any() for at, cell in enumerate(raced))
    assert (len(job.parts) == 1) == bool(detour)


def test_a_field_is_not_taken_for_its_namesake_in_an_inner_struct(open_runtime):
    source = """typedef struct { struct { float x, y; } vel; float x, y; } Particle;
    kernel void k(global float *a) { ((global Particle *)a)[get_global_id(0)].x = 1; }"""
    data = np.zeros((4096, 4), np.float32)
    open_runtime(zero_copy=False).program(source).k((4096,), (64,), data, split=True).result()
    assert (data == [0, 0, 1, 0]).all()


def test_a_pyopencl_array_is_seen_in_memory_order_and_its_views_share_it(rt, drivers):
    source = """kernel void k(global int *a, global int *b, global const int *c) {
        int i = get_global_id(0); a[2 * i] = i; b[2 * i + 1] = 10 + c[2 * i];
    }"""
    kernel, array = rt.program(source).k, cla.zeros(drivers[0].queue, (2, 3), np.int32, order="F")
    kernel((3,), None, array, array.T, array.reshape(6, order="F")).result()
    assert array.get().tolist() == [[0, 1, 2], [10, 11, 12]]
    flat = array.T.ravel()
    with pytest.raises(hetsched.ArgumentError, match="overlaps"):
        kernel((2,), None, flat[:4], flat[2:], flat)


def test_approximate_functions_are_as_accurate_as_on_the_best_device(rt):
    results = np.empty((2, len(preludes.APPROXIMATE), len(preludes.SAMPLES)), np.float32)
    kernel = rt.program(preludes.ACCURACY_SOURCE).accuracy
    for device, result in zip(rt.devices, results, strict=True):
        kernel(preludes.SAMPLES.shape, None, result, preludes.SAMPLES, device=device).result()
    best = {n: min(d.errors[n] for d in rt._drivers) for n in preludes.APPROXIMATE}
    for errors in map(preludes.errors_of, results):
        assert all(errors[name] <= max(2e-6, 2 * best[name]) for name in best)


def test_what_a_function_holds_counts_like_its_arguments(rt, drivers):
    first, second = rt.devices
    program = rt.submit(lambda queue: cl.Program(queue.context, KERNELS).build(), device=second)
    bump, held = cl.Kernel(program.result(), "bump"), cla.zeros(drivers[0].queue, 4, np.uint32)

    def with_both(queue):
        bump(queue, (4,), None, held.data)

    def through_a_helper(queue):
        with_both(queue)

    assert {rt.submit(with_both).exception() for _ in range(3)} == {None}
    assert held.get().tolist() == [3] * 4
    for function, device in ((with_both, first), (through_a_helper, None)):
        with pytest.raises(hetsched.ArgumentError, match="cannot move"):
            rt.submit(function, device=device)
    foreign = cl.Program(context := cl.Context(drivers[0].context.devices), KERNELS).build()
    with pytest.raises(hetsched.ArgumentError, match="not this runtime's"):
        rt.submit(lambda queue: foreign.bump(queue, (4,), None, None))
    assert foreign.context == context

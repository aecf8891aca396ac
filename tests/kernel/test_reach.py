"""What is proved about addresses, against what the kernels really touch."""

import random

import numpy as np
import pytest
from random_kernels import random_kernel

import hetsched
from hetsched.kernel.analysis import read_valid_program
from hetsched.kernel.reach import Call, Reach, accesses_along, overwritten

HEAD = "kernel void k(global float *y, global const float *x, int n)"
IDS = "int i = get_global_id(0), j = get_global_id(1);"
HELPERS = "int at(int a, int b, int n) { return clamp(a, 0, n - 1) * n + clamp(b, 0, n - 1); }"
N, BYTES = 60, 4 * 60 * 60


def module_of(body):
    return read_valid_program(f"{HELPERS} {HEAD} {{ {IDS} {body} }}", "").module


def call(size=64):
    return Call("k", (size, size), (8, 8), None, ((2, N),))


@pytest.mark.parametrize(
    ("body", "rows_read"),
    [
        ("if (i < n && j < n) y[j * n + i] = x[j * n + i];", (16, 32)),
        (
            "if (i >= n || j >= n) return; y[j * n + i] = x[at(j - 1, i, n)] + x[at(j + 2, i, n)];",
            (15, 34),
        ),
        ("if (i < n) y[j * n + i] = x[(j > 0 ? j - 1 : 0) * n + i];", (15, 31)),
        ("if (i < n) for (int k = 0; k < n; k++) y[j * n + i] += x[j * n + k];", (16, 32)),
        ("if (i < n) for (int d = -2; d <= 2; d++) y[j * n + i] += x[at(j + d, i, n)];", (14, 34)),
        ("if (i < n / 4) vstore4(vload4(i, x + j * n), i, &y[j * n]);", (16, 32)),
        ("global float *row = y + (size_t)j * n; if (i < n) row[i] = x[(int)x[0]];", (0, N)),
    ],
)
def test_groups_with_rows_of_their_own(body, rows_read):
    accesses = accesses_along(module_of(body), call(), 1)
    y, x = Reach(accesses, [0], True), Reach(accesses, [1], False)
    assert y.is_separate and y.written(range(2, 4), BYTES) == (16 * 4 * N, 32 * 4 * N)
    assert x.touched(range(2, 4), BYTES) == tuple(4 * N * row for row in rows_read)


@pytest.mark.parametrize(
    "body",
    [
        "y[j * n + i] = 1;",  # the grid is wider than a row
        "if (i < n) y[i * n + j] = 1;",
        "if (i < n) y[(uchar)(j * n + i)] = 1;",
        "if (i < n) y[(int)x[j * n + i]] = 1;",
        "if (i < n) { y[j * n + i] = 1; if (x[0] == 7) y[0] = 2; }",
        "if (i < n) { int k = j * n + i, *p = &k; *p = 0; y[k] = 1; }",
        "if (i < n) { int k = j * n + i; while (x[k]) k++; y[k] = 1; }",
        "if (i < n) { int k = j * n + i; switch ((int)x[0]) { case 1: k = 0; } y[k] = 1; }",
        "if (i < n) { int k = j * n + i; again: y[k] = 1; if (x[k++]) goto again; }",
        "global float *all[1] = {y}; if (i < n) all[0][j * n + i] = 1;",
        "if (i < n) sincos(x[0], y);",
        "if (i < n) ((global float2 *)y)[j * n + i].x = y[j * n + i] = 1;",
    ],
)
def test_writes_that_only_look_separate(body):
    assert not Reach(accesses_along(module_of(body), call(), 1), [0], True).is_separate


@pytest.mark.parametrize(
    ("body", "size", "whole"),
    [
        ("y[j * n + i] = x[0];", N, True),
        ("if (i < n && j < n) y[i * n + j] = 1;", 64, True),
        (
            "if (i >= n || j >= n) return; if (x[i]) y[j * n + i] = 1; else y[j * n + i] = 2;",
            64,
            True,
        ),
        ("if (i < n / 4 && j < n) vstore4(0, j * (n / 4) + i, y);", 64, True),
        ("y[j * n + i] = 1;", 56, False),
        ("if (i < n - 1 && j < n) y[j * n + i] = 1;", 64, False),
        ("if (i != 7) y[j * n + i] = 1;", N, False),
        ("if (get_local_id(0)) y[j * n + i] = 1;", N, False),
        ("if (x[i] > 0) y[j * n + i] = 1;", N, False),
        ("if (x[i] > 0) return; y[j * n + i] = 1;", N, False),
        ("for (int k = 0; k < x[0]; k++) y[j * n + i] = 1;", N, False),
        ("x[0] > 0 && (y[j * n + i] = 1);", N, False),
        ("if (i < n / 2) ((global float2 *)y)[j * (n / 2) + i].x = 1;", N, False),
        ("y[(uchar)(j * n + i)] = 1;", N, False),
    ],
)
def test_outputs_that_are_overwritten_whole(body, size, whole):
    launch = call(size)._replace(local_size=None)
    assert overwritten(module_of(body), launch, {0: BYTES}) == ({0} if whole else set())


def test_random_kernels_write_only_where_they_are_said_to(open_runtime, seed):
    rng, rt, count, narrow = random.Random(seed), open_runtime(), 24, 0
    source = "\n".join(random_kernel(rng, f"k{i}") for i in range(count))
    module, program = read_valid_program(source, "").module, rt.program(source)
    for name in (f"k{i}" for i in range(count)):
        reach = Reach(
            accesses_along(module, Call(name, (64,), (8,), None, ((1, 9),)), 0), [0], True
        )
        for group in range(8):
            y = np.zeros(4096, np.uint32)
            program[name](
                (8,), (8,), y, 9, global_offset=(8 * group,), device=rt.devices[0]
            ).result()
            lo, hi = reach.written(range(group, group + 1), y.nbytes)
            assert not y[: lo // 4].any() and not y[-(-hi // 4) :].any(), name
            narrow += y.any() and hi - lo < y.nbytes // 8
    assert narrow > count


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("atomic_inc((global int *)y);", "atomic_inc"),
        ("atom_add((global int *)y, 1);", "atom_add"),
        ("__sync_fetch_and_add((global int *)y, 1);", "__sync_fetch_and_add"),
        ('printf("%d", i);', "printf"),
        ("y[i] = 1; mem_fence(CLK_GLOBAL_MEM_FENCE);", "mem_fence"),
        ("y[i] = 1; write_mem_fence(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);", "mem_fence"),
        ("while (!((volatile global float *)y)[0]) {}", "volatile"),
        ("typedef volatile float flag; while (!((global flag *)y)[0]) {}", "volatile"),
        ('__asm__("");', "cannot read"),
        ("volatile local int *p = 0; atomic_inc(p); mem_fence(CLK_LOCAL_MEM_FENCE);", ""),
        ("y[i] = 1; barrier(CLK_GLOBAL_MEM_FENCE); y[(int)x[i]] = 2;", ""),
    ],
)
def test_what_keeps_a_kernel_whole(body, cause):
    other = "kernel void other(volatile global int *a) { atomic_inc(a); }"
    found = hetsched.analyze(
        f"{other} void h(global float *y, global const float *x, int i) "
        f"{{ {body} }} {HEAD} {{ {IDS} h(y, x, i); }}"
    )
    assert found["k"].splittable == (not cause) and cause in found["k"].why_whole

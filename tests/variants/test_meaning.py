"""A rewrite keeps what the source means, or is refused."""

import numpy as np
import pytest
from differential import with_gcc

import hetsched
from hetsched.kernel.analysis import read_valid_program
from hetsched.variants.staging import staged

PAIR = "typedef struct { int re, im; } Pair; typedef int4 loose __attribute__((aligned(4)));"


def kernel(body, head=""):
    return f"{head}\n{PAIR} kernel void k(global int *a) {{ int i = get_global_id(0);\n{body}\n}}"


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("Pair z = {.im = 7}; a[i] = 10 * z.re + z.im;", 7),
        ("int t[] = {[2] = 5, 6, [0] = 1}; a[i] = t[0] + t[1] + 10 * t[3];", 61),
        ("char c = 1; a[i] = clz(+c);", 31),
        ("for (int k = 0, c = ';'; k < 3;) a[i] = ++k + c;", 62),
        ("uint2 v = 1; a[i] = as_long(v) >> 31;", 2),
    ],
)
def test_coarsening_keeps_the_meaning(rt, body, wanted):
    a = np.zeros(8, np.int32)
    rt.program(hetsched.coarsen(kernel(body), "k", 2)).k((4,), None, a).result()
    assert (a == wanted).all()


@pytest.mark.parametrize(
    ("body", "head"),
    [
        ("switch (i) { case 1 ... 3: a[i] = 1; }", ""),
        ("a[i] = __builtin_bit_cast(int, 1.0f + i);", ""),
        ("a[i] = (~0ULL + i) >> 60;", ""),
        ("a[i] = i ?: 4;", ""),
        ("a[i] = __builtin_convertvector((float2)i, int2).x;", ""),
        ("{\n#pragma OPENCL FP_CONTRACT OFF\na[i] = 0.1f * i + a[i]; }", ""),
        (
            "a[i] = N;",
            '#define N 1\n#pragma push_macro("N")\n#undef N\n#define N 2\n#pragma pop_macro("N")',
        ),
        ("typedef struct { int im, re; } Pair; Pair z = {1, 2}; a[i] = z.re;", ""),
        ("a[i] = (*(global loose *)(a + 1)).x;", ""),
        ("shaky t = i; a[i] = t;", "typedef volatile int shaky;"),
    ],
)
def test_what_the_tree_cannot_hold_is_refused(body, head):
    with pytest.raises(hetsched.VariantError):
        hetsched.coarsen(kernel(body, head), "k", 2)


@pytest.mark.parametrize(
    "update",
    [
        "if (a[i] > m[0]) m[0] = a[i];",
        "m[0] = m[0] < a[i] ? m[0] : a[i];",
        "m[0] = fmax(m[0], a[i]);",
    ],
)
def test_a_minimum_or_maximum_treats_nan_as_its_c_does(open_runtime, update):
    source = f"""#include <math.h>
    void f(int n, float a[n], float m[1]) {{ for (int i = 0; i < n; i++) {update} }}"""
    routine, numbers = open_runtime().loops(source), np.random.default_rng(0).random(5000, "f4")
    holed = np.where(np.arange(5000) % 1000 == 900, np.float32("nan"), numbers)
    for a, first in ((numbers, "nan"), (holed, 0.5), (holed * np.nan, "nan"), (holed * np.nan, 2)):
        wanted = with_gcc(source, "f", len(a), a, m := np.float32([first]))[2]
        routine(len(a), a, m).result()
        np.testing.assert_array_equal(m, wanted)


def test_a_staged_form_is_right_in_partly_filled_groups(open_runtime):
    source = """kernel void k(global int *o, global const int *a, int w, int h) {
        int x = get_global_id(0), y = get_global_id(1), s = 0;
        if (y < h) {
            if (x < w) { for (uchar k = 200; k < 255; k++) s += a[y + k]; o[y * 32 + x] = s; }
        }
    }"""
    rt, a = open_runtime(), np.arange(300, dtype=np.int32)
    form = rt.program(staged(read_valid_program(source, ""), "k", (16, 16), 16)).k
    wanted = np.zeros((32, 32), np.int32)
    wanted[:27, :20] = np.array([a[y + 200 : y + 255].sum() for y in range(27)])[:, None]
    for device in rt.devices:
        form((32, 32), (16, 16), got := np.zeros_like(wanted), a, 20, 27, device=device).result()
        assert np.array_equal(got, wanted)


@pytest.mark.parametrize(
    "body",
    ["+a[1]" * 50_000, ";" + "if (i) i++; else " * 20_000, "+" + "~" * 50_000 + "i"],
    ids=["sum", "else", "unary"],
)
def test_a_deep_nest_is_refused_and_crashes_nothing(body):
    with pytest.raises(hetsched.BuildError, match="nests deeper"):
        hetsched.analyze(kernel(f"a[0] = 1 {body};"))


def test_a_device_is_no_header():
    with pytest.raises(hetsched.BuildError, match="plain file"):
        hetsched.analyze(kernel("", '#include "/dev/zero"'))

import collections
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tool

import hetsched
from hetsched.kernel.footprint import footprint, whole_launch

ROOT = Path(__file__).parents[2]
HEAD = "kernel void k(global float *o, global const int *d, int n) { int i = get_global_id(0);"


def count(body, size=4096, local=64, n=1000, before="", **args):
    source = f"{before} {HEAD} {body} }}"
    return hetsched.explain(source, "k", size, local, {"n": n, **args}, "v100").counts


def executions(counts, array="o", kind="write"):
    return sum(a.as_written for a in counts.accesses if (a.array, a.kind) == (array, kind))


@pytest.mark.parametrize(
    ("body", "per_item"),
    [
        ("for (int j = 0; j < n; j++) o[j] = 0;", 1000),
        ("for (int j = n; j >= 0; j -= 3) o[j] = 0;", 334),
        ("for (int j = 0; j != n; j += 2) o[j] = 0;", 500),
        ("for (int j = 0; j < n; j++) for (int m = 0; m < j; m++) o[m] = 0;", 499_500),
        ("for (int j = 0; j < i; j++) o[j] = 0;", 2047.5),
        ("for (int j = i; j < 1000 * n; j += get_global_size(0)) o[j] = 0;", 1e6 / 4096),
        ("int j = 0; while (j < n) { o[j] = 0; j = j + 1; }", 1000),
        ("for (uint j = n; j-- > 0;) o[j] = 0;", 1000),
        ("int j = n; while (j--) o[j] = 0; for (; j < 0; j++) o[0] = 0;", 1001),
        ("int j = 0; do o[j] = 0; while (++j < n);", 1000),
        ("for (uint j = n - 1; j < n; j--) o[j] = 0;", 1000),
        ("if (i < 1000) for (int j = 0; j < n; j++) o[j] = 0;", 1e6 / 4096),
        ("int j = 0; do { o[j++] = 0; } while (j < -5);", 1),
        ("for (global float *p = o; p < o + n; p += 4) *p = 0;", 250),
        ("for (float t = 0; t < 10; t += 0.125f) o[i] = t;", 80),
        ("for (int s = 1; s < n; s *= 2) o[s] = 0;", 10),
        ("int j; for (j = 0; j < n; j++); for (int m = j; m < n + 7; m++) o[m] = 0;", 7),
        ("for (int j = 0; j < n; j++) { if (j == 3) return; o[j] = 0; }", 3),
        ("for (int j = 0; j < 8; j++) { if (j & 1) continue; o[j] = 0; }", 4),
        ("switch (i & 3) { case 0: o[0] = 1; case 1: o[1] = 1; break; default: return; }", 0.75),
        ("if (i & 1) goto end; o[i] = 0; end: o[0] = 1;", 1.5),
        ("int a[3] = {1, 2, 6}; a[1] += i & 1; for (int j = 0; j < a[1]; j++) o[j] = 0;", 2.5),
        ("int4 v = (int4)(1, 2, 3, 4).wzyx * 2; v.yz = v.xw; while (v.y--) o[0] = 0;", 8),
        ("S s = {1, {2, 5}}; grow(&s); for (int j = 0; j < s.b[1]; j++) o[j] = 0;", 6),
        ("for (int j = 0; j < TABLE[i & 1]; j++) o[j] = 0;", 4),
        (
            "local int t[64]; t[i % 64] = 3; barrier(CLK_LOCAL_MEM_FENCE);"
            "for (int j = t[63 - i % 64]; j; j--) o[j] = 0;",
            3,
        ),
    ],
)
def test_trip_counts(body, per_item):
    before = """typedef struct { char a; int b[2]; } S; void grow(S *s) { s->b[1] += s->a; }
        constant int TABLE[] = {3, 5};"""
    counts = count(body, before=before)
    assert executions(counts) / counts.items == pytest.approx(per_item, rel=0.03)
    assert not counts.doubts


@pytest.mark.parametrize("leaves_at", [40, 700, 20_000])
def test_a_long_loop_that_ends_early_is_not_counted_whole(leaves_at):
    counts = count(
        f"for (int j = 0; j < n; j++) {{ if (j > {leaves_at}) return; o[j] = 0; }}", n=10**7
    )
    assert 0.25 < executions(counts) / counts.items / leaves_at < 4
    assert "may end early" in counts.doubts[0]


def test_data_is_used_where_it_steers_and_guessed_with_a_note_where_it_is_missing():
    body = "for (int j = 0; j < d[i]; j++) o[d[j]] = 0;"
    data = np.full(4096, 300, np.int32)
    known, guessed = count(body, d=data), count(body)
    assert executions(known) == pytest.approx(4096 * 300) and not known.doubts
    assert known.data_dependent and "unknown data" in guessed.doubts[0]
    assert (data == 300).all()


@settings(max_examples=40)
@given(stride=st.integers(0, 70), shift=st.integers(0, 40))
def test_sectors_and_banks_match_a_direct_count(stride, shift):
    counts = count(f"local float t[4096]; o[i * {stride} + {shift}] = t[i * {stride}];", 32, 32)
    words = {lane * stride for lane in range(32)}
    assert counts.far[0].sectors == len({(word + shift) // 8 for word in words})
    assert counts.near[0].passes == max(collections.Counter(word % 32 for word in words).values())


@pytest.mark.parametrize(
    ("index", "elements"),
    [
        ("i", 4096),
        ("i + j", 5095),
        ("j * 4096 + i", 4_096_000),
        ("j", 1000),
        ("i * n + j", 4_096_000),
    ],
)
def test_footprints(index, elements):
    counts = count(f"for (int j = 0; j < n; j++) o[{index}] = j;")
    assert footprint(counts.far, whole_launch(counts), 4) == pytest.approx(4 * elements, rel=0.01)


def test_repeated_and_invariant_loads_are_paid_for_once():
    counts = count("float s = 0; for (int j = 0; j < n; j++) s += d[i] * d[j] + d[j]; o[i] = s;")
    reads = [access for access in counts.far if access.kind == "read"]
    assert sum(access.as_written for access in reads) == 3000 * 4096
    assert sum(access.tally.items for access in reads) == pytest.approx(1001 * 4096)


def test_divergence_and_parallelism():
    work = "for (int j = 0; j < n; j++) o[j] += 1;"
    assert count(f"if (i % 4 == 0) {work}").divergence == pytest.approx(0.75, abs=0.01)
    assert count(f"if (i / 32 % 2) {work}").divergence < 0.01
    data = np.arange(4096, dtype=np.int32)
    assert count("o[i] = d[i] + d[i + 1] + d[i + 2];").mlp == 3
    assert count("o[i] = d[d[d[i]]];", d=data).mlp == 1


def test_registers_grow_with_what_a_loop_keeps_alive():
    def registers(width):
        sums = "".join(f"s{j} += d[j + {j}];" for j in range(width))
        names = [f"s{j}" for j in range(width)]
        body = f"float {'=0,'.join(names)}=0; for (int j = 0; j < n; j++) {{{sums}}}"
        return hetsched.analyze(f"{HEAD} {body} o[i] = {'+'.join(names)}; }}")["k"].registers

    assert registers(1) < 40 < 64 < registers(64) < registers(100)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for (;;) o[i] += 1;", "never ends"),
        (
            "".join(f"for (int j{k} = 0; j{k} < n; j{k}++) " for k in range(40)) + "o[i] += 1;",
            "limit",
        ),
        ("o[i] = 0;\n\nint x = ;", "<source>:3"),
    ],
    ids=["endless", "deep", "syntax"],
)
def test_limits(body, message):
    with pytest.raises(hetsched.HetschedError, match=message):
        count(body)


def test_a_loop_that_may_never_end_is_cut_off_with_a_note():
    assert "limit of" in count("int j = 1; while (j) { o[i] = j; j = j % 7 + 1; }").doubts[0]


@pytest.mark.parametrize(
    ("kernel", "size", "local"),
    [
        ("vector_add", (8192,), (256,)),
        ("dot_product", (8192,), (256,)),
        ("add_columns", (64, 64), (16, 16)),
        ("matmul_rows", (64, 64), (16, 16)),
        ("tiled_columns", (64, 64), (16, 16)),
    ],
)
@pytest.mark.system
def test_counts_agree_with_oclgrind(tmp_path, kernel, size, local):
    source, n = ROOT / "benchmarks/kernels/gpu_kernels.cl", size[0] - 500 * (kernel == "vector_add")
    shapes = [" ".join(map(str, (*sizes, 1, 1)[:3])) for sizes in (size, local)]
    buffers = ["<size=32768 float fill=1>"] * 3
    (tmp_path / "k.cl").write_text(source.read_text())
    (tmp_path / "k.sim").write_text(
        "\n".join(["k.cl", kernel, *shapes, *buffers, f"<size=4 int> {n}\n"])
    )
    command = [
        tool("oclgrind-kernel"),
        "--inst-counts",
        "--build-options",
        "-cl-opt-disable",
        "k.sim",
    ]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout

    def theirs(name):
        return sum(int(c.replace(",", "")) for c in re.findall(rf"([\d,]+) - {name}", output))

    counts = hetsched.explain(source, kernel, size, local, {"n": n}, "v100").counts
    for space in ("global", "local"):
        for kind, name in (("read", "load"), ("write", "store")):
            ours = sum(a.as_written for a in counts.accesses if (a.space, a.kind) == (space, kind))
            assert ours == pytest.approx(theirs(f"{name} {space}"), rel=0.05)
    flops = theirs("fadd") + theirs("fmul") + 2 * theirs("call llvm.fmuladd")
    assert flops and counts.flops == pytest.approx(flops, rel=0.05)
    assert counts.operations["barrier"].items == pytest.approx(theirs("call _Z7barrier"), rel=0.05)


def test_uneven_groups_are_sampled_finely_and_keep_their_strides():
    counts = count("if (i < n) for (int j = 0; j < 100; j++) o[i] += 1;", 2**20, 256, 2**17)
    assert executions(counts) == pytest.approx(100 * 2**17, rel=0.2)
    assert counts.far[0].group_strides[0] == 1024


def test_a_break_gives_the_length_of_a_loop_without_a_test():
    counts = count("for (int j = 0;; j++) { if (j >= n) break; o[j] = 0; }", n=10**6)
    assert executions(counts) / counts.items == pytest.approx(10**6, rel=0.05)


def test_a_required_group_size_is_used_and_small_groups_are_advised_against():
    source = f"__attribute__((reqd_work_group_size(2, 1, 1))) {HEAD} o[i] += 1; }}"
    result = hetsched.explain(source, "k", 2**24, None, {"n": 1}, "h100")
    assert (result.local_size, result.advice[0].cause) == ((2,), "small work-groups")
    with pytest.raises(hetsched.ArgumentError, match="requires the local size"):
        hetsched.explain(source, "k", 128, 64, {"n": 1}, "h100")


@pytest.mark.parametrize("n", [64, 2048])
def test_an_index_made_by_division_has_the_traffic_of_a_2d_launch(n):
    source = """kernel void mm(global float *c, global float *a, global float *b, int n) {
        int x = %s, y = %s; float sum = 0;
        for (int k = 0; k < n; k++) sum += a[y * n + k] * b[k * n + x];
        c[y * n + x] = sum; }"""
    flat = source % ("get_global_id(0) % n", "get_global_id(0) / n")
    square = source % ("get_global_id(0)", "get_global_id(1)")
    ours = hetsched.explain(flat, None, n * n, 256, {"n": n}, "gtx-980")
    twin = hetsched.explain(
        square, None, (n, n), (min(n, 256), max(256 // n, 1)), {"n": n}, "gtx-980"
    )
    assert ours.dram_bytes == pytest.approx(twin.dram_bytes, rel=0.01)
    assert (ours.global_size, ours.local_size) == ((n * n,), (256,))

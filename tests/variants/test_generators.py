import random

import numpy as np
import pytest

import hetsched
from hetsched.kernel.analysis import read_valid_program
from hetsched.suite.cases import make_cases
from hetsched.suite.watching import Watcher
from hetsched.variants.staging import staged

HELPERS = """
typedef struct { uint a; uint2 b; } Pair;
uint twice(uint v) { return v * 2 + 1; }
uint own(int d) { return d ? get_global_id(1) * 3 + get_global_size(0) : get_global_id(0); }
void bump(uint *p, uint by) { *p += by; }
"""


class Writer:
    """Random kernels without races. Each work-item writes only its own element."""

    def __init__(self, seed):
        self.rng, self.count = random.Random(seed), 0
        self.grouped = seed % 2

    def value(self, names, depth=2):
        pick, part = self.rng.choice, lambda: self.value(names, depth - 1)
        if not depth:
            ids = ["get_local_id(0)", "get_group_id(1)", "get_local_size(1)"] * self.grouped
            return pick(
                [*names, *names, "n", "x", "y", "5u", "own(0)", "own(1)", "t[1]", "p.b.y", *ids]
            )
        forms = [
            lambda: f"({part()} {pick('+-*^|')} {part()})",
            lambda: f"in[{part()} % 64]",
            lambda: f"({part()} & 1 ? {part()} : {part()} >> 1)",
            lambda: f"twice({part()})",
            lambda: f"(uchar)-{part()}",
            lambda: self.value(names, 0),
        ]
        return pick(forms)()

    def block(self, names, depth, in_loop=False):
        rng, names, lines = self.rng, list(names), []
        for _ in range(rng.randint(1, 3) + 2 * (depth == 3)):
            self.count += 1
            new, value = f"v{self.count}", self.value(names)
            target, kind = (
                rng.choice([n for n in names if n[0] != "i"]),
                rng.randrange(10 if depth else 6),
            )
            if kind == 0:
                lines.append(f"uint {new} = {rng.choice([value, 'n'])};")
                names.append(new)
            elif kind in (1, 2):
                lines.append(
                    f"{rng.choice([target, target, f't[{value} % 2]', 'p.b.y'])} "
                    f"{rng.choice(['+=', '^=', '='])} {value};"
                )
            elif kind == 3:
                lines.append(
                    rng.choice(
                        [f"out[at] += {value};", f"bump(&p.a, {value});", f"out[at] ^= {target}++;"]
                    )
                )
            elif kind == 4:
                jumps = ["break", "continue", "return"] if in_loop else ["return"]
                jumps = [jump for jump in jumps if jump != "return" or not self.grouped]
                lines += [f"if ({value} % 5 == 0) {rng.choice(jumps)};"] if jumps else []
            elif kind == 5 and depth == 3 and self.grouped:
                lines.append(
                    f"s[l] = {value}; barrier(CLK_LOCAL_MEM_FENCE); {target} += s[31 - l]; "
                    "barrier(CLK_LOCAL_MEM_FENCE);"
                )
            elif kind in (6, 7):
                bound, inner = (
                    rng.choice(["n", "3", f"{target} % 4"]),
                    self.block([*names, f"i{new}"], depth - 1, True),
                )
                lines.append(
                    f"for (uint i{new} = 0, e = {bound}; i{new} < e; i{new}++) {{ {inner} }}"
                )
            elif kind == 8:
                arms = (self.block(names, depth - 1, in_loop) for _ in range(2))
                lines.append("if ({} & 2) {{ {} }} else {{ {} }}".format(value, *arms))
            elif kind == 9:
                lines.append(
                    f"switch ({value} % 3) {{ case 0: {target}++; case 1: {target} *= 3; break; }}"
                )
        return "\n".join([*lines, f"out[at] = out[at] * 31 + {self.value(names)};"])

    def source(self):
        shared = "local uint s[32]; uint l = get_local_id(1) * 8 + get_local_id(0);" * self.grouped
        return f"""{HELPERS} kernel void k(global uint *out, global const uint *in, uint n) {{
            {shared}
            uint x = get_global_id(0), y = get_global_id(1), at = y * 18 + x, u = n, w = 1;
            out[at] = at; uint t[2] = {{1, 2}}; Pair p = {{3, (uint2)(4, 5)}};
            {self.block(["u", "w"], 3)}
            out[at] += u + w + t[0] + p.a; }}"""


@pytest.mark.parametrize("seed", range(16))
def test_generated_kernels_give_the_same_bits_when_coarsened(open_runtime, seed):
    rt, writer = open_runtime(), Writer(seed)
    source, dim = writer.source(), writer.rng.randrange(2)
    factor, stride = writer.rng.choice([(2, 1), (4, 1), (2, 2), (2, 0), (4, 0)])
    twin = source.removeprefix(HELPERS).replace("void k(", "void plain(")
    both = hetsched.coarsen(source + twin, "k", factor, dim, stride)
    data, results = np.random.default_rng(seed).integers(99, size=64, dtype=np.uint32), []
    for name, divisor in (("plain", 1), ("k", factor)):
        sizes = (
            [n // divisor if d == dim else n for d, n in enumerate(s)] for s in ((16, 8), (8, 4))
        )
        results.append(np.zeros(18 * 9, np.uint32))
        rt.program(both)[name](
            *sizes, results[-1], data, 3, global_offset=(2, 1), device=rt.devices[0]
        ).result()
    assert results[0].any() and np.array_equal(*results)


def test_the_suites_kernels_give_the_same_bits_when_coarsened(open_runtime):
    rt, equal = open_runtime(), {}
    as_written = "-cl-opt-disable"  # Intel's optimiser rounds the two differently under AVX-512.

    def compare(launch):
        if launch.kernel in equal:
            return
        dim = max(d for d, size in enumerate(launch.global_size) if size % 2 == 0)
        halved = [
            size and [n // (1 + (d == dim)) for d, n in enumerate(size)] for size in launch[3:5]
        ]
        coarse = hetsched.coarsen(launch.source, launch.kernel, 2, dim, options=launch.options)
        outputs = []
        for program, sizes in (
            (rt.program(launch.source, f"{launch.options} {as_written}"), launch[3:5]),
            (rt.program(coarse, as_written), halved),
        ):
            args = [a.get() if isinstance(a, hetsched.Array) else a for a in launch.args]
            for array, earlier in zip(args, outputs[0][0] if outputs else (), strict=False):
                if isinstance(array, np.ndarray):
                    array[...] = earlier
            before = [np.copy(a) for a in args]
            program[launch.kernel](*sizes, *args).result()
            outputs.append((before, [np.asarray(a).tobytes() for a in args]))
        equal[launch.kernel] = outputs[0][1] == outputs[1][1]

    with rt.pinned(rt.devices[0]):
        for case in make_cases(sizes=["small"]):
            case.run(Watcher(rt, compare))
    assert len(equal) == 24 and [name for name, same in equal.items() if not same] == []


MATMUL = """kernel void mm(global float *c, global const float *a, global const float *b, int n) {
    int x = get_global_id(0), y = get_global_id(1);
    GUARD
    float sum = 0;
    for (int k = 0; k < n; k++) sum += a[y * n + k] * b[k * 64 + x];
    c[y * 64 + x] = sum;
}"""


def test_shared_loads_are_made_once_even_behind_a_bounds_check():
    source = hetsched.coarsen(MATMUL, "mm", 4, dim=1, options=["-DGUARD='if (y >= 64) return;'"])
    counts = hetsched.explain(source, "mm", (64, 16), (16, 4), {"n": 100}, "h100").counts
    loads = {name: sum(a.as_written for a in counts.far if a.array == name) for name in "ab"}
    assert loads == {"a": 64 * 64 * 100, "b": 64 * 16 * 100}


@pytest.mark.parametrize("n", [5, 37])
def test_staging_gives_the_same_bits_with_fewer_reads_and_no_conflicts(open_runtime, n):
    rt, plain = open_runtime(), MATMUL.replace("GUARD", "")
    tiled = staged(read_valid_program(plain, ""), "mm", (32, 8), 16)
    a, b = np.random.default_rng(0).random((2, 64 * n), np.float32)
    results = np.zeros((2, 64, 64), np.float32)
    for source, out in zip((plain, tiled), results, strict=True):
        rt.program(source).mm((64, 64), (32, 8), out, a, b, n, device=rt.devices[0]).result()
    assert results.all() and np.array_equal(*results)
    before, after = (
        hetsched.explain(s, "mm", (4096, 4096), (32, 8), {"n": 4096}, "gtx-980")
        for s in (plain, tiled)
    )
    assert after.seconds < before.seconds
    assert all(access.bank_ways in (None, 1) for access in after.accesses)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            "if (get_local_id(0) < n)\nbarrier(CLK_LOCAL_MEM_FENCE);",
            "<source>:2: .*only some work-items",
        ),
        ("a[get_global_id(n)] = 1;", "not a constant"),
        ("again: if (a[0]--) goto again;", "goto"),
        ("volatile global int *p = a; *p = 1;", "volatile"),
    ],
)
def test_refusals_give_the_line_and_the_reason(body, reason):
    with pytest.raises(hetsched.VariantError, match=reason):
        hetsched.coarsen(f"kernel void k(global int *a, int n) {{ {body} }}", "k", 2)


def test_a_required_group_size_is_scaled():
    source = """__attribute__((reqd_work_group_size(8, 4, 1)))
        kernel void k(global int *a) { a[get_local_id(1)] = 1; }"""
    assert "reqd_work_group_size(8, 2, 1)" in hetsched.coarsen(source, "k", 2, dim=1)
    with pytest.raises(hetsched.VariantError, match="required group size"):
        hetsched.coarsen(source, "k", 8, dim=1)


IDS = "int x = get_global_id(0), y = get_global_id(1), i = y * w + x;"
INSIDE = "x >= 2 && y >= 2 && x < w - 3 && y < 41"


@pytest.mark.parametrize(
    "body",
    [
        f"if ({INSIDE}) out[i] = in[i - 1] + in[i + 1] * in[i - w] + in[(y + 2) * w + x];",
        f"""if (!({INSIDE})) return;
            float sum = 0;
            for (int v = -2; v <= 1; v++)
                for (int u = 0; u < 3; u++) sum += in[(y + v) * w + x - u] * u;
            out[i] = sum;""",
        f"""if ({INSIDE}) {{
            float sum = 0;
            for (int k = 0; k < 37; k++) sum += in[y * w + k] * in[k * w + x];
            out[i] = sum;
        }} else out[i] = -1;""",
    ],
    ids=["cross", "window", "product"],
)
def test_staging_takes_halos_and_bounds_checks(open_runtime, body):
    rt = open_runtime()
    plain = f"kernel void k(global float *out, global const float *in, int w) {{ {IDS}\n{body} }}"
    tiled = staged(read_valid_program(plain, ""), "k", (16, 8), 16)
    data = np.random.default_rng(0).integers(1, 9, (48, 64)).astype(np.float32)
    for device in rt.devices:
        results = np.zeros((2, 48, 64), np.float32)
        for source, out in zip((plain, tiled), results, strict=True):
            rt.program(source).k((64, 48), (16, 8), out, data, 64, device=device).result()
        assert results.any() and np.array_equal(*results)
    reads = (
        sum(
            a.per_item
            for a in hetsched.explain(s, "k", (4096, 40), (16, 8), {"w": 4096}, "h100").accesses
            if a.array == "in"
        )
        for s in (plain, tiled)
    )
    assert next(reads) > 1.2 * next(reads)


def test_a_dimension_given_by_a_macros_formula_can_be_coarsened():
    swapped = """kernel void k(global int *a) { const int d = SWAP;
        a[get_global_id(1 - SWAP) * 9 + get_global_id(d)] = 1; }"""
    plain = swapped.replace("1 - SWAP", "1").replace("(d)", "(0)")
    assert (
        len({hetsched.coarsen(s, "k", 2, dim=1, options="-DSWAP=0") for s in (swapped, plain)}) == 1
    )

"""Every rewrite and generator against gcc or NumPy, on seeded programs.

Each case returns `right` or `refused`, and fails an assertion if a result is wrong.
`python tests/differential.py FIRST_SEED COUNT [CASE...]` runs them widely.
"""

import collections
import ctypes
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from random_c import SIGNED, TYPES, UNSIGNED, Expressions, Statements
from support import tool

import hetsched
from hetsched.errors import BuildError, UsageError, VariantError
from hetsched.kernel.analysis import read_valid_program
from hetsched.variants.staging import staged

DTYPES = dict(
    zip([*UNSIGNED, *SIGNED], ["u4", "u8", "u1", "u2", "i4", "i8", "i1", "i2"], strict=True)
)
AS_C = """
#define kernel
#define global
static unsigned long ids[2];
#define get_global_id(d) ids[d]
"""
WIDTH, HEIGHT = 16, 8


def with_gcc(source, name, *args):
    """Call a function on copies of the arrays, and return them all."""
    args = [np.copy(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "c.so")
        command = [tool("gcc"), "-shared", "-fPIC", "-w", "-xc", "-", "-lm", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        values = (a if isinstance(a, int) else ctypes.c_void_p(a.ctypes.data) for a in args)
        getattr(ctypes.CDLL(library), name)(*values)
    return args


def kernel_in_c(source, *args):
    loop = f"""void all(unsigned long *out, const unsigned *in, int n, int w, int h) {{
        for (ids[1] = 0; ids[1] < {HEIGHT}; ids[1]++)
            for (ids[0] = 0; ids[0] < {WIDTH}; ids[0]++) k(out, in, n, w, h);
    }}"""
    return with_gcc(AS_C + source + loop, "all", *args)[0]


def as_kernel(body):
    return f"""{TYPES}
    kernel void k(global unsigned long *out, global const unsigned *in, int n, int w, int h) {{
        int x = get_global_id(0), y = get_global_id(1), at = y * {WIDTH} + x;
        {body}
    }}"""


def kernel_arguments(seed, n, w=WIDTH, h=HEIGHT):
    values = np.random.default_rng(seed).integers(0, 2**32, 4096, np.uint32)
    return np.zeros(WIDTH * HEIGHT, np.uint64), values >> values % 32, n, w, h


def launched(kernel, size, local, args, **options):
    kernel(size, local, out := args[0].copy(), *args[1:], **options).result()
    return out


def check_kernel(rt, source, args, device, got):
    """The driver has the last word where it and gcc disagree about the original."""
    if not np.array_equal(got, kernel_in_c(source, *args)):
        own = launched(rt.program(source).k, (WIDTH, HEIGHT), None, args, device=device)
        assert np.array_equal(got, own), source
    return "right"


def mixed_in(text):
    return f"out[at] = out[at] * 31 + {text};"


def random_kernel(writer):
    leaves = ["x", "y", "n", "u", "in[at]", "in[n]", "in[y + 9]"]
    return as_kernel("unsigned u = n;\n" + writer.block(leaves, ["u"], mixed_in, 2, ["return"]))


def coarsening(rt, seed):
    writer, device = Statements(seed), rt.devices[seed % len(rt.devices)]
    source, args = random_kernel(writer), kernel_arguments(seed, 3)
    factor, dim, stride = writer.pick(2, 4), writer.pick(0, 1), writer.pick(0, 1, 2)
    try:
        text = hetsched.coarsen(source, "k", factor, dim, stride)
    except (VariantError, BuildError):
        return "refused"
    size = [extent // (factor if d == dim else 1) for d, extent in enumerate((WIDTH, HEIGHT))]
    return check_kernel(
        rt, source, args, device, launched(rt.program(text).k, size, None, args, device=device)
    )


def splitting(rt, seed):
    """With separate buffers, this tests the bounds of each piece's addresses."""
    source, args = random_kernel(Statements(seed)), kernel_arguments(seed, 3)
    try:
        got = launched(rt.program(source).k, (WIDTH, HEIGHT), (4, 2), args, split=True)
    except (UsageError, BuildError):
        return "refused"
    return check_kernel(rt, source, args, rt.devices[0], got)


def staging(rt, seed):
    writer, device = Statements(seed), rt.devices[seed % len(rt.devices)]
    pick, type = writer.pick, writer.pick(*UNSIGNED, *SIGNED)
    writer.rounds = "(n & 3)"
    top = min(np.iinfo(DTYPES[type]).max, 2**31 - 1)
    first = pick(0, 3, top - 40, -9 * (type in SIGNED))
    end = pick(
        "n", "(long)n", "(unsigned)n" if first >= 0 else "n", "n - 0.5f" if 0 <= first < 9 else "n"
    )
    leaves = ["u", "x", "k", f"in[y * 64 + (k - {first})]", f"in[x + 16 * (k - {first})]"]
    body = f"u = u * 3 + {leaves[3]} + {leaves[4]};\n" + writer.block(leaves, ["u"], mixed_in, 1)
    loop = f"unsigned u = 1; for ({type} k = {first}; k < {end}; k++) {{ {body} }} {mixed_in('u')}"
    around = pick(
        "@",
        "if (x < w && y < h) { @ }",
        "if (y < h) { if (x < w) { @ } else out[at] = 5; }",
        "if (y >= h) return; if (x >= w) return; @",
        "for (int r = 0; r < 2; r++) { if (x < w) { @ } }",
        "if (x < w) { @ } else { @ out[at]++; }",
    )
    source = as_kernel(around.replace("@", loop))
    args = kernel_arguments(seed, first + pick(0, 5, 16, 37, 40), pick(16, 13, 8), pick(8, 5))
    try:
        text = staged(read_valid_program(source, ""), "k", (8, 4), pick(16, 32))
    except (VariantError, BuildError):
        return "refused"
    got = launched(rt.program(text).k, (WIDTH, HEIGHT), (8, 4), args, device=device)
    return check_kernel(rt, source, args, device, got)


def loop_nest(writer):
    """The types of its arrays a, b and c, and its text."""
    pick, types = (
        writer.pick,
        [writer.pick(*DTYPES, "int", "int", "float", "double") for _ in "abc"],
    )
    i, j = (pick("int", "int", "long", "unsigned", "unsigned long") for _ in "ij")

    def value(*more, depth=None):
        leaves = [
            "(long)a[i][j]",
            "(int)b[j][i]",
            "(long)c[i]",
            "(int)b[i][j]",
            "i",
            "j",
            "n",
            *more,
        ]
        leaves = [leaf for leaf in leaves if leaf != "(long)c[i]" or "c[" not in shape]
        return writer.any(leaves, pick(0, 1, 2) if depth is None else depth)

    def small(*more):
        return f"({pick('signed char', 'unsigned char')}){value(*more)} % 64"

    shape = pick("a[", "a[", "c[")
    place = "a[i][j]" if shape == "a[" else pick("c[i]", "c[j]", "c[0]")
    # A negative float has no value as an unsigned integer.
    own = f"({types[0 if shape == 'a[' else 2]})"
    sign, item = (
        pick("<", ">", "<=", ">="),
        pick("b[i][j]", f"{own}({small()})", "(unsigned)(int)b[i][j]"),
    )
    item = item if types[1] in DTYPES or item != "b[i][j]" else f"{own}(int)b[i][j]"
    statement = pick(
        lambda: f"{place} = {small()};",
        lambda: f"{place} {pick('+=', '-=')} {small()};",
        lambda: f"if ({value()}) {place} += {small()}; else {place} -= 1;",
        lambda: f"if ((int)b[i][0] % 3) {place} += n / ((int)b[i][0] % 3);",
        lambda: f"if (j {pick('>', '!=')} 0 && i + 1 < n) {place} += (int)b[i + 1][j - 1];",
        lambda: (
            f"{{ {pick(*SIGNED, *UNSIGNED)} t = j - {pick('2', '2u', 'i')};"
            f" if (t < 3) {place} += {small('t')}; }}"
        ),
        lambda: f"if ({item} {sign} {place}) {place} = {item};",
        lambda: f"{place} = {place} {sign} {item} ? {place} : {item};",
        lambda: (
            f"{{ int s = 0; for (int k = 0; k < n; k++) s += {small('(int)b[k][j]')};"
            f" {place} += s % 64; }}"
        ),
        lambda: f"for (int k = 0; k < n; k++) {place} += (int)b[i][k] * (int)b[k][j] % 8;",
    )
    inner = pick(
        "j = 0; j < n; j++", "j = 0; j < n; ++j", "j = i; j < n; j += 1", "j = 1; j <= i; j = j + 2"
    )
    inner = inner if j not in SIGNED else pick(inner, inner, inner, "j = n - 1; j >= 0; j--")
    head = "void f(int n, {} a[n][n], {} b[n][n], {} c[n])".format(*types)
    return types, f"{TYPES}{head} {{ for ({i} i = 0; i < n; i++) for ({j} {inner}) {statement} }}"


def some_variants(routine, writer, device, *args, **named):
    """The model's favourite, and one of another form."""
    names = routine.variants(*args, device=device, **named)
    forms = {name.partition(", ")[0]: name for name in writer.rng.sample(names, len(names))}
    return dict.fromkeys([names[0], writer.pick(*sorted(forms.values()))])


def loops(rt, seed):
    writer, device = Expressions(seed), rt.devices[seed % len(rt.devices)]
    (types, source), n = loop_nest(writer), writer.pick(1, 7, 19, 37)
    rng = np.random.default_rng(seed)
    arrays = [
        rng.integers(-20, 20, shape).astype(DTYPES.get(type) or type.replace("float", "f4"))
        for type, shape in zip(types, [(n, n), (n, n), n], strict=True)
    ]
    wanted = with_gcc(source, "f", n, *arrays)[1:]
    try:
        routine = rt.loops(source, function="f")
        variants = some_variants(routine, writer, device, n, *arrays)
    except (VariantError, BuildError):
        return "refused"
    except UsageError as error:
        assert "nothing to do" in str(error)
        variants = [None]
    for variant in variants:
        routine(n, *(ours := [a.copy() for a in arrays]), device=device, variant=variant).result()
        assert all(map(np.array_equal, ours, wanted)), f"{variant}, n={n}: {source[len(TYPES) :]}"
    return "right"


def stream_expression(writer, depth=2):
    """Streams have no narrow types, so their operands are kept small by remainders."""
    pick = writer.pick
    if not depth:
        return pick("x", "y", "x", "s", "3", "0x10", "2L", "5u", "010")

    def x():
        return f"({stream_expression(writer, depth - 1)})"

    d = pick("s", "(y % 3)", "(s & y)")
    return pick(
        lambda: f"{x()} % 999 {pick(*'+-*')} {x()} % 999",
        lambda: f"{x()} {pick(*'&|^<>', '==', '&&', '||', ',')} {x()}",
        lambda: f"{pick('-', '~', '!', '+', '(long)', '(uint)', '(int)')}({x()} % 999)",
        lambda: f"{x()} >> 2",
        lambda: f"{x()} ? {x()} : {x()}",
        lambda: f"{d} ? x * (100 {pick(*'/%')} {d}) : {x()}",
        lambda: f"({d} && 99 / {d} > x) ? y : {x()}",
        lambda: f"(int)((float)((int){x()} % 99) * 0.5f)",
    )


def streams(rt, seed):
    writer, device = Expressions(seed), rt.devices[seed % len(rt.devices)]
    text, type, s = stream_expression(writer), writer.pick("int", "long"), writer.pick(0, 0, 5)
    x, y = np.random.default_rng(seed).integers(-50, 50, (2, 203)).astype(DTYPES[type])
    source = f"""typedef unsigned uint;
    static {type} one({type} x, {type} y, {type} s) {{ return {text}; }}
    void f({type} *x, {type} *y, int s)
    {{ for (int i = 0; i < 203; i++) x[i] = one(x[i], y[i], s); }}"""
    routine, named = rt.stream().zip(text), {"s": s} if "s" in text else {}
    try:
        variants = some_variants(routine, writer, device, x, y, **named)
    except UsageError:
        return "refused"
    wanted = with_gcc(source, "f", x, y, s)[0]
    for variant in variants:
        got = routine(x, y, device=device, variant=variant, **named).result()
        assert np.array_equal(got, wanted), f"{variant}, {type}, s={s}: {text}"
    return "right"


def formula(writer, cell, depth=2):
    """Its text, and its value from `cell(name, i, j)`, in Python's own integers."""
    pick = writer.pick
    if not depth:
        name, i, j = pick("u", "u", "d"), pick(-1, 0, 1), pick(-1, 0, 0, 2)
        number = pick(1, 2, 7, 100)
        return pick(
            *[(f"{name}[i{i:+},j{j:+}]", cell(name, i, j))] * 2,
            (str(number), number + 0 * cell("u", 0, 0)),
        )
    (p, a), (q, b), (r, c) = (formula(writer, cell, depth - pick(1, 1, depth)) for _ in "abc")
    safe = np.where(b == 0, 1, b)

    def over(x):
        return abs(x) // abs(safe) * np.sign(x) * np.sign(safe)

    text, value = pick(
        (f"{p} + {q} * 3 - {r}", a + b * 3 - c),
        (f"where({q} != 0, {r} - {p} * 2 / {q} * 3, 7)", np.where(b != 0, c - over(a * 2) * 3, 7)),
        (f"where({q}, -{p} % {q}, {r})", np.where(b != 0, -a % safe, c)),
        (f"{q} and {p} / {q} > 1 or not {r}", (b != 0) & (over(a) > 1) | (c == 0)),
        (f"{p} < {q} <= {r}", (a < b) & (b <= c)),
        (f"max({p}, abs({q})) - min({r}, 5)", np.maximum(a, abs(b)) - np.minimum(c, 5)),
        (f"({p} + 9007199254740993) % 1000", (a + 9007199254740993) % 1000),
    )
    return f"({text})", value.astype(np.int64)


def stencils(rt, seed):
    writer, device = Expressions(seed), rt.devices[seed % len(rt.devices)]
    dtype, steps = writer.pick("i1", "u1", "i2", "i4", "i8"), writer.pick(1, 4)
    boundary, mode = writer.pick(("periodic", "wrap"), ("clamp", "edge"), ("zero", "constant"))
    u, d = np.random.default_rng(seed).integers(0, 4, (2, 21, 70)).astype(dtype)
    grids = {"u": u, "d": d}

    def cell(name, i, j):
        return np.pad(grids[name].astype(np.int64), 2, mode)[2 + i : 23 + i, 2 + j : 72 + j]

    for _ in range(steps):
        text, value = formula(Expressions(seed), cell)
        grids["u"] = ((value + grids["u"] + d) % 101).astype(dtype)
    routine = rt.stencil(text := f"u[i,j] = ({text} + u[i,j] + d[i,j]) % 101", boundary)
    for variant in some_variants(routine, writer, device, u, d=d, steps=steps):
        routine(ours := u.copy(), d=d, steps=steps, device=device, variant=variant).result()
        assert np.array_equal(ours, grids["u"]), f"{variant}, {dtype}, {boundary}: {text}"
    return "right"


CASES = [coarsening, splitting, staging, loops, streams, stencils]


def main(first, count, *names):
    os.environ["HETSCHED_HOME"] = tempfile.mkdtemp()
    warnings.simplefilter("ignore")
    for case in (case for case in CASES if case.__name__ in names or not names):
        outcomes = collections.Counter()
        with hetsched.Runtime(zero_copy=False) as rt:
            for seed in range(int(first), int(first) + int(count)):
                try:
                    outcomes[case(rt, seed)] += 1
                except Exception as error:
                    outcomes["wrong"] += 1
                    print(f"{case.__name__} {seed}: {error!r:.600}", flush=True)
        print(case.__name__, dict(outcomes), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

import ctypes
import json
import random
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import cli, tool

import hetsched

NESTS = Path(__file__).parents[1] / "nests.c"
NAMES = re.findall(r"^(?:void|float|double) (\w+)", NESTS.read_text(), re.MULTILINE)


def compiled(source, folder):
    command = [
        tool("gcc", "cc"),
        "-shared",
        "-fPIC",
        "-O1",
        "-xc",
        "-",
        "-lm",
        "-o",
        folder / "c.so",
    ]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(folder / "c.so")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compiled(NESTS.read_text(), tmp_path_factory.mktemp("gcc"))


def in_c(library, routine, named):
    """The arrays afterwards, and what it returned."""
    copies, args = {k: np.copy(v) for k, v in named.items()}, []
    kinds = {
        "int": ctypes.c_int,
        "ulong": ctypes.c_ulong,
        "float": ctypes.c_float,
        "double": ctypes.c_double,
    }
    for param in routine._params:
        value = copies[param.name]
        args.append(
            ctypes.c_void_p(value.ctypes.data)
            if param.is_memory
            else kinds[str(param.type)](value.item())
        )
    function, result = getattr(library, routine.name), routine._function.result
    function.restype = result and kinds[str(result.type)]
    return copies, function(*args)


def arguments(routine, seed=0, **scalars):
    rng = np.random.default_rng(seed)
    named = {p.name: scalars[p.name] for p in routine._params if not p.is_memory}
    for name, (shape, dtype) in routine._missing_arrays(named).items():
        named[name] = (rng.random(shape) * (9 if dtype.kind == "i" else 1) + 0.5).astype(dtype)
    return named


def check(library, routine, named, device, variant):
    expected, result = in_c(library, routine, named)
    ours = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in named.items()}
    returned = routine(**ours, device=device, variant=variant).result()
    assert returned == (result and pytest.approx(result, 1e-4))
    for name, value in ours.items():
        np.testing.assert_allclose(value, expected[name], 1e-4, 1e-5, err_msg=f"{name}: {variant}")


def one_of_each_form(names, rng):
    rng.shuffle(names)
    found = {form: name for name in names for form in name.split(", ") if "=" not in form}
    return list(dict.fromkeys(found.values()))


@pytest.mark.parametrize("name", NAMES)
def test_each_form_of_each_nest_equals_gcc(open_runtime, library, name, seed):
    rt, rng = open_runtime(), random.Random(f"{seed} {name}")
    routine, device = rt.loops(NESTS, function=name), rng.choice(rt.devices)
    sizes = [arguments(routine, n=n, m=m, p=p, alpha=1.5) for n, m, p in ((67, 149, 37), (5, 3, 2))]
    for variant in one_of_each_form(routine.variants(**sizes[0], device=device), rng):
        for named in sizes:
            if variant in routine.variants(**named, device=device):
                check(library, routine, named, device, variant)
    check(
        library, routine, arguments(routine, n=1, m=rng.choice([1, 16]), p=1, alpha=2), device, None
    )


def random_nest(rng):
    """Over integers, so that any wrong order shows."""

    def element(counters):
        picks = [rng.choice([*counters, *counters[-2:] * 2, "0"]) for _ in range(2)]
        i, j = (
            f"{c} + {rng.choice([1, 1, 1, 0, 2])}"
            for c in rng.choice([picks, ["0", *counters][-2:]])
        )
        return rng.choice([f"a[{i}][{j}]", f"b[({i}) * (n + 3) + {j}]", f"c[{j}][{i}]", f"v[{j}]"])

    def block(counters):
        lines = []
        for _ in range(rng.choice([1, 1, 2])):
            if len(counters) < 3 and (not counters or rng.random() < 0.8 / len(counters)):
                i, other = "ijk"[len(counters)], rng.choice([*counters, "0", "0", "0"])
                heads = [f"{i} = {other}; {i} < n; {i}++"] * 4 + [
                    f"{i} = n - 1; {i} >= {other}; {i}--",
                    f"{i} = 0; {i} <= n; {i} += 2",
                    f"{i} = 0; {i} <= {other}; {i}++",
                    f"{i} = MAX({other} - 3, 0); {i} < MIN(n, {other} + 20); {i}++",
                ]
                guard = rng.choice(["", "", "", f"if ({i} + {other} < n) ", "if (s & 1) "])
                lines.append(
                    f"for (int {rng.choice(heads)}) {guard}{{\n{block([*counters, i])}\n}}"
                )
            else:
                target = rng.choice([element(counters)] * 6 + ["s"])
                value = (
                    f"{element(counters)} * {rng.choice(['3', *counters, element(counters), 's'])}"
                )
                guard = rng.choice(
                    ["", "", "", f"if ({counters[-1]} > 2) ", f"if ({element(counters)} & 1) "]
                )
                lines.append(f"{guard}{target} {rng.choice(['=', '+=', '+=', '-='])} {value};")
        return "\n".join(lines)

    arrays = "unsigned a[n+3][n+3], unsigned *b, unsigned c[n+3][n+3], unsigned v[n+3]"
    macros = (
        "#define MIN(a, b) ((a) < (b) ? (a) : (b))\n#define MAX(a, b) ((a) > (b) ? (a) : (b))\n"
    )
    return macros + f"void f(int n, {arrays}) {{ unsigned s = 7;\n{block([])}\nv[0] += s + b[0]; }}"


@pytest.mark.parametrize("round", range(6))
def test_random_nests_equal_gcc(open_runtime, tmp_path, round, seed):
    rt, rng, accepted = open_runtime(), random.Random(f"{seed} {round}"), 0
    while accepted < 2:
        source, device = random_nest(rng), rng.choice(rt.devices)
        routine = rt.loops(source)
        named = arguments(routine, n=rng.choice([7, 19, 37]))
        names = routine.variants(**named, device=device)
        accepted += 1
        (folder := tmp_path / str(accepted)).mkdir()
        expected, _ = in_c(compiled(source, folder), routine, named)
        for variant in {names[0], rng.choice(names)}:
            ours = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in named.items()}
            routine(**ours, device=device, variant=variant).result()
            assert all(np.array_equal(ours[k], expected[k]) for k in ours), f"{variant}\n{source}"


@pytest.mark.parametrize(
    ("statement", "why"),
    [
        ("a[i * i] = 1;", "'i \\* i' of 'a' is not affine"),
        ("a[(int)b[i]] = 1;", "not affine"),
        ("a[i] = rand();", "rand"),
        ("a[i] = outside(i);", "call to outside cannot be translated"),
        ("if (b[i] < 0) break;", "break"),
        ("a[i++] = 0;", "not affine"),
        ("i += 1;", "loop counter"),
        ("while (s < 9) s++;", "must have the form"),
        ("{ float *p = a + i; *p = 0; }", "pointer"),
    ],
)
def test_refusals_give_the_line_and_the_reason(open_runtime, statement, why):
    source = f"""float outside(int); void f(int n, float *a, float *b) {{ float s = 0;
        for (int i = 0; i < n; i++) {statement}
        b[0] = s; }}"""
    with pytest.raises(hetsched.HetschedError, match=f"<source>:2: .*{why}"):
        open_runtime().loops(source)


@pytest.mark.parametrize(
    ("statement", "why"),
    [
        ("a[i + 1] = a[i];", r"one round writes a\[i \+ 1\].* a later one reads a\[i\]"),
        ("a[i] = a[i + 1];", "carries a dependence"),
        ("a[i] = s += b[i];", "carries a dependence"),
        ("s = b[i] - s;", "carries a dependence"),
    ],
)
def test_a_sequential_loop_runs_in_order_with_a_note(open_runtime, tmp_path, statement, why):
    source = f"""void f(int n, float *a, float *b) {{ float s = 0;
        for (int i = 0; i < n; i++) {statement}
        b[0] = s; }}"""
    routine = (rt := open_runtime()).loops(source)
    named = arguments(routine, n=40)
    (note,) = routine.generate(**named).notes
    assert re.search(f"<source>:2: .*in order.*{why}", note)
    check(compiled(source, tmp_path), routine, named, rt.devices[0], None)


def test_a_dependence_that_only_some_sizes_bring_is_found_at_the_call(open_runtime):
    shift = open_runtime().loops(
        "void f(int n, int k, int *a) { for (int i = 0; i < n; i++) a[i + k] = a[i]; }"
    )
    shift(4, 3, a := np.arange(8, dtype=np.int32)).result()
    assert list(a) == [0, 1, 2, 0, 1, 2, 0, 7]
    assert shift.generate(4, 3, a).notes and not shift.generate(4, 4, a).notes


@pytest.mark.parametrize(
    ("name", "device", "form", "most_launches"),
    [
        ("forward_solve", None, "in order", 2),
        ("forward_solve", "gtx-980", "group", 2),
        ("gauss_seidel", None, "wavefront", 2000),
        ("shortest_paths", None, "sums=|vector=", 10_000),
        ("covariance", None, "vectors, product", 5),
        ("covariance", "gtx-980", "tiled, product", 5),
        ("clip", None, "vector=", 1),
    ],
)
def test_the_model_prices_launches_and_knows_each_kind_of_nest(
    open_runtime, name, device, form, most_launches
):
    routine = open_runtime().loops(NESTS, function=name)
    code = routine.generate(**arguments(routine, n=1000, m=1000, p=1, alpha=1), device=device)
    assert re.search(form, code.variant) and len(code.launches) <= most_launches


def test_arrays_that_alias_or_do_not_fit_are_refused(rt):
    scale, turn = (rt.loops(NESTS, function=name) for name in ("scale", "transpose"))
    a, b, managed = (
        np.ones((4, 6), np.float32),
        np.zeros((4, 6), np.float32),
        rt.zeros(40, np.float32),
    )
    for call, why in [
        (lambda: scale(4, 6, 2, a, a), "alias"),
        (lambda: turn(4, 6, managed[:24], managed[10:34]), "alias"),
        (lambda: scale(5, 6, 2, a, b), "reach past the 4"),
        (lambda: scale(6, 4, 2, a, b), r"shape \(4, 6\).*\[6\]\[4\]"),
        (lambda: turn(4, 6, a, b.ravel()[:23]), "reach past the 23"),
        (lambda: scale(4, 6, 2, a.astype(float), b), "float64"),
        (lambda: scale(4.5, 6, 2, a, b), "integer"),
        (lambda: scale(4, 6, 2, a), "'b' has no value"),
    ]:
        with pytest.raises(hetsched.ArgumentError, match=why):
            call()
    scale(0, 6, 2, a, b).result()
    assert not b.any()
    scale(4, 6, 2, a, managed[:24])
    turn(4, 6, managed[:24], b).result()
    assert (b == 2).all()


@pytest.mark.parametrize("name", NAMES[:4])
def test_on_a_gpu_profile_the_kernels_are_coalesced_and_free_of_bank_conflicts(open_runtime, name):
    routine = open_runtime().loops(NESTS, function=name)
    scalars = {"n": 1024, "m": 1024, "p": 1024, "alpha": 2.0}
    named = arguments(routine, **scalars)
    code = routine.generate(**named, device="gtx-980")
    (launch,) = code.launches
    params = hetsched.analyze(code.source)[launch["kernel"]].params
    args = {p.name: named.get(v, v) for p, v in zip(params, launch["args"], strict=True)}
    sizes = launch["global_size"], launch["local_size"]
    counts = hetsched.explain(
        code.source, launch["kernel"], *sizes, args=args, device="gtx-980"
    ).counts
    assert counts.far and max(access.sectors for access in counts.far) < 4.001
    assert all(access.passes < 1.001 for access in counts.accesses if access.space == "local")


def test_the_command_tunes_emits_and_saves(tmp_path, machine):
    np.save(tmp_path / "a.npy", a := np.random.default_rng(0).random((30, 50), np.float32))
    files = [
        "--arg",
        f"in={tmp_path / 'a.npy'}",
        "--out",
        tmp_path / "b.npy",
        "--emit",
        tmp_path / "k.cl",
    ]
    command = ["loops", NESTS, "--function", "transpose", "--arg", "n=30", "--arg", "m=50", *files]
    report = json.loads(
        cli(*command, "--budget", 0.1, "--devices", machine[0][0]["id"], "--json").stdout
    )
    assert sorted(report["nests"][0]["parallel"]) == ["i", "j"]
    assert np.array_equal(np.load(tmp_path / "b.npy"), a.T.ravel())
    assert hetsched.analyze(tmp_path / "k.cl")["nest0"].writes == {"out"}
    assert "multiply, transpose" in cli("loops", NESTS, status=2).stderr


def test_what_c_means_otherwise_than_it_seems_is_followed_or_refused(open_runtime):
    rt, a = open_runtime(), np.zeros(5, np.float32)
    rt.loops("""#if INT_MAX > 40000 && __STDC_VERSION__ >= 199901L && SIZE_MAX > UINT_MAX
        void f(int n, float *a) { for (int i = 0; i < n; i++) a[i] = 1; }
        #endif""")(5, a).result()
    assert (a == 1).all()
    with pytest.raises(hetsched.VariantError, match="sizeof"):
        rt.loops("void f(float a[3][8]) { for (int i = 0; i < 3; i++) a[i][0] = sizeof(a[0]); }")
    for body, why in [
        ("for (int i = -1; i < n - 1; i++) a[i + 1] = 7;", "negative number as unsigned"),
        ("for (unsigned i = 0; i < n; i++) if (i - 1 >= n) a[i + 9] = 7;", "'a'"),
    ]:
        with pytest.raises(hetsched.HetschedError, match=why):
            rt.loops(f"void f(unsigned n, float *a) {{ {body} }}")(5, a)

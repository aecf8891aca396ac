"""What runs is what the source, its headers and its options say."""

import numpy as np
import pytest
from support import python

import hetsched

STORE = "\nkernel void k(global int *a) { a[0] = V; }"


@pytest.fixture
def rt(open_runtime):
    return open_runtime()


def values(rt, source, options=""):
    """What each device stores."""
    kernel, found = rt.program(source, options).k, set()
    for device in rt.devices:
        kernel((1,), None, a := np.zeros(1, np.int32), device=device).result()
        found.add(int(a[0]))
    return found


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        ('#define H "v.h"\n#include H', []),
        ("#define S(x) #x\n#define IN(x) S(x.h)\n#include IN(v)", []),
        ("#include H", ['-DH=\\"v.h\\"']),
        (
            '#define H "no.h"\n#if __OPENCL_VERSION__\n#undef H\n'
            "#define H <v.h>\n#endif\n#include H",
            [],
        ),
        ('#inc\\\nlude \\\n "v.h"', []),
        ('%:include "v.h"', []),
        ('#if __has_include("v.h")\n#import "v.h"\n#endif', []),
        ("", ["-include", "v.h"]),
    ],
)
def test_an_edited_header_is_read_again(open_runtime, tmp_path, lines, options):
    (tmp_path / "k.cl").write_text(lines + STORE)
    (tmp_path / "no.h").write_text("#define V 99")
    options = [*options, "-I", str(tmp_path)] if "-include" in options else options
    first = open_runtime()
    for rt, value in ((first, 1), (first, 2), (open_runtime(), 3)):
        (tmp_path / "v.h").write_text(f"#define V {value}")
        assert values(rt, tmp_path / "k.cl", options) == {value}


def test_a_header_that_includes_itself_and_one_in_the_working_folder(rt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernels").mkdir()
    (source := tmp_path / "kernels/k.cl").write_text('#define V 0\n#include "x.h"' + STORE)
    for value in (4, 5):
        again = '#define SECOND\n#include "x.h"'
        (tmp_path / "x.h").write_text(
            f"#ifdef SECOND\n#undef V\n#define V {value}\n#else\n{again}\n#endif"
        )
        assert values(rt, source) == {value}


@pytest.mark.parametrize(
    ("options", "value"),
    [
        (["-DV='7'"], 55),
        (["-D", "V='\\n'"], 10),
        ([b"-DW=1 -DV=W+'0'"], 49),
        (['-DV="1 + 2"'], 3),
        (["-DV='1 + 2'"], 3),
        ("-DV='7'", 7),
        ("-DV=\"'7'\"", 55),
    ],
)
def test_options_mean_what_they_do_in_pyopencl(rt, options, value):
    assert values(rt, STORE, options) == {value}


def test_forced_options_are_part_of_the_program(rt, monkeypatch):
    source = "kernel void k(global int *a) {\n#ifdef V\na[0] = V;\n#endif\n}"
    for value in (1, 2):
        monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", f"-DV={value}")
        assert values(rt, source) == {value}


def test_a_rejected_option_is_named(rt):
    with pytest.raises(hetsched.BuildError, match=r"-cl-no-such-thing\b"):
        values(rt, STORE, "-DV=1 -cl-mad-enable -cl-no-such-thing")


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("__builtin_memcpy(a + i, c + i, 4);", ""),
        ("void (^f)(int) = ^(int j) { a[j] = 7; }; f(i);", "-cl-std=CL2.0"),
    ],
)
def test_a_write_that_the_analysis_cannot_follow_comes_back(open_runtime, body, options):
    source = f"""kernel void k(global float *a, global const float *c) {{
        int i = get_global_id(0); {body} }}"""
    assert hetsched.analyze(source, options)["k"].writes == {"a"}
    a, rt = np.zeros(4, np.float32), open_runtime()
    try:
        rt.program(source, options).k((4,), None, a, np.full(4, 7, np.float32)).result()
    except hetsched.BuildError:
        assert options  # blocks are optional
    else:
        assert a.tolist() == [7] * 4


@pytest.mark.parametrize("early", ["if (i & 1) { return h(y, i); }", "if (i & 1) return h(y, i);"])
@pytest.mark.parametrize("last", ["y[i] = 1;", "for (;;) return (void)(y[i] = 1);"])
def test_coarsening_keeps_a_call_in_a_return(rt, early, last):
    source = f"""void h(global int *y, int i) {{ y[i] = 7; }}
        kernel void k(global int *y) {{ int i = get_global_id(0); {early} {last} }}"""
    y = np.zeros(4, np.int32)
    rt.program(hetsched.coarsen(source, "k", 4)).k((1,), None, y).result()
    assert y.tolist() == [1, 7, 1, 7]


@pytest.mark.parametrize("guard", ["{}", "#ifdef cl_khr_fp16\n{}\n#endif"])
def test_a_half_by_value(guard):
    source = guard.format("#pragma OPENCL EXTENSION cl_khr_fp16 : enable")
    source += "\nkernel void k(global half *a, half s) { a[get_global_id(0)] *= s; }"
    assert hetsched.analyze(source)["k"].writes == {"a"}
    assert hetsched.explain(source, "k", (1024,), None, {"s": 2.0}, "h100").seconds


def test_a_program_is_analysed_for_the_devices_present_and_only_once():
    code = """
        import sys, numpy as np, hetsched
        guards = "".join(f"#ifdef cl_nobody_has_{i}\\nb[0] = {i};\\n#endif\\n" for i in range(9))
        source = "kernel void k(global int *a, global int *b) {\\n" + guards
        source += "#if UINT_MAX > 9 && defined(__OPENCL_VERSION__)\\na[0] = b[0];\\n#endif\\n}"
        a, b = np.zeros(1, np.int32), np.frombuffer(np.int32(5).tobytes(), np.int32)
        with hetsched.Runtime() as rt:
            rt.program(source).k((1,), None, a, b)
        print(a[0], "clang" in sys.modules or "pcpp" in sys.modules)
    """
    assert [python(code).stdout for _ in range(2)] == ["5 True\n", "5 False\n"]


@pytest.mark.parametrize("name", ["float4", "float8", "float16", "uint", "image2d_t", "min"])
def test_c_names_that_opencl_reserves(rt, name):
    loop = f"for (int i = 0; i < n; i++) y[i] = 2 * {name}[i];"
    double = rt.loops(f"void f(int n, float {name}[n], float y[n]) {{ {loop} }}")
    args = {"n": 37, name: np.arange(37, dtype=np.float32), "y": np.zeros(37, np.float32)}
    for variant in double.variants(**args, device=rt.devices[-1])[:4]:
        args["y"][:] = 0
        double(**args, device=rt.devices[-1], variant=variant).result()
        assert args["y"].tolist() == list(range(0, 74, 2))


@pytest.mark.parametrize(
    ("ending", "message"),
    [("}", ":1: this { is never closed"), ("}}\n}", ":3: this } closes nothing")],
)
def test_a_missing_brace_is_named(rt, ending, message):
    with pytest.raises(hetsched.BuildError, match=message):
        rt.loops("void f(float a[4]) {\nfor (int i = 0; i < 4; i++) { a[i] = i; " + ending)

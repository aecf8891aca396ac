import ast
import re
from pathlib import Path

import cuda_launches
import numpy as np
import pytest
from support import cli

import hetsched
from hetsched.compilers import nvidia

ROOT = Path(__file__).parents[2]
rng = np.random.default_rng(0)


def check(rt, tmp_path, routine, named, results, extra=(), **options):
    """NVRTC takes it, and it computes what the OpenCL does. `named` is in the host's order."""
    source = routine.generate(**named, **options, device="a100", language="cuda").source
    assert nvidia.binary(source, "sm_80", tmp_path)[0]
    args = [np.copy(value) if np.ndim(value) else value for value in (*named.values(), *extra)]
    cuda_launches.run(rt, source, args)
    returned = routine(**named, **options).result()
    for name in results:
        ours = args[list(named).index(name)]
        np.testing.assert_allclose(ours, named[name], rtol=1e-4, atol=1e-5)
    return source, args, returned


def test_loops_with_a_reduction_and_with_launches_that_shrink(rt, tmp_path):
    text = """float solve(int n, float new[n][n], float class[n]) {
        for (int k = 0; k < n; k++) {
            for (int i = k + 1; i < n; i++) new[i][k] /= new[k][k];
            for (int i = k + 1; i < n; i++)
                for (int j = k + 1; j < n; j++) new[i][j] -= new[i][k] * new[k][j];
        }
        float sum = 0;
        for (int i = 0; i < n; i++) sum += fabsf(class[i]) * sqrtf(new[i][i]);
        return sum;
    }"""
    n = 300
    named = {"n": n, "new": rng.random((n, n), "f") + n * np.eye(n, dtype="f")}
    named["class"] = rng.random(n, "f")
    source, args, total = check(rt, tmp_path, rt.loops(text), named, ["new"], [np.zeros(1, "f")])
    assert args[-1][0] == pytest.approx(total, rel=1e-4)
    assert source.count("<<<") < 20
    assert cuda_launches.launches(source, [n + 1, *args[1:]]) is None


@pytest.mark.parametrize("demo", sorted(ROOT.glob("demos/stencil_*.py")), ids=lambda p: p.stem)
def test_the_demos_stencils(rt, tmp_path, demo):
    nodes = ast.parse(demo.read_text()).body
    formula = next(
        n.value.value
        for n in nodes
        if isinstance(getattr(n, "value", 0), ast.Constant) and isinstance(n, ast.Assign)
    )
    boundary = re.search(r"rt.stencil\(\w+(?:, (?:boundary=)?(\(.*?\)|\S+?))?\)", demo.read_text())[
        1
    ]
    stencil = rt.stencil(formula, ast.literal_eval(boundary or "'fixed'"))
    dtype = np.uint8 if "life" in demo.stem else np.float32
    named = {
        name: (
            rng.random(max(stencil._least_shapes(name, (420, 420), 9)))
            * (2 if dtype is np.uint8 else 0.2)
        ).astype(dtype)
        for name in stencil.arrays
    }
    named |= {name: 20 if name in stencil._formulas.positions else 0.05 for name in stencil.scalars}
    check(rt, tmp_path, stencil, named, stencil.written, steps=9)


def test_a_stream(rt, tmp_path):
    stream = rt.stream().zip("clamp(x * y, 0.1f, top)").reduce_rows("a + b", 0)
    x, y = rng.random((2, 37, 5000), "f")
    source = stream.generate(x, y, top=0.5, device="h100", language="cuda").source
    assert nvidia.binary(source, "sm_90", tmp_path)[0]
    cuda_launches.run(rt, source, [x, y, 0.5, 0.0, out := np.zeros(37, "f")])
    np.testing.assert_allclose(out, np.clip(x * y, 0.1, 0.5).sum(axis=1), rtol=1e-4)


def test_cuda_needs_a_card_to_be_named(rt, tmp_path):
    with pytest.raises(hetsched.UsageError, match="is a CPU"):
        rt.stream().map("x").generate(np.ones(4, "f"), device="cpu-pocl", language="cuda")
    words = ["stencil", "u[i] = u[i-1] + u[i+1]", "--shape", "9999", "--emit", tmp_path / "u.cu"]
    assert "--profile h100" in cli(*words, status=2).stderr
    cli(*words, "--profile", "h100")
    assert "launch_stencil_u(float *u, cudaStream_t stream)" in (tmp_path / "u.cu").read_text()


def test_a_files_other_declarations_do_not_matter(rt):
    text = """#include "math.h"
        extern int verbosity; static FILE *log; int counter = 0;
        struct step { void (*run)(int); unsigned bits : 3; };
        typedef float real; typedef real (*hook)(real);
        enum { ONE = 1, TWO };
        static const real weight = 4;
        int other(struct step *s) { return counter++; }
        void scale(int n, real a[n]) { for (int i = 0; i < n; i++) a[i] *= weight * TWO; }"""
    rt.loops(text, function="scale")(8, a := np.ones(8, "f")).result()
    assert (a == 8).all()

"""What compilers and measurements add to an explanation."""

import gzip
import json
from pathlib import Path

import pytest
from support import cli

import hetsched

HUNGRY = """__global__ void __launch_bounds__(1024) k(float *y, const float *x, int n) {
    float s[W];
    #pragma unroll
    for (int j = 0; j < W; j++) s[j] = x[threadIdx.x + j * 1024];
    for (int r = 0; r < n; r++) {
        #pragma unroll
        for (int j = 0; j < W; j++) s[j] = s[j] * s[(j + 1) % W] + expf(x[r]);
    }
    #pragma unroll
    for (int j = 0; j < W; j++) y[threadIdx.x + j * 1024] = s[j];
}"""
TILED = """kernel void k(global float *a) {
    for (int i = 0; i < T; i++) a[get_global_id(0) + i * get_global_size(0)] *= UNUSED + 2;
}"""


@pytest.mark.parametrize(("card", "compiler"), [("a100", "NVRTC"), ("mi250x", "Clang")])
def test_the_compilers_registers_and_spills_are_used_and_kept(tmp_path, card, compiler):
    def explained(width, **more):
        options = f"-DW={width}"
        return hetsched.explain(
            HUNGRY, "k", 1 << 20, 1024, {"n": 64}, card, options, home=tmp_path, **more
        )

    small, large = explained(8), explained(160)
    for found in (small, large):
        assert found.registers_from.startswith(f"by {compiler}"), found.registers_from
    assert small.registers < large.registers
    assert not small.counts.compiled.spilled and large.counts.compiled.instructions["spill"]
    assert "spills" in [advice.cause for advice in large.advice]
    assert explained(8, compiler=False).registers_from == "estimated from the source"
    kept = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("compiled/*")}
    assert explained(160).seconds == large.seconds and len(kept) == 2
    assert kept == {file: file.stat().st_mtime_ns for file in tmp_path.rglob("compiled/*")}


@pytest.mark.parametrize("card", ["h100", "w7800"])
def test_opencl_and_a_toolkits_headers_are_compiled_too(tmp_path, card):
    modern = """namespace cg = cooperative_groups;
        template <class T> __global__ void k(T *y) {
            auto warp = cg::tiled_partition<32>(cg::this_thread_block());
            y[threadIdx.x] = cg::reduce(warp, __half2float(y[threadIdx.x]), cg::plus<float>());
        }"""
    for text, name in ((modern, "k<half>"), (TILED.replace("T;", "4;"), "k")):
        found = hetsched.explain(text, name, 256, 256, {}, card, "-DUNUSED=1", home=tmp_path)
        assert found.registers_from.startswith("by "), found.registers_from
    image = "kernel void k(write_only image2d_t i) { write_imagef(i, (int2)0, (float4)1); }"
    assert "has no form in CUDA" in hetsched.explain(image, "k", 64, 64, device=card).registers_from


def test_fields_side_by_side_are_coalesced_and_advice_says_what_tune_can_do():
    def advice(body):
        text = f"""kernel void k(global float2 *a, global float *b, int n) {{
            int i = get_global_id(0); {body} }}"""
        found = hetsched.explain(text, "k", 1 << 22, 128, {"n": 512}, "a6000", compiler=False)
        return {own.cause: own for own in found.advice}

    assert "uncoalesced access" not in advice("b[i] = a[i].x + a[i].y;")
    assert "cannot" in str(advice("b[i] = a[16 * i].x;")["uncoalesced access"])
    product = Path(__file__).parents[2] / "demos/matmul.cl"
    found = hetsched.explain(product, None, (1024, 1024), (16, 16), {"n": 1024}, "gtx-980")
    assert [own.cause for own in found.advice if own.tunable] == ["missed reuse"]


def ranked(tmp_path, *more, check=True):
    (file := tmp_path / "k.cl").write_text(TILED)
    words = ["--global", "1048576/T", "--local", 64, "-D", "T=1,2,4,8,16,32", "-D", "UNUSED=0"]
    done = cli(
        "explain", file, *words, "--device", "gtx-980", "--json", *more, status=0 if check else 2
    )
    return (
        {c["choice"][5:]: c for c in json.loads(done.stdout)["choices"]} if check else done.stderr
    )


def test_a_few_measurements_correct_the_rest(tmp_path):
    milliseconds = {1: 8.0, 4: 2.1, 32: 0.3, 64: 0.2}
    (sheet := tmp_path / "t.csv").write_text("T;note;ms\n1;a;8,0\n4;;2,1\n32;;0,3\n64;;0,2\n")
    rows = {str(t): {"T": t, "time": time} for t, time in (milliseconds | {2: "failed"}).items()}
    cache = json.dumps({"tune_params_keys": ["T"], "cache": rows})
    (packed := tmp_path / "t.json.gz").write_bytes(gzip.compress(cache.encode()))
    (unclosed := tmp_path / "t.json").write_text(cache[:-2] + ",\n")
    first, *others = (ranked(tmp_path, "--measured", file) for file in (sheet, packed, unclosed))
    assert list(first) == ["32", "16", "8", "4", "2", "1"] and first["4"][
        "seconds"
    ] == pytest.approx(0.0021)
    assert first["8"]["low"] < 0.0011 < first["8"]["high"] < 0.004
    for other in others:
        assert other["8"]["seconds"] == pytest.approx(first["8"]["seconds"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("T,speed\n1,2\n", "needs a header"),
        ("T,ms\n1,soon\n", "line 2"),
        ("T,ms\n1 -include x,2\n", "number or a word"),
        ("UNUSED,ms\n1,2\n", "which T"),
        ("T,ms\n", "holds no time"),
    ],
)
def test_bad_measurements_are_named(tmp_path, text, cause):
    (sheet := tmp_path / "t.csv").write_text(text)
    assert cause in ranked(tmp_path, "--measured", sheet, check=False)

import json

import numpy as np
import pytest
from cuda_as_opencl import as_opencl
from support import cli

import hetsched
from hetsched.kernel.analysis import read_valid_program

HOST = """
#include <cuda_runtime.h>
#include <vector>
class Log { public: virtual void say(const char *text) { puts(text); } };
%s
int main() {
    std::vector<float> host(64);
    cudaDeviceSynchronize();
    return 0;
}
"""
N = 64
X = np.arange(N, dtype=np.float32)
ID = "int i = blockIdx.x * blockDim.x + threadIdx.x;"
KERNELS = {
    "plain": (
        f"__global__ void k(float *y, const float *__restrict__ x) {{ {ID} y[i] = 2 * x[i]; }}",
        2 * X,
    ),
    "shared": (
        f"""__global__ void __launch_bounds__(16) k(float *y, const float *x) {{
            __shared__ float tile[16];
            {ID} tile[threadIdx.x] = x[i];
            __syncthreads();
            y[i] = tile[blockDim.x - 1 - threadIdx.x];
        }}""",
        X.reshape(-1, 16)[:, ::-1].ravel(),
    ),
    "dynamic shared": (
        f"""extern "C" __global__ void k(float *y, const float *x) {{
            extern __shared__ float tile[];
            {ID} tile[threadIdx.x] = __ldg(x + i);
            __syncthreads();
            y[i] = tile[0];
        }}""",
        X // 16 * 16,
    ),
    "helpers and references": (
        """__device__ inline uint32_t me() { return blockIdx.x * blockDim.x + threadIdx.x; }
        __device__ void add(float &to, const float &what) { to += what + me(); }
        __global__ void k(float *y, const float *x) {
            float s = 1; add(s, x[me()]); y[me()] = s;
        }""",
        2 * X + 1,
    ),
    "constants and vectors": (
        f"""__constant__ float w[2] = {{2, 3}};
        __global__ void k(float *y, const float *x) {{
            {ID} float4 v = reinterpret_cast<const float4 *>(x)[i / 4];
            float2 p = make_float2(v.x, i);
            y[i] = fmaxf(p.x * w[0] + p.y * w[1], 5.f);
        }}""",
        np.maximum(X // 4 * 8 + 3 * X, 5),
    ),
    "atomics": (
        f"""__global__ void k(float *y, const float *x) {{
            __shared__ int count;
            {ID} if (threadIdx.x == 0) count = 0;
            __syncthreads();
            atomicAdd(&count, 2);
            __syncthreads();
            y[i] = count;
        }}""",
        np.full(N, 32),
    ),
    "template": (
        f"""namespace lib {{
        template <typename T, int R> __global__ void k(T *y, const T *x) {{
            {ID} T s = T(0);
            #pragma unroll
            for (int r = 0; r < R; r++) s += x[i];
            if constexpr (R > 2) s += 1;
            y[i] = s;
        }} }}
        void start(float *y) {{ lib::k<float, 3><<<4, 16>>>(y, y); }}""",
        3 * X + 1,
    ),
    "methods": (
        f"""struct Sum {{ float total; __device__ void add(float v) {{ total += v; }} }};
        __global__ void k(float *y, const float *x) {{
            {ID} if (i >= 60) return;
            Sum s; s.total = 0; s.add(x[i]); s.add(1); y[i] = s.total;
        }}""",
        (X + 1) * (X < 60),
    ),
}


def run(rt, text, factor=1):
    module = read_valid_program(text, "").module
    (kernel,) = module.kernels.values()
    y = np.zeros(N, np.float32)
    rt.program(as_opencl(module, kernel)).entry((N // factor,), (16 // factor,), y, X).result()
    return y


@pytest.mark.parametrize("name", KERNELS)
def test_what_is_read_and_what_is_coarsened_compute_the_same(rt, name):
    kernel, expected = KERNELS[name]
    text = HOST % kernel
    (info,) = hetsched.analyze(text).values()
    assert info.writes == {"y"}
    np.testing.assert_array_equal(run(rt, text), expected)
    for factor, stride in ((4, 1), (2, 0), (2, 4)):
        coarse = hetsched.coarsen(text, "k", factor, stride=stride)
        assert "get_" not in coarse and "class Log" in coarse
        np.testing.assert_array_equal(run(rt, coarse, factor), expected)
    alone = hetsched.coarsen(text, "k", 2, device_only=True)
    assert "Log" not in alone
    np.testing.assert_array_equal(run(rt, alone, 2), expected)


MODERN = {
    "groups": (
        """namespace cg = cooperative_groups;
        __global__ void k(float *y, const float *x) {
            __shared__ float tile[16];
            cg::thread_block block = cg::this_thread_block();
            auto four = cg::tiled_partition<4>(block);
            int i = cg::this_grid().thread_rank();
            tile[block.thread_rank()] = x[i];
            cg::sync(block);
            y[i] = tile[15 - block.thread_index().x] + 100 * four.meta_group_rank();
        }""",
        X.reshape(-1, 16)[:, ::-1].ravel() + X % 16 // 4 * 100,
    ),
    "constructors": (
        f"""constexpr int twice(int n) {{ return 2 * n; }}
        struct Base {{ float shift; __device__ Base(float s) : shift(s) {{}} }};
        struct Line : Base {{
            float slope, unit = 1;
            __device__ Line(float a, float b) : Base(b), slope(a) {{ slope += unit; }}
            __device__ float operator()(float v) const {{ return slope * v + shift; }}
        }};
        struct Sum {{ float total = 7; }};
        __global__ void k(float *y, const float *x) {{
            {ID} Line f(twice(2), i); Sum s; y[i] = f(x[i]) + s.total;
        }}""",
        6 * X + 7,
    ),
    "lambdas": (
        f"""template <class F> __device__ void thrice(F f) {{ for (int r = 0; r < 3; r++) f(r); }}
        __global__ void k(float *y, const float *x) {{
            {ID} float sum = 0, step = 2;
            auto scaled = [=](float v) {{ return v * step; }};
            step = 100;
            thrice([&](int r) {{ sum += scaled(i) + r; }});
            y[i] = sum + step;
        }}""",
        6 * X + 103,
    ),
}


@pytest.mark.parametrize("name", MODERN)
def test_todays_cpp_is_read_as_it_runs(rt, name):
    kernel, expected = MODERN[name]
    np.testing.assert_array_equal(run(rt, HOST % kernel), expected)
    assert not hetsched.explain(HOST % kernel, "k", 4096, 16, device="gtx-980").notes


@pytest.mark.parametrize(("one", "word"), [("half", "half"), ("__nv_bfloat16", "bfloat16")])
def test_a_pair_of_halves_is_one_access_and_one_operation(one, word):
    def explained(type, value):
        text = f"__global__ void k({type} *y, {type} *x) {{ {ID} y[i] = {value}; }}"
        return hetsched.explain(text, "k", 1 << 20, 256, device="gtx-980")

    single = explained(one, f"__float2{word}(2 * (float)x[i])")
    pair = explained(f"{one}2", "__hmul2(x[i], x[i]) + x[i]")
    assert (single.footprint_bytes, pair.footprint_bytes) == (4 << 20, 8 << 20)
    assert pair.counts.operations["float"].items == 2 << 20 and not pair.notes


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ('asm("mov.u32 %0, %%laneid;" : "=r"(i));', "inline assembly"),
        (
            "using namespace nvcuda::wmma; fragment<accumulator, 16, 16, 16, float> c; "
            "mma_sync(c, c, c, c);",
            "tensor-core",
        ),
    ],
)
def test_what_is_not_priced_gets_a_note_and_a_wider_interval(line, note):
    plain, noted = (
        hetsched.explain(
            f"__global__ void k(float *y) {{ {ID} y[i] = 1;\n{own} }}",
            "k",
            4096,
            256,
            device="gtx-980",
        )
        for own in ("", line)
    )
    assert note in noted.notes[0] and ":2:" in noted.notes[0]
    assert noted.high / noted.seconds > plain.high / plain.seconds


def test_a_kernel_that_cannot_be_read_stops_no_other(tmp_path):
    (file := tmp_path / "two.cu").write_text(
        "__device__ float sum(float v) { return cub::Sum(v); }\n"
        "__global__ void hard(float *y) { y[0] = sum(1); }\n"
        "template <class T> __global__ void some(T *y) { y[0].x = 1; }\n"
        "struct Size { int n; short m[2]; };\n"
        "__global__ void easy(float *y, Size s) { y[threadIdx.x * s.m[1]] = 1; }\n"
        "void host() { some<float2><<<1, 1>>>(0); some<int><<<1, 1>>>(0); }"
    )
    assert set(hetsched.analyze(file)) == {"easy", "some<float2>"}
    assert list(json.loads(cli("analyze", file, "--json").stdout)["unread"]) == ["hard"]
    with pytest.raises(hetsched.BuildError, match=r"hard cannot be read.\ntwo.cu:1: .*'cub'"):
        hetsched.explain(file, "hard", 32, 32, device="gtx-980")
    (access,) = hetsched.explain(file, "easy", 32, 32, {"s": [0, 0, 8]}, "gtx-980").accesses
    assert access.sectors == 32


def test_coarsening_divides_the_blocks_of_that_kernels_launches_alone():
    text = """#define N 64 // k<<<1, 64>>>
        template <int W> __global__ void k(float *y) { y[threadIdx.x] = W; }
        __global__ void other(float *y) { y[0] = 1; }
        template <int W> void some(float *y) { k<W><<<1, N>>>(y); }
        void host(float *y, dim3 b) {
            k<2><<<dim3(1, 2), 64, 0, 0>>>(y); k<2> <<<1, b>>>(y); other<<<1, 64>>>(y);
        }"""
    coarse = hetsched.coarsen(text, "k<2>", 4)
    for launch in (
        "// k<<<1, 64>>>",
        "k<2><<<dim3(1, 2), 16, 0, 0>>>(y); k<2> <<<1, k_block(dim3(b))>>>(y); other<<<1, 64>>>",
        "k<W><<<1, ((void *)k<W> == (void *)k<2> ? k_block(dim3(N)) : dim3(N))>>>",
        "if (block.x % 4)",
    ):
        assert launch in coarse


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        ("k<<<1, 6>>>(y);", "block of 6 cannot be divided by 4"),
        ("cudaLaunchKernel((void *)k, 1, 64, 0);", "passed on"),
        ("auto f = k; f<<<1, 64>>>(y);", "passed on"),
    ],
)
def test_a_launch_that_cannot_be_adjusted_is_refused(host, cause):
    text = f"__global__ void k(float *y) {{ y[threadIdx.x] = 1; }}\nvoid h(float *y) {{ {host} }}"
    with pytest.raises(hetsched.VariantError, match=f"{cause}.*line 2.*--device-only"):
        hetsched.coarsen(text, "k", 4)


def test_launch_bounds_shrink_with_the_block():
    assert "__launch_bounds__(4)" in hetsched.coarsen(KERNELS["shared"][0], "k", 4)


def test_a_kernel_and_its_opencl_twin_are_explained_alike():
    body = """float s = 0;
        for (int k = 0; k < n; k++) s += a[y * n + k] * b[k * n + x];
        c[y * n + x] = s;"""
    cuda = f"""__global__ void mm(const float *a, const float *b, float *c, int n) {{
        int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
        {body} }}"""
    opencl = f"""kernel void mm(global float *a, global float *b, global float *c, int n) {{
        int x = get_global_id(0), y = get_global_id(1); {body} }}"""
    ours, theirs = (
        hetsched.explain(text, None, (512, 512), (16, 16), {"n": 512}, "a100")
        for text in (cuda, opencl)
    )
    assert ours.flops == theirs.flops == 2 * 512**3
    assert ours.seconds == pytest.approx(theirs.seconds, rel=0.02)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("y[0] = __shfl_down_sync(~0u, y[0], 1);", ":2: k cannot be coarsened: __shfl_down_sync"),
        ("volatile float *p = y; p[0] = 1;", "volatile"),
        ("const float &old = y[0]; y[0] = 1; y[1] = old;", "reference to a constant"),
        ("if (threadIdx.x) { __shared__ float s[4]; s[1] = 1; y[0] = s[0]; }", "shared 's'"),
        ("y[0] = tex1Dfetch<float>(t, 0);", "texture"),
        ("y[0] = [&] { return y[1]; }();", "<source>:2"),
    ],
)
def test_what_cannot_be_coarsened_is_named(line, cause):
    with pytest.raises(hetsched.VariantError, match=cause):
        hetsched.coarsen(
            f"__global__ void k(float *y, cudaTextureObject_t t) {{\n{line}\n}}", "k", 2
        )


def test_an_unknown_function_and_a_bare_template_say_what_to_do():
    with pytest.raises(hetsched.BuildError, match=r":2: .*wmma_magic"):
        hetsched.analyze("__global__ void k(float *y) {\n y[0] = wmma_magic(1); }")
    template = "template <int W> __global__ void k(float *y) { y[threadIdx.x * W] = 1; }"
    with pytest.raises(hetsched.BuildError, match="Name an instance"):
        hetsched.analyze(template)
    (access,) = hetsched.explain(template, "k<8>", 256, 256, device="a100").accesses
    assert access.sectors == 32


def test_the_commands_take_a_hip_file_with_a_grid_and_blocks(tmp_path):
    (file := tmp_path / "k.hip").write_text(HOST % KERNELS["plain"][0])
    (kernel,) = json.loads(cli("analyze", file, "--json").stdout)["kernels"]
    assert (kernel["reads"], kernel["writes"]) == (["x"], ["y"])
    sizes = ["--grid", "4096/B,2", "--block", "B", "-D", "B=64,128"]
    choices = json.loads(cli("explain", file, *sizes, "--device", "w7800", "--json").stdout)[
        "choices"
    ]
    assert {(*c["global_size"], *c["local_size"]) for c in choices} == {
        (4096, 2, 64, 1),
        (4096, 2, 128, 1),
    }
    assert cli("coarsen", file, "--factor", 2).stdout == hetsched.coarsen(file, "k", 2)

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
        assert "__global__" in coarse and "get_" not in coarse and "Log" not in coarse
        np.testing.assert_array_equal(run(rt, coarse, factor), expected)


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

"""The register estimate against ptxas: registers.py REGISTERS.csv RODINIA_FOLDER [libnvrtc.so]

With NVRTC (pip's nvidia-cuda-nvrtc; it needs no GPU), this project's kernels are also
translated to CUDA by macros and compiled for sm_90. Each file in turn is left out of the fit.
"""

import csv
import re
import sys
from pathlib import Path

import numpy as np
from common import report
from corpus import options_for
from nvrtc import compile_cuda
from scipy.optimize import least_squares

from hetsched.kernel.analysis import read_valid_program
from hetsched.kernel.preprocess import expand
from hetsched.kernel.registers import features, least_registers
from hetsched.opencl.hardware import registers_in

ROOT = Path(__file__).parents[1]
AS_CUDA = """
typedef unsigned uint; typedef unsigned char uchar;
#define AXIS(v, d) (d == 0 ? v.x : d == 1 ? v.y : v.z)
#define get_local_id(d) AXIS(threadIdx, d)
#define get_group_id(d) AXIS(blockIdx, d)
#define get_local_size(d) AXIS(blockDim, d)
#define get_global_size(d) (AXIS(blockDim, d) * AXIS(gridDim, d))
#define get_global_id(d) (AXIS(blockIdx, d) * AXIS(blockDim, d) + AXIS(threadIdx, d))
#define barrier(flags) __syncthreads()
#define atomic_add atomicAdd
#define atomic_inc(p) atomicAdd(p, 1)
#define as_float __int_as_float
#define clamp(x, a, b) min(max(x, a), b)
#define M_SQRT1_2_F 0.70710678f
float4 operator-(float4 a, float4 b) { return {a.x - b.x, a.y - b.y, a.z - b.z, a.w - b.w}; }
"""


def by_ptxas(nvrtc, program):
    text = re.sub(r"\b(__)?global\b", "", expand(program.source).text)
    text = re.sub(
        r"\b(__)?kernel\b", 'extern "C" __global__', re.sub(r"\b(__)?local\b", "__shared__", text)
    )
    _, log = compile_cuda(nvrtc, AS_CUDA + text, ["--ptxas-options=-v", "-default-device"])
    return registers_in(log) or sys.exit(log)


def fitted(x, y):
    start = np.linalg.lstsq(x, np.log(y))[0]
    return least_squares(lambda w: np.exp(x @ w) - y, start, loss="soft_l1").x


rows = []
with Path(sys.argv[1]).open() as file:
    for row in csv.DictReader(file):
        path = Path(sys.argv[2], row["file"]).absolute()
        program = read_valid_program(path, options_for(path, Path(sys.argv[2]).absolute()))
        rows.append(
            ("Rodinia", row["file"].split("/")[1], program, row["kernel"], int(row["registers"]))
        )
for library in sys.argv[3:]:
    for path in (
        ROOT / "benchmarks/gpu_kernels.cl",
        ROOT / "hetsched/runtime/probes.cl",
        ROOT / "benchmarks/mixed.cl",
    ):
        program = read_valid_program(path, "")
        rows += [("our own", path.name, program, *e) for e in by_ptxas(library, program).items()]
sets, files, y = (np.array([row[i] for row in rows]) for i in (0, 1, 4))
x = np.array([features(p.module, p.module.kernels[name]) for _, _, p, name, _ in rows])
held_out = np.zeros(len(y))
for name in set(files):
    held_out[files == name] = np.exp(x[files == name] @ fitted(x[files != name], y[files != name]))
held_out = np.maximum(
    held_out, [least_registers(r[2].module, r[2].module.kernels[r[3]]) for r in rows]
)
shipped = np.array([program.kernels[name].registers for _, _, program, name, _ in rows])
print("WEIGHTS =", tuple(fitted(x, y).round(3).tolist()))
for name in dict.fromkeys(sets):
    own = y[sets == name]
    constant = np.abs(own - np.median(own)).mean()
    error = np.abs(held_out[sets == name] - own).mean()
    report(f"{name}, {len(own)} kernels: the best constant's mean error", constant, unit="")
    report("  the estimate's, as shipped", np.abs(shipped[sets == name] - own).mean(), unit="")
    report(f"  cross-validated ({error:.1f}) / the constant's", error / constant, 0.9)

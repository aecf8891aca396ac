"""Running an emitted CUDA file without a card.

Its host function is compiled as C, with each launch turned into a line of output. Its kernels go
through the CUDA reader, and those launches are then made in OpenCL.
"""

import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from cuda_as_opencl import as_opencl

from hetsched.kernel.analysis import read_valid_program
from hetsched.kernel.types import Pointer
from hetsched.memory.dtypes import scalar_dtype

_RUNTIME = r"""
#include <stdio.h>
typedef int cudaError_t, cudaStream_t;
enum { cudaSuccess, cudaErrorInvalidValue };
static long handles = 1000;
static int cudaMallocAsync(void **to, long n, int s) {
    printf("scratch %ld %ld\n", ++handles, n); *to = (void *)handles; return 0;
}
static int cudaFreeAsync(void *p, int s) { return 0; }
static int cudaGetLastError(void) { return 0; }
#define SHOW(x) { __auto_type v = (x); double d = 0; long n = 0; \
    __builtin_choose_expr(__builtin_classify_type(v) == 8, d, n) = \
        (__typeof__(__builtin_choose_expr(__builtin_classify_type(v) == 8, d, n)))v; \
    d ? printf(" %.17g", d) : printf(" %ld", n); }
"""
_LAUNCH = re.compile(r"(\w+)<<<dim3\((.*?)\), dim3\((.*?)\), 0, stream>>>\((.*)\);")


def _shown(launch):
    values = ", ".join(launch.groups()[1:]).split(", ")
    head = f'printf("{launch[1]} {launch[2].count(",") + 1}");'
    return head + "".join(f"SHOW({value})" for value in values) + 'puts("");'


def launches(source, args):
    """The lines of its host function, or None if that refuses. An array stands as its position."""
    host = source.partition("#ifndef __CUDACC_RTC__")[2].replace("#endif", "")
    given = [f"(void *){i + 1}" if np.ndim(a) else repr(a) for i, a in enumerate(args)]
    call = f"{re.search(r'launch_[a-zA-Z0-9_]+', host)[0]}({', '.join(given)}, 0)"
    body = _LAUNCH.sub(_shown, host.replace('extern "C"', ""))
    with tempfile.TemporaryDirectory() as folder:
        text, program = f"{_RUNTIME}{body}int main() {{ return {call}; }}", Path(folder, "host")
        subprocess.run(["gcc", "-w", "-xc", "-", "-o", program], input=text, text=True, check=True)
        done = subprocess.run([program], capture_output=True, text=True)
    return None if done.returncode else [line.split() for line in done.stdout.splitlines()]


def run(rt, source, args):
    """Changes the arrays among `args`, as the host function would on a card."""
    module, programs, device = read_valid_program(source, "").module, {}, rt.devices[0]
    arrays = {i + 1: rt.array(a) for i, a in enumerate(args) if np.ndim(a)}
    scratch = {}
    for name, first, *numbers in launches(source, args):
        if name == "scratch":
            scratch[int(first)] = int(numbers[0])
            continue
        kernel, rank = module.kernels[name], int(first)
        grid, block = (np.array(numbers[at : at + rank], int) for at in (0, rank))
        values = []
        for param, word in zip(kernel.params, numbers[2 * rank :], strict=True):
            if not isinstance(param.type, Pointer):
                values.append(float(word) if param.type.kind == "f" else int(word))
                continue
            if int(word) not in arrays:
                dtype = scalar_dtype(param.type.target)
                arrays[int(word)] = rt.zeros(-(-scratch[int(word)] // dtype.itemsize), dtype)
            values.append(arrays[int(word)])
        if name not in programs:
            programs[name] = rt.program(as_opencl(module, kernel))
        programs[name].entry(tuple(grid * block), tuple(block), *values, device=device)
    for i, array in enumerate(args):
        if np.ndim(array):
            array[...] = arrays[i + 1].get()

"""PolyBench-ACC's OpenMP kernels as they stand: polybench.py speed|cuda FOLDER [NAME...]

`speed` tunes each, and times it against gcc with and without its OpenMP pragmas. Calls that take
half a second are timed once. `cuda` has NVRTC compile each one's CUDA, and runs that through the
CUDA reader and OpenCL, against gcc's results.
"""

import copy
import ctypes
import re
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path
from time import perf_counter

import cuda_launches
import numpy as np

import hetsched
from benchmarks.common import REPEATS, report, scratch_home, summarise
from hetsched.compilers import nvidia

mode, root, *wanted = sys.argv[1:]
SIZE, BUDGET_SECONDS = "STANDARD" if mode == "speed" else "MINI", 3
UTILITIES = Path(root, "OpenMP", "utilities")
SERIAL = "One core"
COMPILERS = {"OpenMP": "gcc -O3 -march=native -fopenmp", SERIAL: "gcc -O3 -march=native"}
SCALARS = {"int": ctypes.c_int, "float": ctypes.c_float, "double": ctypes.c_double}
LONG_SECONDS = 0.5


def source_of(path):
    """Without `static`, and with the brace that one file lacks."""
    text = re.sub(r"static\s+(?=void\s+kernel_)", "", path.read_text(errors="replace"))
    head, main, rest = text.partition("int main(")
    return head + "}\n" * (head.count("{") - head.count("}")) + main + rest


def arguments(routine, path, flags):
    """Sizes are the header's. Square matrices are made dominant, so that the solvers are stable."""
    macros = subprocess.check_output(
        ["gcc", "-E", "-dM", *flags, path.with_suffix(".h")], text=True
    )
    sizes = {name.lower(): int(n) for name, n in re.findall(r"#define ([A-Z]+) (\d+)\n", macros)}
    named = {
        p.name: sizes.get(p.name, 0.5 / sizes.get("ni", 1))
        for p in routine._params
        if not p.is_memory
    }
    named |= {"float_n": float(named["n"])} if "float_n" in named else {}
    rng = np.random.default_rng(0)
    for name, (shape, dtype) in routine._missing_arrays(named).items():
        values = np.resize(rng.random(1_000_003) + 0.5, shape)
        named[name] = (values * (9 if dtype.kind == "i" else 1)).astype(dtype, copy=False)
        if path.stem in ("cholesky", "lu", "ludcmp", "trisolv", "gramschmidt") and name == "A":
            named[name] += 2 * len(values) * np.eye(*shape, dtype=dtype)
        if (path.stem, name) in (("adi", "A"), ("durbin", "r"), ("symm", "A")):
            named[name] /= len(values)
    return named


def in_c(library, routine, named):
    arrays = {k: v.copy() for k, v in named.items() if isinstance(v, np.ndarray)}
    args = [
        ctypes.c_void_p(arrays[p.name].ctypes.data)
        if p.is_memory
        else SCALARS[str(p.type)](named[p.name])
        for p in routine._params
    ]
    began = perf_counter()
    getattr(library, routine.name)(*args)
    return perf_counter() - began, arrays


def in_opencl(routine, named, device):
    arrays = {k: rt.array(v) for k, v in named.items() if isinstance(v, np.ndarray)}
    began = perf_counter()
    routine(**named | arrays, device=device).result()
    return perf_counter() - began, arrays


def agrees(ours, theirs):
    with np.errstate(all="ignore"):
        scale = (
            np.abs(theirs[np.isfinite(theirs)]).max(initial=0) * 1e4 * np.finfo(theirs.dtype).eps
            if theirs.dtype.kind == "f"
            else 0
        )
        return np.allclose(ours, theirs, 0, scale, equal_nan=True)


def prepared(path):
    flags = [f"-I{UTILITIES}", f"-I{path.parent}", f"-D{SIZE}_DATASET"]
    text, libraries = source_of(path), {}
    routine = rt.loops(text, function=re.search(r"void (kernel_\w+)", text)[1], options=flags)
    for name, command in COMPILERS.items():
        out = Path(home, f"{path.stem}{name}.so")
        words = [*command.split(), "-w", "-shared", "-fPIC", *flags, "-xc", "-", "-lm", "-o", out]
        source = text.partition("int main(")[0]
        if not subprocess.run(words, input=source, text=True, capture_output=True).returncode:
            libraries[name] = ctypes.CDLL(out)
    return routine, arguments(routine, path, flags), libraries


def speed(path):
    """Whether it is right, whether OpenMP's is, and its speed over each compiler's.

    Where the pragmas do not compile, give other results or lose time, the serial code stands in.
    """
    (routine, named, libraries), device = prepared(path), rt.devices[0]
    try:
        routine.tune(**named, budget_seconds=BUDGET_SECONDS, device=device)
    except hetsched.VariantError as error:
        print(f"{path.stem} runs untuned: {error}", flush=True)
    in_opencl(routine, named, device)
    sides = {name: partial(in_c, library, routine, named) for name, library in libraries.items()}
    sides["ours"] = partial(in_opencl, routine, named, device)
    times, results = {name: [] for name in sides}, {}
    for _ in range(REPEATS):
        for name, own in times.items():
            if not own or own[0] < LONG_SECONDS:
                seconds, arrays = sides[name]()
                own.append(seconds)
                results[name] = [np.asarray(arrays[key]) for key in routine.written]
    right = {name: all(map(agrees, own, results[SERIAL])) for name, own in results.items()}
    seconds = {name: statistics.median(own) for name, own in times.items()}
    threaded = min(seconds[name] for name in libraries if right[name])
    gains = {"OpenMP": threaded / seconds["ours"], SERIAL: seconds[SERIAL] / seconds["ours"]}
    print(path.stem, right, {name: round(own, 3) for name, own in seconds.items()}, flush=True)
    return right["ours"], right.get("OpenMP", False), gains


def cuda(path):
    """Whether NVRTC takes it, and whether it is right."""
    routine, named, libraries = prepared(path)
    source = routine.generate(**named, device="a100", language="cuda").source
    ours = {p.name: copy.copy(named[p.name]) for p in routine._params}
    cuda_launches.run(rt, source, list(ours.values()))
    _, theirs = in_c(libraries[SERIAL], routine, named)
    compiles = bool(nvidia.binary(source, "sm_80", Path(home))[0])
    return compiles, all(agrees(ours[key], theirs[key]) for key in routine.written)


paths = [p for p in sorted(Path(root, "OpenMP").rglob("*.c")) if p.parent != UTILITIES]
with scratch_home() as home, hetsched.Runtime(home=home) as rt:
    judge = {"speed": speed, "cuda": cuda}[mode]
    results = {path.stem: judge(path) for path in paths if not wanted or path.stem in wanted}
first, second = (f"{sum(own[at] for own in results.values())} of {len(results)}" for at in (0, 1))
if mode == "cuda":
    report("PolyBench's kernels whose CUDA is compiled by NVRTC", first)
    report("Those whose CUDA gives gcc's results", second)
else:
    gains = {name: own[2] for name, own in results.items()}
    summarise(gains, worst=min)
    for column in COMPILERS:
        own = [each[column] for each in gains.values()]
        report("The median", statistics.median(own), column=column)
        report("The best", max(own), column=column)
        report("Kernels that are faster in hetsched", sum(gain > 1 for gain in own), "", column)
    report("hetsched gives the serial results", first, column=SERIAL)
    report("The pragmas compile and give the serial results", second, column="OpenMP")

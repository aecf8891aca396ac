"""PolyBench-ACC's OpenMP kernels as they stand: polybench.py FOLDER [SIZE [BUDGET [NAME...]]]

Each is tuned and timed against gcc -O3 -march=native, and against Clang's Polly with threads where
that is installed. SIZE is SMALL, STANDARD or LARGE. Calls that take seconds are timed once.
"""

import ctypes
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import numpy as np
from common import report, scratch_home

import hetsched

root, size, budget, *wanted = [*sys.argv[1:], *["LARGE", 8][len(sys.argv) - 2 :]]
UTILITIES = Path(root, "OpenMP", "utilities")
POLLY = "-mllvm -polly -mllvm -polly-parallel -mllvm -polly-vectorizer=stripmine -lgomp"
COMPILERS = {"gcc": "gcc -O3 -march=native"}
COMPILERS |= {"Polly": f"clang -O3 -march=native {POLLY}"} if shutil.which("clang") else {}
SCALARS = {"int": ctypes.c_int, "float": ctypes.c_float, "double": ctypes.c_double}
LONG_SECONDS = 0.5
TUNED_BYTES = 1 << 31
"""Larger arrays run untuned, since the tuner keeps several copies."""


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


def compare(path):
    flags = [f"-I{UTILITIES}", f"-I{path.parent}", f"-D{size}_DATASET"]
    text, libraries = source_of(path), {}
    routine = rt.loops(text, function=re.search(r"void (kernel_\w+)", text)[1], options=flags)
    for name, command in COMPILERS.items():
        files = [
            "-xc",
            "-",
            "-lm",
            "-o",
            out := Path(home, f"{path.stem}{name}.so"),
        ]
        subprocess.run(
            [*command.split(), "-w", "-shared", "-fPIC", *flags, *files],
            input=text.partition("int main(")[0],
            text=True,
            check=True,
        )
        libraries[name] = ctypes.CDLL(out)
    named, device = arguments(routine, path, flags), rt.devices[0]
    if float(budget) and sum(getattr(v, "nbytes", 0) for v in named.values()) < TUNED_BYTES:
        try:
            routine.tune(**named, budget_seconds=float(budget), device=device)
        except hetsched.VariantError as error:
            print(f"{path.stem} runs untuned: {error}", flush=True)
    _, ours = in_opencl(routine, named, device)
    times = {name: [] for name in (*libraries, "ours")}
    for round in range(5):
        for name, own in times.items():
            if not own or own[0] < LONG_SECONDS:
                seconds, arrays = (
                    in_opencl(routine, named, device)
                    if name == "ours"
                    else in_c(libraries[name], routine, named)
                )
                own.append(seconds)
                if not round and name == "gcc":
                    right, ours = (
                        all(agrees(ours[k].get(), arrays[k]) for k in routine.written),
                        None,
                    )
                del arrays
    seconds = {name: statistics.median(own) for name, own in times.items()}
    gains = {name: seconds[name] / seconds["ours"] for name in libraries}
    form = routine.generate(**named, device=device).variant
    shown = " ".join(f"{gain:6.2f}x {name}" for name, gain in gains.items())
    print(
        f"{path.stem:<16}{'right' if right else 'WRONG'} {seconds['ours']:7.3f} s {shown}  {form}",
        flush=True,
    )
    return right, gains


paths = [p for p in sorted(Path(root, "OpenMP").rglob("*.c")) if p.parent != UTILITIES]
with scratch_home() as home, hetsched.Runtime(home=home) as rt:
    results = [compare(path) for path in paths if not wanted or path.stem in wanted]
report(
    f"right, of {len(results)}", sum(right for right, _ in results), len(results), "", at_least=True
)
for name in COMPILERS:
    gains = [own[name] for _, own in results]
    report(
        f"over {name}: geometric mean",
        statistics.geometric_mean(gains),
        3 if name == "gcc" else 1,
        at_least=True,
    )
    report("  the least", min(gains), 0.8 if name == "gcc" else None, at_least=True)

"""Read, count and coarsen Rodinia's CUDA kernels: cuda_front_end.py RODINIA [libnvrtc.so]

A kernel is read if its tree is whole and a launch of it is counted. Its twin is the OpenCL kernel
of the same application with the nearest name. Launches are made up, and alike for both: one
group of 256 work-items, with 256 for every integer.
"""

import contextlib
import difflib
import multiprocessing
import re
import sys
import zlib
from pathlib import Path

import numpy as np
from common import report, scratch_home
from corpus import argument, made_up, programs
from nvrtc import compile_cuda

from hetsched.errors import HetschedError
from hetsched.kernel import ir
from hetsched.kernel.analysis import read_valid_program
from hetsched.kernel.counting import Subject, count_launch
from hetsched.kernel.types import Pointer, Scalar
from hetsched.variants.coarsening import coarsened

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from cuda_as_opencl import as_opencl

DEFINITION = re.compile(r"__global__[^;{]*?(\w+)\s*\([^;{]*\{")
BUFFER_BYTES = 1 << 22
INSTANCES = {"dwt53Kernel": "<128, 8>", "dwt97Kernel": "<128, 6>"}
"""The host code names these templates' instances only through templates of its own."""


def application(path):
    return path.relative_to(root).parts[1]


def short(name):
    return name.partition("<")[0].rpartition("::")[2]


def nodes(program, name):
    functions = program.module.reachable(program.module.kernels[name])
    return [node for function in functions for node in function.body.walk()]


def is_flat(program, name):
    queries = (
        n for n in nodes(program, name) if isinstance(n, ir.Call) and n.name.startswith("get_")
    )
    return not any(getattr(c, "value", 0) for n in queries for c in n.walk())


def totals(program, name, flat):
    sizes = ((256,), (256,)) if flat else ((16, 16), (16, 16))
    args = tuple(map(argument, program.kernels[name].params))
    counts = count_launch(Subject(program, name, *sizes, args))
    far, near = (sum(a.tally.items for a in own) for own in (counts.far, counts.near))
    return {"flops": counts.flops, "global accesses": far, "local accesses": near}


def cuda_kernels():
    """Each kernel that the text defines, with a program that holds it, or with why none does."""
    found = {}
    for path, options, program in programs([root / "cuda"], "*.cu"):
        text = re.sub(r"//.*|(?s:/\*.*?\*/)", "", path.read_text(errors="replace"))
        for name in DEFINITION.findall(text):
            found.setdefault((application(path), name), None)
            if arguments := INSTANCES.get(name[1:]):
                with contextlib.suppress(HetschedError):
                    program = read_valid_program(path, options, f"dwt_cuda::{name}{arguments}")
        for name in program.kernels if program else ():
            found[application(path), short(name)] = program, name
    return found


def read_all():
    found, read = cuda_kernels(), {}
    for key, held in found.items():
        try:
            if held is None:
                raise HetschedError("no file that compiles holds it")
            if unknown := [n.what for n in nodes(*held) if isinstance(n, ir.Unknown)]:
                raise HetschedError(unknown[0])
            read[key] = *held, totals(*held, is_flat(*held))
        except HetschedError as error:
            print("not read:", *key, "-", error)
    report(f"kernels read, of {len(found)}", 100 * len(read) / len(found), 90, "%", at_least=True)
    return read


def compare_twins(read):
    twins, agreed, pairs = {}, 0, 0
    for path, _, program in programs([root / "opencl"]):
        for name in program.kernels if program else ():
            bare = re.sub(r"_?(opencl|ocl|cuda|gpu|kernel)", "", name.lower())
            twins.setdefault(application(path).partition("_")[0], {})[bare] = program, name
    for (app, name), (program, full, ours) in read.items():
        bare = re.sub(r"_?(cuda|gpu|kernel)", "", name.lower())
        near = difflib.get_close_matches(bare, own := twins.get(app.partition("_")[0], {}), 1, 0.85)
        for twin in (own[other] for other in near):
            theirs = totals(*twin, is_flat(program, full))
            ratios = {what: (ours[what] + 1) / (theirs[what] + 1) for what in ours}
            off = [f"{what} {r:.3g}x" for what, r in ratios.items() if abs(r - 1) > 0.1]
            pairs, agreed = pairs + 1, agreed + (not off)
            if off:
                print(f"differs from {twin[1]}: {app} {name} -", ", ".join(off))
    report(
        f"twins whose counts agree within 10%, of {pairs}",
        100 * agreed / pairs,
        50,
        "%",
        at_least=True,
    )


def filling(type, rng):
    """Small numbers, so that an index read from a buffer stays inside the others."""
    if isinstance(type, Scalar) and type.kind == "f":
        return rng.uniform(1, 2, BUFFER_BYTES // type.size).astype(f"f{type.size}")
    return np.resize(np.frombuffer(made_up(type, 1), np.uint8), BUFFER_BYTES)


def run(text, types, local, answer):
    """One group, since made-up arguments would let several overwrite each other."""
    import pyopencl as cl

    from hetsched.opencl import discovery

    driver = discovery.open_drivers("pocl", Path(home))[0]
    driver.open()
    queue, rng = driver.queue, np.random.default_rng(0)
    buffers, args = [], []
    for type in types:
        if isinstance(type, Pointer):
            flags = cl.mem_flags.COPY_HOST_PTR
            buffers.append(cl.Buffer(queue.context, flags, hostbuf=filling(type.target, rng)))
            args.append(buffers[-1][BUFFER_BYTES // 4 :])
        else:
            args.append(made_up(type, 16))
    cl.Program(queue.context, text).build("-w -cl-opt-disable").entry(queue, local, local, *args)
    results = [np.empty(BUFFER_BYTES, np.uint8) for _ in buffers]
    for result, buffer in zip(results, buffers, strict=True):
        cl.enqueue_copy(queue, result, buffer)
    answer.put(hash(tuple(int(zlib.crc32(result)) for result in results)))


def outcome(program, name, local):
    """A checksum of its buffers, or None if it does not build, crashes or hangs."""
    kernel, answer = program.module.kernels[name], multiprocessing.SimpleQueue()
    args = (as_opencl(program.module, kernel), [p.type for p in kernel.params], local, answer)
    (child := multiprocessing.Process(target=run, args=args)).start()
    child.join(20)
    child.kill()
    return None if answer.empty() else answer.get()


def coarsen_all(read):
    made = compiled = ran = same = 0
    for key, (program, name, _) in read.items():
        try:
            text = coarsened(program, name, 2, 0, 1)
        except HetschedError as error:
            print(error)
            continue
        made += 1
        if sys.argv[2:]:
            worked, log = compile_cuda(sys.argv[2], text, instance=name if "<" in name else None)
            compiled += worked
            print(f"not compiled: {key}: {log[:300]}\n" * (not worked), end="")
        rest = () if is_flat(program, name) else (16,)
        if (before := outcome(program, name, (16, *rest))) is None:
            print("the original does not run with made-up arguments:", *key)
            continue
        new = read_valid_program(text, "")
        (name,) = (k for k in new.kernels if short(k) == key[1])
        ran, same = ran + 1, same + (agrees := outcome(new, name, (8, *rest)) == before)
        print(f"other results: {key}\n" * (not agrees), end="")
    report(f"kernels that can be coarsened, of {len(read)}", made, unit="")
    if sys.argv[2:]:
        report("  compiled by NVRTC", compiled, made, "", at_least=True)
    report(f"  with the same results as OpenCL, of {ran}", same, ran, "", at_least=True)


root = Path(sys.argv[1]).absolute()
with scratch_home() as home:
    compare_twins(read := read_all())
    coarsen_all(read)

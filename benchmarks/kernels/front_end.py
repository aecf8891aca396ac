"""Parse and count every kernel under some folders: front_end.py FOLDER...

A file is valid if an OpenCL compiler here builds it. Launches are made up: 65,536
work-items in groups of 256 (or 16 x 16, or as the kernel requires), and every integer argument 256.
"""

import contextlib
import re
import sys
from time import perf_counter

from benchmarks.common import report, scratch_home
from benchmarks.kernels.corpus import argument, programs
from hetsched.errors import HetschedError, VariantError
from hetsched.home import host_folder
from hetsched.kernel.counting import Subject, count_launch
from hetsched.kernel.source import load_source
from hetsched.opencl.discovery import open_drivers
from hetsched.variants.coarsening import coarsened


def is_valid(path, options):
    source = load_source(path, options)
    with scratch_home() as home:
        for driver in open_drivers(None, host_folder(home)):
            try:
                driver.build(source.for_driver(), source.options, [], host_folder(home))
                return True
            except HetschedError:
                pass
    return False


parsed = valid = kernels = merged = 0
times, whole = [], []
for path, options, program in programs(sys.argv[1:]):
    parsed += program is not None
    valid += program is not None or is_valid(path, options)
    if program is None:
        print(f"not parsed: {path}")
        continue
    flat = not re.search(r"get_\w+_id\s*\(\s*1", "\n".join(program.source.lines))
    sizes = ((65536,), (256,)) if flat else ((256, 256), (16, 16))
    for name, info in program.kernels.items():
        kernels += 1
        if not info.splittable:
            whole.append(f"{name} in {path.name}: {info.why_whole}")
        with contextlib.suppress(VariantError):
            merged += bool(coarsened(program, name, 2, 0, 1))
        local = () if program.module.kernels[name].required_size else sizes[1]
        start = perf_counter()
        try:
            count_launch(Subject(program, name, sizes[0], local, tuple(map(argument, info.params))))
            times.append(perf_counter() - start)
            if times[-1] > 0.25:
                print(f"slow: {name} in {path.name}, {times[-1]:.2f} s")
        except HetschedError as error:
            print(f"not counted: {name} in {path.name}: {error}")
report("Valid files that are read", f"{parsed} of {valid}")
report("Kernels that are counted", f"{len(times)} of {kernels}")
report("Kernels that can be coarsened", f"{merged} of {kernels}")
report("Kernels that can be split", f"{kernels - len(whole)} of {kernels}")
print(*whole, sep="\n")

"""Explain every kernel of llm.c's dev/cuda and of cuda-samples: cuda_files.py LLMC SAMPLES

Launches are made up: 1,024 blocks of 256 threads, or fewer where the kernel's bounds ask for it,
with 256 for every integer. A template that the host code does not instantiate in so many words
gets `float`, `int` or `unsigned` for its types and 32 for its numbers.
"""

import functools
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter

from benchmarks.common import report
from benchmarks.kernels.corpus import argument
from hetsched.errors import HetschedError
from hetsched.kernel.analysis import read_for_counting, valid
from hetsched.kernel.counting import Subject, count_launch
from hetsched.kernel.cuda import device_code
from hetsched.kernel.cuda.builtins import MACROS
from hetsched.kernel.info import choose_kernel, short_name
from hetsched.kernel.preprocess import expand
from hetsched.kernel.source import load_any_source
from hetsched.predict.catalogue import shipped
from hetsched.predict.explanation import explain_counts

LIBRARIES = re.compile(r"\b(thrust|cub|cuda|cutlass)::|'(thrust|cub|cuda|cutlass)'")
"""Libraries of templates, in a kernel's text or in the error that stops it."""


def defined(path, options):
    """The kernels that the file or its own headers define: the file, the name and the text."""
    try:
        text = expand(source := load_any_source(path, options), MACROS).text
    except HetschedError:
        text, source = path.read_text(errors="replace"), None
    for start, end, _, scope in device_code.declarations(text):
        code = text[start:end]
        if "__global__" in code.partition("{")[0] and code.endswith("}"):
            line = text.count("\n", 0, start + code.index("__global__")) + 1
            yield (
                source.where(line) if source else line,
                scope + device_code.declared_name(code),
                code,
            )


def instances(name, code):
    yield name
    if params := re.match(r"\s*template\s*<([^>]+)>", code):
        for type in ("float", "int", "unsigned"):
            words = {"class": type, "typename": type, "bool": "true"}
            given = [words.get(p.split()[0], "32") for p in params[1].split(",") if "=" not in p]
            yield f"{name}<{', '.join(given)}>"


@functools.lru_cache(2)
def read(source):
    """With the seconds that it took, which count for each of its kernels."""
    began = perf_counter()
    return read_for_counting(source), perf_counter() - began


def explain(program, name):
    name = next((k for k in program.kernels if short_name(k) == name.rpartition(":")[2]), name)
    info = choose_kernel(program.kernels, name, program.module.unread)
    block = min([256, *(n for n in program.module.kernels[info.name].bounds[:1] if n > 1)])
    subject = Subject(
        program, info.name, (1024 * block,), (block,), tuple(map(argument, info.params))
    )
    counts = count_launch(subject)
    return explain_counts(info.name, counts, shipped("h100"), "default", program.source.where)


def outcome(path, options, name, code):
    """The cause of a refusal, the seconds, and whether a construct was left out of the count."""
    causes = []
    for instance in instances(name, code):
        began = perf_counter()
        try:
            program, seconds = read(load_any_source(path, options, instance))
            began = perf_counter() - seconds
            notes = explain(valid(program), instance).notes
            return "", perf_counter() - began, [note for note in notes if "not modelled" in note]
        except HetschedError as error:
            causes += [" ".join(str(error).splitlines()[-2:])] * ("Name an inst" not in str(error))
    return (causes or ["no instance"])[0], perf_counter() - began, []


def of_file(job):
    path, options, kernels = job
    return [(path, name, code, *outcome(path, options, name, code)) for name, code in kernels]


def survey(title, paths, options):
    jobs, seen = [], set()
    for path in paths:
        own = {(path.parent, at, name): code for at, name, code in defined(path, options)}
        jobs.append((path, options, [(key[2], own[key]) for key in own if key not in seen]))
        seen.update(own)
    with ProcessPoolExecutor() as pool:
        rows = [row for rows in pool.map(of_file, jobs) for row in rows]
    plain = [row for row in rows if not (row[3] and LIBRARIES.search(row[2] + row[3]))]
    for path, name, _, cause, seconds, notes in plain:
        if cause or notes or seconds > 5:
            print(f"  {path.name} {name} {seconds:.1f}: {cause[:200]} {notes[:1]}")
    tally = Counter(not row[3] for row in plain)
    report(title, len(rows), "", "Kernels")
    report(title, len(plain), "", "Without libraries of templates")
    report(title, tally[True], "", "Explained")
    report(title, sum(bool(row[5]) for row in plain), "", "With a construct left out")
    report(title, max(row[4] for row in rows), " s", "The slowest")


if __name__ == "__main__":
    llmc, samples = map(Path, sys.argv[1:3])
    survey("llm.c", sorted(llmc.glob("dev/cuda/*.cu")), [])
    survey("cuda-samples", sorted(samples.rglob("*.cu")), [f"-I{samples / 'Common'}"])

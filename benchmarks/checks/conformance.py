"""Outside test suites on the platform. They are fetched and built apart.

Each test runs under the daemon, and on a simulated card beside a CPU, with every launch moved.
One that does not pass there runs on both real drivers, and counts against us if it passes on both.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import fake_gpu

from benchmarks import common
from benchmarks.common import HETSCHED, PAIR, daemon, report, scratch_home

CTS_SUITES = ("api", "buffers", "events", "compiler", "mem_host_flags", "profiling")
SILENCE = 60
"""Seconds without output after which a test counts as hung."""
COMPILING = 400
"""The same for PyOpenCL's, some of which build hundreds of kernels."""
OURS = ("daemon", "simulated card")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cts", type=Path, help="The build folder of KhronosGroup/OpenCL-CTS.")
parser.add_argument("--piglit", type=Path, help="The folder with piglit's bin and tests.")
parser.add_argument("--pyopencl", type=Path, help="A checkout of PyOpenCL.")
parser.add_argument(
    "--kept", type=Path, help="A file of results. What has passed is not run again."
)
options = parser.parse_args()


def output_of(command, env, folder, silence=SILENCE):
    with tempfile.TemporaryFile() as file:
        pipes = {"stdout": file, "stderr": file, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen(command, env=env, cwd=folder, **pipes)
        while process.poll() is None:
            if time.time() - os.fstat(file.fileno()).st_mtime > silence:
                process.kill()
            time.sleep(0.02)
        file.seek(0)
        return file.read().decode(errors="replace")


def cts(suite, env, wanted):
    """After a crash, it goes on with the next test."""
    program = options.cts / "test_conformance" / suite / f"test_{suite}"
    names = re.findall(r"(?m)^\t(\w+)$", output_of([program, "--list"], env, program.parent))
    names, results = [name for name in names if wanted(f"{suite} {name}")], {}
    while left := [name for name in names if name not in results]:
        text = output_of(["stdbuf", "-oL", program, *left], env, program.parent)
        for name, log in re.findall(r"(?ms)^(\w+)\.\.\.$(.*?)(?=^\w+\.\.\.$|\Z)", text):
            is_skipped = re.search(f"{name} (test not supported|skipped)", log)
            results[name] = "pass" if f"{name} passed" in log else "skip" if is_skipped else log
        if not results.keys() & left:
            results[left[0]] = text
    return {f"{suite} {name}": results[name] for name in names}


def piglit(command, env, wanted):
    if not wanted(name := str(command[-1].relative_to(options.piglit))):
        return {}
    text = output_of(command, env, options.piglit)
    result = "".join(re.findall(r'PIGLIT: {"result": "(\w+)"', text)[-1:])
    return {name: result if result in ("pass", "skip") else text}


def pyopencl(file, name, env, wanted):
    """A test function passes if none of its cases fails, and some pass."""
    if not wanted(title := f"{file.stem} {name}"):
        return {}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-v", "-c", os.devnull]
    command += ["--rootdir", ".", "--tb=line", f"{file.name}::{name}"]
    text = output_of(command, env, file.parent, COMPILING)
    summary = "".join(re.findall(r"(?m)^=+ (.*) in [\d.]+s", text))
    if not summary or re.search(r"\d (failed|error)", summary):
        return {title: text if summary else "error: it crashed, or ran out of time"}
    return {title: "pass" if "passed" in summary else "skip"}


def suites():
    if options.cts:
        yield "OpenCL-CTS", [partial(cts, suite) for suite in CTS_SUITES]
    if options.piglit:
        tester = options.piglit / "bin/cl-program-tester"
        programs = sorted(set(options.piglit.glob("bin/cl-*")) - {tester})
        files = sorted(options.piglit.glob("tests/cl/program/**/*.*"))
        commands = [[tester, file] for file in files if file.suffix in (".cl", ".program_test")]
        yield "piglit", [partial(piglit, own) for own in (*([p] for p in programs), *commands)]
    if options.pyopencl:
        files = sorted(options.pyopencl.glob("test/test_*.py"))
        tests = [
            (f, name) for f in files for name in re.findall(r"(?m)^def (test_\w+)", f.read_text())
        ]
        yield "PyOpenCL", [partial(pyopencl, *test) for test in tests]


def environment_of(*command):
    text = subprocess.check_output([*command, "env", "-0"], text=True)
    return dict(pair.split("=", 1) for pair in text.split("\0") if pair)


@contextlib.contextmanager
def setting(name):
    """The variables under which a test runs."""
    with scratch_home() as home:
        os.environ["HETSCHED_HOME"], before = home, dict(os.environ)
        if name == "simulated card":
            fake_gpu.install(home, memory=1 << 31)
        common.PAIR = f"fake,{real[0]}" if name == "simulated card" else PAIR
        os.environ["HETSCHED_DEVICES"] = common.PAIR
        with daemon(home):
            if name in real:
                own = 'cat "$OCL_ICD_VENDORS/granted.icd"'
                library = subprocess.check_output(
                    [*HETSCHED, "run", "--devices", name, "sh", "-c", own]
                )
                Path(home, "only.icd").write_bytes(library)
                yield os.environ | {"OCL_ICD_VENDORS": f"{home}/"}
            else:
                shell = f'eval "$({shlex.join(HETSCHED)} env)"; exec "$@"'
                mode = {"HETSCHED_PLATFORM_ROTATE": "1"} if name == "simulated card" else {}
                yield environment_of("sh", "-c", shell, "sh") | mode
        os.environ.clear()
        os.environ.update(before)


real = [word.partition("@")[0] for word in PAIR.split(",")]
kept = json.loads(options.kept.read_text()) if options.kept and options.kept.exists() else {}
for suite, parts in suites():
    results = kept.setdefault(suite, {name: {} for name in (*OURS, *real)})
    for name, own in results.items():
        known = {test for test, result in own.items() if name in real or result in ("pass", "skip")}
        if name in real:
            known |= {t for t in results[OURS[0]] if all(results[o].get(t) == "pass" for o in OURS)}
        with setting(name) as env, ThreadPoolExecutor(os.cpu_count()) as pool:
            runs = [pool.submit(part, env, lambda t, known=known: t not in known) for part in parts]
            for run in as_completed(runs):
                own |= run.result()
                if options.kept and run.result():
                    options.kept.write_text(json.dumps(kept))
    sound = [t for t in results[OURS[0]] if all(results[r].get(t, "pass") == "pass" for r in real)]
    for name in OURS:
        own = {test: results[name].get(test, "it did not run") for test in sound}
        passed, skipped = (list(own.values()).count(word) for word in ("pass", "skip"))
        what = f"{suite}, {name}: {passed} of {len(own) - skipped} pass, {skipped} skip themselves"
        report(what, 100 * passed / (len(own) - skipped), "%")
        for test, log in own.items():
            if log != "pass":
                lines = re.findall(r"(?im)^.*(?:error|fail|expect).*$", log) or [log[-200:]]
                print(f"    {test}: {lines[0].strip()[:200]}", flush=True)

"""Outside test suites on the platform. They are fetched and built apart: see docs/benchmarks.md.

Each test runs on both real drivers, on the platform under the daemon, and on a simulated card
beside a CPU, where every launch is moved, and split if it can be.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import common
from common import BED, daemon, report, scratch_home

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import fake_gpu

CTS_SUITES = ("api", "buffers", "events", "compiler", "mem_host_flags", "profiling")
PATIENCE = 600
HETSCHED = [sys.executable, "-m", "hetsched"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cts", type=Path, help="The build folder of KhronosGroup/OpenCL-CTS.")
parser.add_argument("--piglit", type=Path, help="The folder with piglit's bin and tests.")
parser.add_argument("--pyopencl", type=Path, help="A checkout of PyOpenCL.")
parser.add_argument("--kept", type=Path, help="A file of results. Runs in it are not repeated.")
options = parser.parse_args()


def output_of(command, env, folder, patience=PATIENCE):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    try:
        output = subprocess.run(command, env=env, cwd=folder, timeout=patience, **pipes).stdout
    except subprocess.TimeoutExpired as late:
        output = late.stdout or b""
    return output.decode(errors="replace")


def cts(suite, env):
    """After a crash, it goes on with the next test."""
    program = options.cts / "test_conformance" / suite / f"test_{suite}"
    names = re.findall(r"(?m)^\t(\w+)$", output_of([program, "--list"], env, program.parent))
    results = {}
    while left := [name for name in names if name not in results]:
        text = output_of(["stdbuf", "-oL", program, *left], env, program.parent)
        for name, log in re.findall(r"(?ms)^(\w+)\.\.\.$(.*?)(?=^\w+\.\.\.$|\Z)", text):
            is_skipped = re.search(f"{name} (test not supported|skipped)", log)
            results[name] = "pass" if f"{name} passed" in log else "skip" if is_skipped else log
        if not results.keys() & left:
            results[left[0]] = text
    return {f"{suite} {name}": results[name] for name in names}


def piglit(command, env):
    text = output_of(command, env, options.piglit, 120)
    result = "".join(re.findall(r'PIGLIT: {"result": "(\w+)"', text)[-1:])
    return {Path(command[-1]).name: result if result in ("pass", "skip") else text}


def pyopencl(file, env):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-v", "-c", os.devnull]
    command += ["-n", "1", "--max-worker-restart", "99", "--timeout", "200", "--tb=line", file.name]
    text = output_of(command, env, file.parent, 3 * PATIENCE)
    results = {}
    for outcome, name in re.findall(r"(?m)^\[gw\d+\] \[ *\d+%\] (\w+) \S*?::(.*?) *$", text):
        name = re.sub(r"<(context factory for )?<?pyopencl.*>", "", name)
        known = {"PASSED": "pass", "XPASS": "pass", "SKIPPED": "skip", "XFAIL": "skip"}
        results[f"{file.stem} {name}"] = known.get(outcome, "it failed")
    return results


def suites():
    if options.cts:
        yield "OpenCL-CTS", [partial(cts, suite) for suite in CTS_SUITES]
    if options.piglit:
        tester, *programs = sorted(
            options.piglit.glob("bin/cl-*"), key=lambda p: "tester" not in p.name
        )
        files = sorted(options.piglit.glob("tests/cl/program/**/*.*"))
        commands = [[p] for p in programs] + [
            [tester, f] for f in files if f.suffix in (".cl", ".program_test")
        ]
        yield "piglit", [partial(piglit, command) for command in commands]
    if options.pyopencl:
        yield (
            "PyOpenCL",
            [partial(pyopencl, f) for f in sorted(options.pyopencl.glob("test/test_*.py"))],
        )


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
        common.BED = f"fake,{real[0]}" if name == "simulated card" else BED
        os.environ["HETSCHED_DEVICES"] = common.BED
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
                mode = {"HETSCHED_PLATFORM_ROTATE": "pieces"} if name == "simulated card" else {}
                yield environment_of("sh", "-c", shell, "sh") | mode
        os.environ.clear()
        os.environ.update(before)


real = [word.partition("@")[0] for word in BED.split(",")]
kept = json.loads(options.kept.read_text()) if options.kept and options.kept.exists() else {}
for suite, parts in suites():
    for name in (*real, "daemon", "simulated card"):
        if name not in kept.setdefault(suite, {}):
            with setting(name) as env, ThreadPoolExecutor(os.cpu_count()) as pool:
                found = pool.map(lambda part, env=env: part(env), parts)
                kept[suite][name] = {test: result for own in found for test, result in own.items()}
            if options.kept:
                options.kept.write_text(json.dumps(kept))
    results = kept[suite]
    sound = [test for test in results[real[0]] if all(results[r].get(test) == "pass" for r in real)]
    for name in ("daemon", "simulated card"):
        own = {test: results[name].get(test, "it did not run") for test in sound}
        counts = Counter(own.values())
        offered = len(sound) - counts["skip"]
        what = (
            f"{suite}, {name}: {counts['pass']} of {offered} pass; {counts['skip']} skip themselves"
        )
        report(what, 100 * counts["pass"] / offered, 99, "%", at_least=True)
        for test, log in own.items():
            if log not in ("pass", "skip"):
                lines = re.findall(r"(?im)^.*(?:error|fail|expect).*$", log) or [log[-200:]]
                print(f"    {test}: {lines[0].strip()[:200]}")

"""The gains that `hetsched report` states, against fresh runs on the best single device."""

import json
import os
import shlex
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import hetsched
from benchmarks import ROOT
from benchmarks.common import DEVICES, HETSCHED, PAIR, daemon, interleaved, report, scratch_home
from benchmarks.library.mixed import make_cases, shuffled_batch
from benchmarks.library.mixed_batch import compile_everywhere, run_batch

TOLERANCE = 0.15
errors, unknown = {}, {}


def command(*words):
    return subprocess.check_output([*HETSCHED, *map(str, words)], stderr=subprocess.DEVNULL)


def judge(kind, runs, on_device):
    """Each of `runs` runs the work and gives its seconds. Only then is the truth measured."""
    stated = [(run(), json.loads(command("report", "--json"))["gain"]) for run in runs]
    unknown[kind] = unknown.get(kind, 0) + sum(gain is None for _, gain in stated)
    errors.setdefault(kind, [])
    if any(gain for _, gain in stated):
        best = min(interleaved({id: partial(on_device, id) for id in DEVICES}, 3).values())
        errors[kind] += [abs(g["speedup"] * seconds / best - 1) for seconds, g in stated if g]


def after_timing(run, on_device):
    """As the report tells its reader to."""
    for id in DEVICES * 2:
        on_device(id)
    return run()


def library():
    cases = make_cases()

    def run(batch, device=None):
        with hetsched.Runtime(PAIR) as rt:
            return run_batch(rt, batch, device).seconds

    judge("Library", [partial(run, shuffled_batch(cases, 30))], None)
    with hetsched.Runtime(PAIR) as rt:
        for _ in range(3):
            compile_everywhere(rt, cases)
    for seed, count in enumerate((20, 40, 80, 120)):
        batch = shuffled_batch(cases, count, seed)
        judge("Library", [partial(run, batch)], partial(run, batch))


def programs(kind, commands, options):
    """A program's own time, without hetsched's start."""

    def run(words, *how):
        command("run", *how, "--", *words)
        return json.loads(next(home.glob("*/journal")).read_text().splitlines()[-1])[
            "working_seconds"
        ]

    for words in commands:
        placed, alone = partial(run, words, *options), partial(run, words, "--devices")
        judge(kind, [placed, partial(after_timing, placed, alone)], alone)


def queue(lines):
    def run(*options):
        (home / "jobs").write_text("\n".join(lines))
        ids = command("submit", *options, "--file", home / "jobs").decode().split()
        command("wait")
        own = [j for j in json.loads(command("queue", "--json"))["jobs"] if str(j["id"]) in ids]
        return max(job["ended"] for job in own) - min(job["started"] for job in own)

    def afresh():
        """A stretch of the queue of its own."""
        command("clean")
        time.sleep(1)
        return run()

    alone = partial(run, "--devices")
    judge("Queue", [afresh, partial(after_timing, afresh, alone)], alone)


with scratch_home() as folder:
    os.environ["HETSCHED_HOME"], home = folder, Path(folder)
    library()
    own, program = Path(__file__).with_name("unmodified.py"), home / "program"
    subprocess.check_call(["cc", own.with_name("wants_gpu.c"), "-o", program, "-l:libOpenCL.so.1"])
    with daemon(folder):
        scripts = [
            [ROOT / "demos/n_body.py", 20],
            [ROOT / "demos/plain_pyopencl.py", 15],
            [own, "waited", "long-hash=20"],
            [own, "together", "hash=60", "gravity=40"],
        ]
        programs("Platform", [[sys.executable, *words] for words in scripts], ["--per-launch"])
        programs("`run`", [[program, "waves", 300], ["sleep", "0.3"]], [])
        name = shlex.quote(str(program))
        queue([f"{name} hash 30000", f"{name} waves 200"] * 3)
        queue(["sleep 0.3"] * 2)
errors["All"], unknown["All"] = [e for own in errors.values() for e in own], sum(unknown.values())
for kind, own in errors.items():
    report(kind, len(own) + unknown[kind], "", "Runs")
    report(kind, unknown[kind], "", "No gain stated")
    report(kind, sum(error <= TOLERANCE for error in own), "", "Within 15%")
    report(kind, sum(error > TOLERANCE for error in own), "", "Further off")
    report(kind, 100 * max(own) if own else "", "%", "The largest error")

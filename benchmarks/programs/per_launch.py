"""Programs on the platform: per_launch.py MODE. The modes are listed at the end of this file."""

import contextlib
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from functools import partial
from operator import itemgetter
from pathlib import Path

import fake_gpu
import numpy as np
from scipy.optimize import linprog

from benchmarks import ROOT, common
from benchmarks.common import (
    DEVICES,
    HETSCHED,
    LONG_REPEATS,
    PAIR,
    daemon,
    interleaved,
    report,
    report_ratios,
    scratch_home,
)
from hetsched.core.values import format_seconds
from hetsched.history.store import Store
from hetsched.home import host_folder
from hetsched.report.html import PALETTE, tag
from hetsched.report.plot import Axis, Plot

PROGRAM = [sys.executable, str(Path(__file__).with_name("unmodified.py"))]


def hetsched(*args):
    command = [*HETSCHED, *map(str, args)]
    return json.loads(subprocess.run(command, cwd=home, stdout=subprocess.PIPE, check=True).stdout)


def direct(device, *words):
    """`run` only shows the program that device. The times are the program's own."""
    return hetsched("run", "--devices", device, "--", *PROGRAM, *words)


def placed(*words, devices=()):
    return hetsched("run", "--per-launch", *devices, "--", *PROGRAM, *words)


def cost():
    """With one device on all cores, as a user has it who has no other."""
    programs = {
        "A stream of tiny launches": (("streamed", "tiny=50000"), lambda out: out["parts"][0]),
        "400 queues": (("many", 400), float),
        "A program of three kernels": (
            ("waited", "blur=50", "hash=30", "gravity=30"),
            itemgetter("all"),
        ),
    }

    def seconds(run, words, read):
        return read(run(*words))

    for device in DEVICES:
        common.PAIR, sides = device, {"direct": partial(direct, device), "placed": placed}
        with daemon(home):
            for what, program in programs.items():
                placed(*program[0])
                times = interleaved(
                    {k: partial(seconds, run, *program) for k, run in sides.items()}
                )
                report(what, times["placed"] / times["direct"], column=f"On `{device}`")


def one_queue():
    """Each program waits for each of its launches, which take 20 ms or more."""
    ratios = {}
    for kind in ("long-hash", "long-gravity", "long-rare", "multiply"):
        with daemon(home):
            trial = min(direct(d, "streamed", f"{kind}=2")["parts"][0] / 2 for d in DEVICES)
            words = "waited", f"{kind}={(count := round(3 / trial))}"
            first, second = (placed(*words)["parts"][0] for _ in range(2))
            sides = {d: partial(direct, d, "streamed", f"{kind}=5") for d in DEVICES}
            each = interleaved(
                {d: lambda run=run: run()["parts"][0] / 5 for d, run in sides.items()}, LONG_REPEATS
            )
        alone = [seconds * count for seconds in each.values()]
        ratios[kind.removeprefix("long-")] = {
            "First run": first / min(alone),
            "Second run": second / min(alone),
            "Second run over the ideal": second * sum(1 / t for t in alone),
        }
    report_ratios(ratios)


def halos():
    """A simulated card, which runs its kernels on PoCL, beside the pair's first device."""
    os.environ["PYTHONPATH"] = str(ROOT / "tests")
    os.environ["POCL_MAX_PTHREAD_COUNT"] = os.environ["POCL_CPU_MAX_CU_COUNT"] = "1"
    fake_gpu.install(home, item_seconds=3e-8)  # longer than PoCL really takes
    common.PAIR = f"fake,{PAIR.partition(',')[0]}"
    with daemon(home):
        steps = [placed("iterated", 1024) for _ in range(2)][-1]
    rows, split = [moved for _, moved in steps], [moved for is_split, moved in steps if is_split]
    report(f"Of {len(steps)} steps of a stencil beside a simulated card: split", len(split), "")
    if split:
        report("Rows moved in the median split step, over the halos", statistics.median(split) / 2)
        report("The mean, with spreading the grids and collecting them", sum(rows) / len(split) / 2)


def tuning():
    words = "waited", "multiply=40"
    with daemon(home):
        before = min(direct(device, *words)["parts"][0] for device in DEVICES)
        found = hetsched("tune", "--json", "--", *PROGRAM, *words)
        after = statistics.median(placed(*words)["parts"][0] for _ in range(common.REPEATS))
    assert found["kernels"][0]["variant"]
    report(
        "A naive matrix product after `hetsched tune`: speed over the better device", before / after
    )


@contextlib.contextmanager
def others_busy(device):
    command = [*HETSCHED, "run", "--devices"]
    loads = [
        subprocess.Popen([*command, other, "--", *PROGRAM, "waited", "gravity=1000000"])
        for other in DEVICES
        if other != device
    ]
    time.sleep(1)
    yield
    for load in loads:
        load.terminate()
        load.wait()


def queues():
    counts = {"prices": 500, "rare": 330, "hash": 250, "gravity": 200}
    words, sample = [f"{kind}={count}" for kind, count in counts.items()], 10
    short, each = [f"{kind}={sample}" for kind in counts], {}

    def on(device):
        with others_busy(device):
            parts = direct(device, "streamed", *short, *short)["parts"][4:8]
        each.setdefault(device, []).append(np.multiply(parts, [*counts.values()]) / sample)
        return 0

    with daemon(home):
        first = placed("together", *words)["parts"][0]
        sides = {device: partial(on, device) for device in DEVICES}
        sides["placed"] = lambda: placed("together", *words)["parts"][0]
        later = interleaved(sides, LONG_REPEATS)
    a, b = (np.median(each[device], axis=0) for device in DEVICES)
    # Each queue's share on the first device, and the makespan. A queue is on one at a time.
    limits = [([*a, -1], 0), ([*-b, -1], -sum(b))]
    limits += [([*(a - b) * np.eye(4)[q], -1], -b[q]) for q in range(4)]
    shares = [(0, 1)] * 4 + [(0, None)]
    bound = linprog([0, 0, 0, 0, 1], *zip(*limits, strict=True), bounds=shares).fun
    report("A program with four queues: first run over the bound", first / bound)
    report("Its later runs over the bound", later["placed"] / bound)


def batch():
    """Each program works three times for half a second, and sleeps as long after each."""
    with daemon(home):
        kinds, pause = ["prices", "rare", "hash", "gravity"], 0.5
        Path(home, "pause").write_text(str(pause))
        runs = [
            direct(d, "waited", *[f"{kind}=10" for kind in kinds * 2])["parts"][4:8]
            for d in DEVICES
        ]
        counts = [round(10 * pause / seconds) for seconds in map(min, *runs)]
        lines = [
            shlex.join([*PROGRAM, "sleepy", *[f"{k}={n}"] * 3])
            for k, n in zip(kinds, counts, strict=True)
        ]
        Path(home, "jobs").write_text("\n".join(lines * 2))
        sides = {"plain": (), "placed": ("--per-launch",)}
        sides = {
            k: lambda flag=flag: hetsched("batch", "jobs", "--logs", "logs", "--json", *flag)[
                "seconds"
            ]
            for k, flag in sides.items()
        }
        interleaved(sides, 1)
        times = interleaved(sides, LONG_REPEATS)
    what = "Eight programs that sleep half the time: `batch --per-launch` over plain `batch`"
    report(what, times["placed"] / times["plain"])


def several():
    queues()
    batch()
    halos()


def picture():
    """The demo script's second run on the platform, and on each device alone."""
    script, rows = (
        [sys.executable, ROOT / "demos/n_body.py", "60"],
        {},
    )
    for title, options in [
        ("", []),
        ("hetsched", []),
        *((f"only {d}", ["--devices", d]) for d in DEVICES),
    ]:
        with daemon(home):
            subprocess.run(
                [*HETSCHED, "run", "--per-launch", *options, "--", *script],
                check=True,
            )
        session = (store := Store(host_folder(home))).sessions()[-1]
        runs = [run for run in store.runs(session) if run.work.name == "advance"]
        began = min(run.start for run in runs)
        for device in session.devices if title else ():
            if own := [
                (r.work.name, r.start - began, r.end - began)
                for r in runs
                if r.device == device.key
            ]:
                rows[f"{title}: {device.id}" if title == "hetsched" else f"only {device.id}"] = own
    span = max(end for own in rows.values() for *_, end in own)
    plot = Plot(Axis(0, 1.1 * span, format=format_seconds), Axis.of(list(rows)), 30 * len(rows))
    for row, own in enumerate(rows.values()):
        for name, start, end in own:
            plot.bar(row, start, end, PALETTE[row < len(DEVICES)], name)
        plot.label(end := max(end for *_, end in own), row + 0.5, format_seconds(end))
    frame = {"width": 760, "height": 30 * len(rows) + 30, "xmlns": "http://www.w3.org/2000/svg"}
    svg = tag("svg", plot.svg(760), style="background:#fff;font:12px sans-serif", **frame)
    (ROOT / "docs/launches.svg").write_text(svg + "\n")


with scratch_home() as home:
    os.environ["HETSCHED_HOME"] = home
    os.environ.pop("HETSCHED_DEVICES", None)
    modes = cost, one_queue, several, tuning, picture
    {mode.__name__: mode for mode in modes}[sys.argv[1]]()

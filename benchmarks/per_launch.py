"""Programs on the platform: per_launch.py MODE. The modes are listed at the end of this file."""

import contextlib
import itertools
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import common
import numpy as np
from common import BED, daemon, interleaved, report, scratch_home
from scipy.optimize import linprog

from hetsched.core.values import format_seconds
from hetsched.history.store import Store
from hetsched.home import host_folder
from hetsched.opencl.selectors import parse_selectors
from hetsched.report.html import PALETTE
from hetsched.report.plot import Axis, Plot

PROGRAM = [sys.executable, str(Path(__file__).with_name("unmodified.py"))]
DEVICES = [selector.word for selector in parse_selectors(BED)]


def hetsched(*args):
    command = [sys.executable, "-m", "hetsched", *map(str, args)]
    return json.loads(subprocess.run(command, cwd=home, stdout=subprocess.PIPE, check=True).stdout)


def direct(device, *words):
    """`run` only shows the program that device. The times are the program's own."""
    return hetsched("run", "--devices", device, "--", *PROGRAM, *words)


def placed(*words, devices=()):
    return hetsched("run", "--per-launch", *devices, "--", *PROGRAM, *words)


def alone():
    for device in DEVICES:
        common.BED = device  # on all cores, as a user with one device has it
        with daemon(home):
            sides = {"direct": partial(direct, device), "placed": placed}
            words = ("streamed", "tiny=50000")
            placed(*words)
            times = interleaved(
                {
                    k: lambda run=run, words=words: run(*words)["parts"][0] / 50_000
                    for k, run in sides.items()
                }
            )
            report(
                f"{device}: a streamed launch, over {times['direct'] * 1e6:.1f} us directly",
                times["placed"] / times["direct"],
                1.2,
            )
            report(f"{device}: added to it", (times["placed"] - times["direct"]) * 1e6, 2, " us")
            times = interleaved({k: partial(run, "many", 400) for k, run in sides.items()})
            what = f"{device}: 400 queues, over {times['direct'] * 1e3:.0f} ms directly"
            report(what, times["placed"] / times["direct"], 2)
            words = ("waited", "blur=100", "hash=60", "gravity=60")
            placed(*words)
            times = interleaved(
                {k: lambda run=run, words=words: run(*words)["all"] for k, run in sides.items()}
            )
            report(
                f"{device}: a program alone, over {times['direct']:.1f} s directly",
                times["placed"] / times["direct"],
                1.05,
            )


def memory():
    with daemon(home):
        first, *_, last = placed("differing", 200_000)[1:]
    report("megabytes gained from launch 40,000 to launch 200,000", last - first, 5, " MB")


def one_queue():
    """Each program waits for each of its launches, which take 20 ms or more."""
    for kind in ("long-hash", "long-gravity", "long-rare", "multiply"):
        with daemon(home):
            count = {
                d: direct(d, "waited", f"{kind}=2", f"{kind}=2")["parts"][1] / 2 for d in DEVICES
            }
            words = "waited", f"{kind}={round(3 / min(count.values()))}"
            first, second = (placed(*words)["parts"][0] for _ in range(2))
            sides = {d: partial(direct, d, "streamed", f"{kind}=5") for d in DEVICES}
            each = interleaved(
                {d: lambda run=run: run()["parts"][0] / 5 for d, run in sides.items()}
            )
        alone = [seconds * round(3 / min(count.values())) for seconds in each.values()]
        times = " and ".join(map(format_seconds, each.values()))
        report(f"{kind} ({times}): first run / the better device", first / min(alone), 1)
        report(
            f"{kind}: second run / the two-device ideal", second * sum(1 / t for t in alone), 1.15
        )


def halos():
    """A simulated card, which runs its kernels on PoCL, beside the bed's first device."""
    sys.path.append(os.environ.setdefault("PYTHONPATH", str(Path(__file__).parents[1] / "tests")))
    import fake_gpu

    os.environ["POCL_MAX_PTHREAD_COUNT"] = os.environ["POCL_CPU_MAX_CU_COUNT"] = "1"
    fake_gpu.install(home, item_seconds=3e-8)  # longer than PoCL really takes
    common.BED = f"fake,{BED.partition(',')[0]}"
    with daemon(home):
        rounds = [placed("iterated", 1024) for _ in range(2)][-1]
    rows = [moved / 10 for launches, moved in rounds if launches >= 10 and moved]
    what = f"rows moved in a step, over the halos' two: the median of {10 * len(rows)} shared steps"
    report(what, statistics.median(rows) / 2, 1)
    report("the mean, with the first spreading and each move of the cut", statistics.mean(rows) / 2)


def tuning():
    words = "waited", "multiply=40"
    with daemon(home):
        before = min(direct(device, *words)["parts"][0] for device in DEVICES)
        found = hetsched("tune", "--json", "--", *PROGRAM, *words)
        after = statistics.median(placed(*words)["parts"][0] for _ in range(common.REPEATS))
    form = found["kernels"][0]["form"]
    report(f"the better device ({before:.2f} s) / {form}", before / after, 6, at_least=True)


def phases():
    words, runs = ("waited", "prices=500", "rare=330"), {}
    with daemon(home):
        first = placed(*words)["all"]
        time.sleep(1)

        def on(device):
            runs.setdefault(device, []).append(result := direct(device, *words))
            return result["all"]

        second = placed(*words)["all"]
        times = interleaved(
            {device: partial(on, device) for device in DEVICES}
            | {"placed": lambda: placed(*words)["all"]},
            3,
        )
    typical = [sorted(own, key=lambda run: run["all"])[len(own) // 2] for own in runs.values()]
    best = min(run["set-up"] for run in typical) + sum(map(min, *(run["parts"] for run in typical)))
    single = min(times[device] for device in DEVICES)
    report(f"first run / the better device ({single:.1f} s)", first / single)
    for name, seconds in (("second run", second), ("later runs", times["placed"])):
        report(f"{name} / the better device", seconds / single, 0.8)
        report(f"{name} / the best device for each phase ({best:.1f} s)", seconds / best, 1.15)


@contextlib.contextmanager
def others_busy(device):
    command = [sys.executable, "-m", "hetsched", "run", "--devices"]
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

    def on(device, busy):
        with others_busy(device) if busy else contextlib.nullcontext():
            parts = direct(device, "streamed", *short, *short)["parts"][4:8]
        each.setdefault((device, busy), []).append(np.multiply(parts, [*counts.values()]) / sample)
        return 0

    with daemon(home):
        first = placed("together", *words)["parts"][0]
        sides = {key: partial(on, *key) for key in itertools.product(DEVICES, (False, True))}
        later = interleaved(sides | {"placed": lambda: placed("together", *words)["parts"][0]})
    for busy in (True, False):
        a, b = (np.median(each[device, busy], axis=0) for device in DEVICES)
        # Each queue's share on the first device, and the makespan. A queue is on one at a time.
        limits = [([*a, -1], 0), ([*-b, -1], -sum(b))]
        limits += [([*(a - b) * np.eye(4)[q], -1], -b[q]) for q in range(4)]
        shares = [(0, 1)] * 4 + [(0, None)]
        bound = linprog([0, 0, 0, 0, 1], *zip(*limits, strict=True), bounds=shares).fun
        name = "the bound with both busy" if busy else "the plain bound"
        report(f"first run / {name}", first / bound)
        report(f"later runs / {name} ({bound:.2f} s)", later["placed"] / bound, 1.2)
    report("later runs / the better device", later["placed"] / min(sum(a), sum(b)))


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
        Path(home, "jobs").write_text("\n".join(lines * 3))
        sides = {"plain": (), "placed": ("--per-launch",)}
        sides = {
            k: lambda flag=flag: hetsched("batch", "jobs", "--logs", "logs", "--json", *flag)[
                "seconds"
            ]
            for k, flag in sides.items()
        }
        interleaved(sides, 1)
        times = interleaved(sides, 3)
    report(
        f"--per-launch / plain batch ({times['plain']:.1f} s)",
        times["placed"] / times["plain"],
        0.7,
    )


def picture():
    """The README's: the demo script's second run on the platform, and on each device alone."""
    script, rows = (
        [sys.executable, Path(__file__).parents[1] / "demos/n_body.py", "60"],
        {},
    )
    for title, options in [
        ("", []),
        ("hetsched", []),
        *((f"only {d}", ["--devices", d]) for d in DEVICES),
    ]:
        with daemon(home):
            subprocess.run(
                [sys.executable, "-m", "hetsched", "run", "--per-launch", *options, "--", *script],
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
    plot = Plot(
        Axis(0, 1.1 * span, format=format_seconds), Axis.of(list(rows)), 30 * len(rows), 900
    )
    for row, own in enumerate(rows.values()):
        for name, start, end in own:
            plot.bar(row, start, end, PALETTE[row < len(DEVICES)], name)
        plot.label(end := max(end for *_, end in own), row + 0.5, format_seconds(end))
    style = 'style="background:#fff;font:12px sans-serif"'
    Path(sys.argv[2]).write_text(plot.svg().replace("<svg ", f"<svg {style} ", 1) + "\n")


with scratch_home() as home:
    os.environ["HETSCHED_HOME"] = home
    os.environ.pop("HETSCHED_DEVICES", None)
    modes = alone, memory, one_queue, halos, tuning, phases, queues, batch, picture
    {mode.__name__: mode for mode in modes}[sys.argv[1]]()

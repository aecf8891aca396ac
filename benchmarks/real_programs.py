"""Eight applications that know nothing of hetsched, on each device alone and on the platform.

All times are whole runs, with start-up and builds. A first run has no history, no plans and empty
compiler caches, and is compared with a first run on the better device.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from common import BED, daemon, interleaved, report, scratch_home, timed

from hetsched.history.store import Store
from hetsched.home import host_folder

HETSCHED = [sys.executable, "-m", "hetsched"]
DEVICES = [word.partition("@")[0] for word in BED.split(",")]
SCRIPTS = ("openmm", "tinygrad", "pyfai", "clblast", "sasmodels", "gputools")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("python", help="An interpreter that has the applications.")
parser.add_argument("names", nargs="*", default=[*SCRIPTS, "ffmpeg", "darktable"])
parser.add_argument("--repeats", type=int, default=5)
parser.add_argument("--tune", type=float, metavar="SECONDS", help="Also tune each for so long.")
options = parser.parse_args()


def command_of(name, home):
    """Its words, and the file that it writes."""
    if name in SCRIPTS:
        script = Path(__file__).with_name("third_party") / f"run_{name}.py"
        return [options.python, script, out := Path(home, "out.npy")], out
    ffmpeg = ["ffmpeg", "-loglevel", "error", "-y", "-f", "lavfi", "-i"]
    if name == "ffmpeg":
        filters = (
            "format=yuv420p,hwupload,avgblur_opencl=3,unsharp_opencl,hwdownload,format=yuv420p"
        )
        words = [*ffmpeg, "testsrc2=size=1920x1080", "-init_hw_device", "opencl=cl:0.0"]
        words += ["-filter_hw_device", "cl", "-vf", filters, "-frames:v", "25", "-f", "rawvideo"]
        return [*words, out := Path(home, "out.raw")], out
    source, out = Path(home, "photo.pfm"), Path(home, "out.ppm")
    subprocess.run([*ffmpeg, "testsrc2=size=4000x3000", "-frames:v", "1", source], check=True)
    words = ["darktable-cli", source, out, "--width", "2000", "--hq", "true", "--core"]
    return [*words, "--configdir", home, "--conf", "opencl=TRUE"], out


def values_in(path):
    return np.load(path) if path.suffix == ".npy" else np.fromfile(path, np.uint8)


def check(values, expected):
    """As close as the two real devices are to each other, or within rounding."""
    apart = partial(np.subtract, expected[0], dtype=float)
    allowed = max(2 * np.abs(apart(expected[-1])).max(), 1e-4 * np.abs(expected[0]).max())
    assert np.abs(apart(values)).max() <= allowed, "the results differ"


def wait_for_planners(home):
    """One ends its analysis after its program, and must not slow the next run."""
    while not subprocess.run(
        ["pgrep", "-f", f"hetsched.planner {home}"], capture_output=True
    ).returncode:
        time.sleep(0.1)


def measure(name, home):
    (words, out), outputs = command_of(name, home), {}
    pretend = ["--pretend", "gpu"]

    def environment(side):
        """Each side has compiler caches of its own."""
        return os.environ | {"XDG_CACHE_HOME": f"{home}/{side}", "HOME": f"{home}/{side}"}

    def run(side):
        how = ["--devices", side] if side in DEVICES else ["--per-launch"]
        command = [*HETSCHED, "run", *how, *pretend, "--", *words]
        out.unlink(missing_ok=True)
        quiet = {"env": environment(side), "cwd": home, "capture_output": True, "text": True}
        results = []
        seconds = timed(lambda: results.append(subprocess.run(command, **quiet)))
        assert not results[0].returncode, results[0].stderr
        outputs[side] = values_in(out)
        wait_for_planners(home)
        if side not in DEVICES:
            check(outputs[side], [outputs[device] for device in DEVICES])
        return seconds

    with daemon(home):
        first = {side: run(side) for side in (*DEVICES, "platform")}
    with daemon(home):
        second = run("platform")
        later = interleaved({side: partial(run, side) for side in first}, options.repeats)
        best = min(DEVICES, key=later.get)
        report(
            f"{name}: first run / {min(map(first.get, DEVICES)):.1f} s",
            first["platform"] / min(map(first.get, DEVICES)),
            1.15,
        )
        report(f"{name}: second run / {later[best]:.1f} s on {best}", second / later[best], 1.05)
        report(f"{name}: later runs", later["platform"] / later[best], 1.05)
    report(f"{name}: the ideal", 1 - ideal_saving(home, best, options.repeats + 2) / later[best])
    if options.tune:
        with daemon(home):
            tune = [
                *HETSCHED,
                "tune",
                "--budget",
                str(options.tune),
                "--json",
                *pretend,
                "--",
                *words,
            ]
            found = subprocess.run(tune, env=environment("platform"), cwd=home, capture_output=True)
            promised = json.loads(found.stdout)["speedup"]
            run("platform")
            tuned = interleaved(
                {side: partial(run, side) for side in (best, "platform")}, options.repeats
            )
            gain = later["platform"] / later[best] / (tuned["platform"] / tuned[best])
            report(
                f"{name}: gain from tuning ({promised:.2f}x promised)", gain, 0.97, at_least=True
            )
    return second / later[best], later["platform"] / later[best]


def ideal_saving(home, best, runs):
    """Of one run, if each launch were shared perfectly by the devices on which it was timed."""
    store, counts, times = Store(host_folder(home)), {}, {}
    for run in (run for session in store.sessions() for run in store.runs(session)):
        if run.work.global_size and run.kernel_seconds:
            busy = run.end - run.start - run.transfer_seconds
            counts[run.work] = counts.get(run.work, 0.0) + busy / run.kernel_seconds / runs
            times.setdefault(run.work, {}).setdefault(run.device, []).append(run.kernel_seconds)
    saving = 0.0
    for work, own in times.items():
        medians = {key: statistics.median(seconds) for key, seconds in own.items()}
        alone = next((t for key, t in medians.items() if key.startswith(best)), 0.0)
        saving += counts[work] * max(alone - 1 / sum(1 / t for t in medians.values()), 0.0)
    return saving


ratios = []
os.environ["HETSCHED_DEVICES"] = BED
with scratch_home() as probed:
    os.environ["HETSCHED_HOME"] = probed
    subprocess.run([*HETSCHED, "devices"], capture_output=True, check=True)
    for name in options.names:
        with scratch_home() as home:
            shutil.copytree(probed, home, dirs_exist_ok=True)
            os.environ["HETSCHED_HOME"] = home
            ratios.append(measure(name, home))
for what, own in zip(("second run", "later runs"), zip(*ratios, strict=True), strict=True):
    report(f"{what}: the geometric mean", statistics.geometric_mean(own), 0.85)

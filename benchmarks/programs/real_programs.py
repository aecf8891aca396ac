"""Eight applications that know nothing of hetsched, run directly and on the platform.

All times are whole runs, with start-up and builds, and on the platform with hetsched's own start.
A first run has no history, no plans and empty compiler caches, and is compared with a first run
on the better device.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.common import (
    DEVICES,
    HETSCHED,
    daemon,
    report,
    scratch_home,
    summarise,
    timed,
)

SCRIPTS = ("openmm", "tinygrad", "pyfai", "clblast", "sasmodels", "gputools")
CLEARLY = 1.15
"""A device that is so much slower than the other is not timed again."""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("devices", choices=["two", "one"], help="`one` is the first on all cores.")
parser.add_argument("python", help="An interpreter that has the applications.")
parser.add_argument("names", nargs="*", default=[*SCRIPTS, "ffmpeg", "darktable"])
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


def directly(device, home):
    """The words that show a program only that device, as a GPU, with no process of hetsched's."""
    show = f"cp -r $OCL_ICD_VENDORS {home}/icd-{device}; env -0"
    run = [*HETSCHED, "run", "--devices", device, "--pretend", "gpu", "sh", "-c", show]
    pairs = subprocess.check_output(run, text=True).split("\0")
    kept = ("HETSCHED_LAYER", "OPENCL_LAYERS", "POCL", "DPCPP", "PYOPENCL_CTX")
    settings = [pair for pair in pairs if pair.startswith(kept)]
    (cores,) = (pair.partition("=")[2] for pair in pairs if pair.startswith("HETSCHED_CORES="))
    return ["taskset", "-c", cores, "env", *settings, f"OCL_ICD_VENDORS={home}/icd-{device}/"]


def measure(name, home):
    (words, out), outputs = command_of(name, home), {}

    def run(side):
        """Each side has compiler caches of its own."""
        caches = {"XDG_CACHE_HOME": f"{home}/{side}", "HOME": f"{home}/{side}"}
        quiet = {"env": os.environ | caches, "cwd": home, "capture_output": True, "text": True}
        out.unlink(missing_ok=True)
        results = []
        seconds = timed(lambda: results.append(subprocess.run([*sides[side], *words], **quiet)))
        assert not results[0].returncode, results[0].stderr
        outputs[side] = values_in(out)
        wait_for_planners(home)
        if side not in devices:
            check(outputs[side], [outputs[device] for device in devices])
        return seconds

    with daemon(home):
        sides = {device: directly(device, home) for device in devices}
        sides["platform"] = [*HETSCHED, "run", "--per-launch", "--pretend", "gpu", "--"]
        first = {side: run(side) for side in sides}
        warm = {side: [run(side)] for side in sides}
        least = min(warm[device][0] for device in devices)
        close = [s for s in sides if s == "platform" or warm[s][0] < CLEARLY * least]
        for side in close[::-1] + close:
            warm[side].append(run(side))
    best = min(statistics.median(warm[device]) for device in devices)
    print(name, first, warm, flush=True)
    ratios = {
        "First run": first["platform"] / min(map(first.get, devices)),
        "Second run": warm["platform"][0] / best,
        "The next two": statistics.fmean(warm["platform"][1:]) / best,
    }
    for column, ratio in ratios.items():
        report(name, ratio, column=column)
    report(name, best, " s", "Directly")
    return ratios


devices, ratios = DEVICES if options.devices == "two" else DEVICES[:1], {}
os.environ["HETSCHED_DEVICES"] = common.PAIR = common.PAIR if devices[1:] else devices[0]
with scratch_home() as probed:
    os.environ["HETSCHED_HOME"] = probed
    subprocess.run([*HETSCHED, "devices"], capture_output=True, check=True)
    for name in options.names:
        with scratch_home() as home:
            shutil.copytree(probed, home, dirs_exist_ok=True)
            os.environ["HETSCHED_HOME"] = home
            ratios[name] = measure(name, home)
summarise(ratios)

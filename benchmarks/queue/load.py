"""The queue with plain jobs: beside xargs, and with very many waiting."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from benchmarks.common import (
    HETSCHED,
    LONG_REPEATS,
    REPEATS,
    daemon,
    interleaved,
    report,
    scratch_home,
    timed,
)
from hetsched.commands.queue import listing
from hetsched.commands.queue.files import QueueFiles
from hetsched.home import host_folder


def hetsched(*args):
    command = [*HETSCHED, *map(str, args)]
    return subprocess.run(command, cwd=home, stdout=subprocess.PIPE, text=True).stdout


def cores():
    """Single-threaded jobs on the default devices. Each round has an empty history."""
    count, spin = 12, [sys.executable, "-S", "-c", "sum(range(%d))"]
    trial = timed(lambda: subprocess.run([*spin[:3], spin[3] % 50e6], check=True))
    line = shlex.join([*spin[:3], spin[3] % (50e6 * 2 / trial)])
    Path(home, "jobs").write_text(f"{line}\n" * count)
    os.environ.pop("HETSCHED_DEVICES", None)
    hetsched("devices")  # the smoke tests, which are made once on a machine

    def ours():
        with scratch_home() as own:
            host_folder(own).mkdir()
            shutil.copy(files.host_folder / "probes.json", host_folder(own))
            os.environ["HETSCHED_HOME"] = own
            seconds = timed(lambda: (hetsched("submit", "--file", "jobs"), hetsched("wait")))
            states = {job["state"] for job in json.loads(hetsched("queue", "--json"))["jobs"]}
            hetsched("daemon", "stop")
        os.environ["HETSCHED_HOME"] = home
        assert states == {"done"}
        return seconds

    def xargs():
        command = f"seq {count} | xargs -P {os.cpu_count()} -n 1 {line}"
        return timed(lambda: subprocess.run(command, shell=True, check=True))

    times = interleaved({"ours": ours, "xargs": xargs}, LONG_REPEATS)
    report(f"{count} new CPU jobs of 2 s: time over `xargs -P`", times["ours"] / times["xargs"])


def length():
    """The runner's CPU time for each job that passes through."""

    def cost(waiting):
        hetsched("submit", "--array", f"1-{waiting - files.store.unfinished()}", "true")
        listing.read_forecast(files, files.store.changes(0)[0][-1].revision, 120)
        runner, marks = psutil.Process(int((files.folder / "lock").read_text())), []
        for _ in range(REPEATS + 1):
            marks.append((sum(runner.cpu_times()[:2]), len(files.store.entries(states=["done"]))))
            time.sleep(2)
        return median((t - before) / (n - had) for (before, had), (t, n) in pairwise(marks))

    with daemon(home):
        short, long = cost(1_000), cost(100_000)
        hetsched("cancel", "--all")
    report("The runner's time for a job: with 100,000 waiting over 1,000", long / short)


with scratch_home() as home:
    os.environ["HETSCHED_HOME"] = home
    files = QueueFiles(host_folder(home))
    cores()
    length()
    shutil.rmtree(files.folder, ignore_errors=True)  # at which the runner ends

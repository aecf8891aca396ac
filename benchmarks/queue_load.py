"""The durable queue: queue_load.py cores | length | crowd | spooler | users

`spooler` needs task-spooler's `tsp`, and `users` needs root.
"""

import json
import os
import random
import shlex
import shutil
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
from common import BED, REPEATS, daemon, interleaved, report, scratch_home, timed

from hetsched.commands.queue import jobs, listing
from hetsched.commands.queue.files import QueueFiles
from hetsched.home import host_folder
from hetsched.opencl.selectors import parse_selectors

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from users import hetsched_as


def hetsched(*args):
    command = [sys.executable, "-m", "hetsched", *map(str, args)]
    return subprocess.run(command, cwd=home, stdout=subprocess.PIPE, text=True).stdout


def submit_lines(lines, *options):
    Path(home, "jobs").write_text("\n".join(lines))
    return list(map(int, hetsched("submit", *options, "--file", "jobs").split()))


def cores():
    """Single-threaded jobs on the default devices. Each round has an empty history."""
    count, spin = 30, [sys.executable, "-S", "-c", "sum(range(%d))"]
    trial = timed(lambda: subprocess.run([*spin[:3], spin[3] % 50e6], check=True))
    line = shlex.join([*spin[:3], spin[3] % (50e6 * 2 / trial)])
    os.environ.pop("HETSCHED_DEVICES", None)
    hetsched("devices")  # the smoke tests, which are made once on a machine

    def ours():
        with scratch_home() as own:
            host_folder(own).mkdir()
            shutil.copy(files.host_folder / "probes.json", host_folder(own))
            os.environ["HETSCHED_HOME"] = own
            seconds = timed(lambda: (submit_lines([line] * count), hetsched("wait")))
            states = {job["state"] for job in json.loads(hetsched("queue", "--json"))["jobs"]}
            hetsched("daemon", "stop")
        assert states == {"done"}
        return seconds

    def xargs():
        command = f"seq {count} | xargs -P {os.cpu_count()} -n 1 {line}"
        return timed(lambda: subprocess.run(command, shell=True, check=True))

    times = interleaved({"ours": ours, "xargs": xargs}, 3)
    report(f"over xargs -P ({times['xargs']:.1f} s)", times["ours"] / times["xargs"], 1.15)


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
    report(f"with 100,000 waiting, over {short * 1e3:.1f} ms with 1,000", long / short, 2)


def crowd():
    with daemon(home):
        submit_lines(["sleep 600"] * 2)  # these run
        assert len(submit_lines(f"sleep {600 + i}" for i in range(10_000))) == 10_000
        listing.read_forecast(files, 1, 60)
        time.sleep(5)
        commands = [("--help",), ("submit", "sleep", "600"), ("queue",), ("queue", "--json")]
        times = interleaved({c: lambda c=c: timed(lambda: hetsched(*c)) for c in commands})
        hetsched("cancel", "--all")
    for command in commands[1:]:
        report(
            f"10,000 waiting: hetsched {' '.join(command)}",
            times[command],
            round(2 * times[commands[0]] + 0.3, 2),
            " s",
        )


def spooler():
    """task-spooler has a slot for each device, and each job takes the device that is free."""
    subprocess.run(
        ["cc", Path(__file__).with_name("wants_gpu.c"), "-o", f"{home}/p", "-l:libOpenCL.so.1"],
        check=True,
    )
    lines = [f"./p hash {n}" for n in (50_000, 100_000, 150_000)] + [
        f"./p waves {n}" for n in (200, 400, 600)
    ]
    lines = random.Random(0).sample(lines * 8, 48)
    errors = []

    def ours():
        began = time.time()
        ids = submit_lines(lines, "-v")
        expected = {
            job["id"]: job["expected_end"]
            for job in json.loads(hetsched("queue", "--json"))["jobs"]
        }
        ended = jobs.wait(files, ids)
        assert all(entry.launches for entry in ended)
        errors.append(
            median(
                abs(expected[e.id] - e.ended) / (e.ended - began) for e in ended if expected[e.id]
            )
        )
        return max(entry.ended for entry in ended) - began

    def theirs():
        env, began = (
            os.environ | {"TS_SOCKET": f"{home}/tsp", "TS_SLOTS": str(len(slots)), "TMPDIR": home},
            time.time(),
        )
        for line in lines:
            script = " || ".join(
                f"flock -n {home}/slot{i} {slot} {line}" for i, slot in enumerate(slots)
            )
            subprocess.run(
                ["tsp", "sh", "-c", script],
                cwd=home,
                env=env,
                check=True,
                stdout=subprocess.DEVNULL,
            )
        while any(
            word in subprocess.check_output(["tsp"], env=env, text=True)
            for word in ("running", "queued")
        ):
            time.sleep(0.2)
        subprocess.run(["tsp", "-K"], env=env, check=True)
        return time.time() - began

    with daemon(home):
        # Its jobs are shown one device as ours are.
        slots = []
        for i, selector in enumerate(parse_selectors(BED)):
            copy = f"cp -r $OCL_ICD_VENDORS {home}/icd{i}; env -0"
            pairs = hetsched("run", "--devices", selector.word, "sh", "-c", copy).split("\0")
            settings = [
                pair
                for pair in pairs
                if pair.startswith(("HETSCHED_LAYER", "OPENCL_LAYERS", "POCL", "DPCPP"))
            ]
            cores = ",".join(map(str, selector.cores))
            slots.append(
                shlex.join(
                    ["taskset", "-c", cores, "env", *settings, f"OCL_ICD_VENDORS={home}/icd{i}"]
                )
            )
        first = ours()
        times = interleaved({"ours": ours, "theirs": theirs}, 3)
    report(f"first run / task-spooler ({times['theirs']:.1f} s)", first / times["theirs"])
    report("later runs / task-spooler", times["ours"] / times["theirs"], 0.8)
    for name, error in (("second run", errors[1]), ("later runs", median(errors[1:]))):
        report(f"expected ends at submission, {name}: median error", 100 * error, 15, "%")


def users():
    """One queues 100 jobs, and when those are under way the other queues 10."""
    group, uids = 61_000, {61_001: 100, 61_002: 10}
    Path(home).chmod(0o1777)
    os.environ["HETSCHED_SHARED"] = f"{home}/shared"

    def run(uid, *args):
        env = os.environ | {"HETSCHED_HOME": f"{home}/{uid}", "HOME": f"{home}/{uid}"}
        return subprocess.check_output(
            hetsched_as(uid, [group], *args), env=env, cwd=home, text=True
        )

    first, second = uids
    run(first, "daemon", "start", "--shared", group, "--devices", BED)
    run(second, "run", "true")  # its smoke tests
    for uid, count in uids.items():
        Path(home, str(count)).write_text("sleep 4\n" * count)
        run(uid, "submit", "-v", "--file", count)
    run(second, "wait")
    run(first, "cancel", "--all")
    listed = {uid: json.loads(run(uid, "queue", "--json"))["jobs"] for uid in uids}
    run(first, "daemon", "stop")
    starts = [job["started"] for job in listed[second]]
    for since, begin in (
        ("its submission", listed[second][0]["submitted"]),
        ("its first start", min(starts)),
    ):
        had = {
            uid: sum(
                max(min(j["ended"], max(starts)) - max(j["started"], begin), 0)
                for j in own
                if j["started"]
            )
            for uid, own in listed.items()
        }
        report(
            f"the second user's share, from {since} to its last start",
            100 * had[second] / sum(had.values()),
            unit="%",
        )


with scratch_home() as home:
    os.environ["HETSCHED_HOME"] = home
    files = QueueFiles(host_folder(home))
    {mode.__name__: mode for mode in (cores, length, crowd, spooler, users)}[sys.argv[1]]()
    shutil.rmtree(files.folder, ignore_errors=True)  # at which the runner ends

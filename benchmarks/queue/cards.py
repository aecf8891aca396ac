"""The queue on two simulated cards, one 2.5 times slower: cards.py mixed | kills

`mixed` needs task-spooler's `tsp`.
"""

import contextlib
import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from statistics import median

import fake_gpu
import fake_nvml
import numpy as np
import psutil
from fake_nvml import CUDA_LIKE, uuid_of
from scipy.optimize import linprog
from support import c_program

from benchmarks import ROOT, common
from benchmarks.common import daemon, interleaved, report, scratch_home
from hetsched.broker.address import Address
from hetsched.commands.queue import jobs
from hetsched.commands.queue.files import QueueFiles
from hetsched.daemon import control
from hetsched.home import host_folder


def hetsched(*args):
    command = [*common.HETSCHED, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True).stdout


def mixed():
    cards = fake_gpu.install(home, 2).cards
    cards[0].launch_seconds, cards[1].launch_seconds = 0.4, 1.0
    program = c_program(ROOT / "benchmarks/programs/wants_gpu.c", Path(home))
    spin = f"{sys.executable} -S -c 'sum(range(%d))'"
    kinds = {f"{shlex.join(CUDA_LIKE)} {seconds}": 8 for seconds in (0.6, 1.2, 1.8)}
    kinds |= {f"{program} hash {n}": 6 for n in (5_000, 10_000, 20_000)}
    kinds |= {spin % n: 6 for n in (20e6, 40e6, 60e6)}
    lines = random.Random(0).sample([line for line, n in kinds.items() for _ in range(n)], 60)
    Path("jobs").write_text("\n".join(lines))
    errors, misplaced = [], []

    def ours():
        began = time.time()
        ids = list(map(int, hetsched("submit", "-v", "--file", "jobs").split()))
        expected = {
            j["id"]: j["expected_end"] for j in json.loads(hetsched("queue", "--json"))["jobs"]
        }
        ended = jobs.wait(files, ids)
        assert all(entry.state == "done" for entry in ended), "a job failed"
        assert not any("company" in files.log(entry.id, 1).read_text() for entry in ended)
        misplaced.append(sum("-c" in e.request.argv and "cpu" not in e.device for e in ended))
        known = [entry for entry in ended if expected[entry.id]]
        errors.append(median(abs(expected[e.id] - e.ended) / (e.ended - began) for e in known))
        return max(entry.ended for entry in ended) - began

    common.PAIR = "fake,pocl"
    with daemon(home):
        first, second = ours(), ours()
        times = interleaved({"tsp": lambda: spooler(lines), "ours": ours}, common.LONG_REPEATS)
        bound = bound_of(kinds, [d["id"] for d in control.status(address)["devices"]])
    for what, seconds, at in (
        ("First round", first, slice(1)),
        ("Second round", second, slice(1, 2)),
        ("Later rounds", times["ours"], slice(2, None)),
    ):
        report(what, seconds / bound, column="Over the bound")
        report(what, seconds / times["tsp"], column="Over task-spooler")
        report(what, 100 * median(errors[at]), "%", "Median error of the expected ends")
        report(what, sum(misplaced[at]), "", "CPU jobs that held a card")


def bound_of(kinds, devices):
    """From each command's time alone on each device, if jobs could be cut at will."""
    columns = []
    for line in kinds:
        is_plain, is_cuda = "sum(range" in line, "cuda_like" in line
        for lane, id in enumerate(devices):
            if (is_cpu := "cpu" in id) == is_plain or not (is_plain or is_cuda):
                Path("alone").write_text(f"{line}\n" * 3)
                runs = json.loads(
                    hetsched(
                        "batch",
                        "alone",
                        "--json",
                        "--logs",
                        "logs",
                        "--devices",
                        id,
                        *["--cpus", os.cpu_count()] * is_plain,
                    )
                )
                columns.append((line, lane, median(job["seconds"] for job in runs["jobs"]), is_cpu))
    width = [os.cpu_count() if "cpu" in id else 1 for id in devices]
    loads = [
        [t * (own == lane) for _, own, t, _ in columns] + [-width[lane]]
        for lane in range(len(devices))
    ]
    shares = [[own == line for own, *_ in columns] + [0] for line in kinds]
    goal = np.eye(len(columns) + 1)[-1]
    return linprog(goal, loads, np.zeros(len(devices)), shares, list(kinds.values())).fun


def on_card_alone(folder):
    """Variables under which OpenCL shows only the simulated cards."""
    (vendors := Path(folder, "only-cards")).mkdir(exist_ok=True)
    for file in Path(os.environ["OCL_ICD_VENDORS"]).iterdir():
        if "fake" in file.read_text():
            shutil.copy(file, vendors)
    return os.environ | {"OCL_ICD_VENDORS": f"{vendors}/"}


def spooler(lines):
    """It has a slot for each card, and each job takes the card that is free."""
    env = on_card_alone(home) | {"TS_SOCKET": f"{home}/tsp", "TS_SLOTS": "2", "TMPDIR": home}
    began = time.time()
    for line in lines:
        tries = (f"flock -n slot{n} env CUDA_VISIBLE_DEVICES={n} {line}" for n in range(2))
        subprocess.check_output(["tsp", "sh", "-c", " || ".join(tries)], env=env)
    while {"running", "queued"} & set(
        (listed := subprocess.check_output("tsp", env=env, text=True)).split()
    ):
        time.sleep(0.1)
    subprocess.run(["tsp", "-K"], env=env, check=True)
    assert all(row.split()[3] == "0" for row in listed.splitlines()[1:]), listed
    return time.time() - began


def kills():
    """Each job locks its card and its own name, so that a second holder of either is seen."""
    common.PAIR, count = "", 1000
    (drivers := Path("no-drivers")).mkdir()
    os.environ["OCL_ICD_VENDORS"] = f"{drivers.absolute()}/"
    Path("locks").mkdir()
    Path("job").write_text(
        'exec 3> "locks/$CUDA_VISIBLE_DEVICES" 4> "locks/$HETSCHED_JOB"\n'
        "flock -n 3 && flock -n 4 || echo $HETSCHED_JOB >> twice\n"
        "echo $HETSCHED_JOB >> ran; setsid sleep 600 & sleep 0.03\n"
    )
    harm, retried, cancelled, is_over = Counter(), Counter(), set(), threading.Event()

    def meddle(rng):
        while not is_over.wait(rng.uniform(0, 2)):
            if (choice := rng.randrange(3)) == 0:
                cancelled.update(e.id for e in files.store.entries(states=["running"]))
                victims = [e for e in files.store.entries(cancelled) if e.state == "running"]
                jobs.cancel(files, victims)
            elif choice == 1:
                ended = files.store.entries(states=["failed", "cancelled"])
                retried.update(jobs.retry(files, ended) if ended else [])
            else:
                jobs.clean(files, 0, False)

    with daemon(home):
        hetsched("submit", "--gpus", 1, "--array", f"1-{count}", "sh", "job")
        (meddler := threading.Thread(target=meddle, args=[random.Random(1)])).start()
        rng = random.Random(0)
        while files.store.unfinished():
            time.sleep(rng.uniform(0, 1.5))
            word = rng.choice(["daemon start", "queue.runner", *["queue.keeper"] * 4])
            if victims := own_processes(word):
                victim, is_kill = rng.choice(victims), rng.random() < 0.5
                with contextlib.suppress(psutil.Error):
                    victim.send_signal(signal.SIGKILL if is_kill else signal.SIGSTOP)
                    harm[f"{word} {'killed' if is_kill else 'stopped'}"] += 1
                    time.sleep(
                        0 if is_kill else rng.choice([0.2, 0.5, 1.5, 6 * (rng.random() < 0.3)])
                    )
                    victim.resume()
            control.start(address, [])
            jobs.resume(files)
        is_over.set()
        meddler.join()
        while (
            ended := files.store.entries(states=["failed", "cancelled"]) or files.store.unfinished()
        ):
            retried.update(jobs.retry(files, ended) if isinstance(ended, list) else [])
            jobs.wait(files, [e.id for e in files.store.entries()])
        time.sleep(2)
        grants = [device for device in control.status(address)["devices"] if device["job"]]
    ran = Counter(map(int, Path("ran").read_text().split()))
    print(dict(harm), f"{len(cancelled)} cancelled, {retried.total()} retried")
    right = sum(1 <= ran[id] <= 1 + retried[id] for id in range(1, count + 1))
    report(f"Of {count:,} jobs, those that ran once, and once more for each `retry`", right, "")
    twice = Path("twice").read_text().split() if Path("twice").exists() else []
    report("Jobs that found their card in use, or themselves running", len(twice), "")
    report("Processes and grants left over", len(own_processes("sleep")) + len(grants), "")


def own_processes(word):
    """Those of this run's scratch home."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_ours = process.environ().get("HETSCHED_HOME") == home
            found += [process] * (is_ours and word in " ".join(process.cmdline()))
    return found


with scratch_home() as home, contextlib.chdir(home):
    os.environ.pop("HETSCHED_DEVICES", None)
    two = [(uuid_of(0), 1 << 28, "Simulated fast", -1), (uuid_of(1), 1 << 28, "Simulated slow", -1)]
    os.environ |= fake_nvml.install(Path(home, "nvml"), fake_nvml.build(home), two)
    os.environ["HETSCHED_HOME"] = home
    files, address = QueueFiles(host_folder(home)), Address(host_folder(home))
    {"mixed": mixed, "kills": kills}[sys.argv[1]]()
    shutil.rmtree(files.folder, ignore_errors=True)  # at which the runner ends

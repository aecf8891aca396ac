"""Measure every figure into figures.json, and write the manual's tables from that.

A part whose code has not changed since it was measured is passed over, so a run that was stopped
goes on. A part whose inputs are not given keeps its figures, and the run then ends with status 1.
"""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks import ROOT, tables
from benchmarks.common import HETSCHED

TIMED = {
    "real-programs": "programs.real_programs two {apps}",
    "one-cpu": "programs.real_programs one {apps} clblast sasmodels gputools ffmpeg",
    "platform-cost": "programs.per_launch cost",
    "one-queue": "programs.per_launch one_queue",
    "several-queues": "programs.per_launch several",
    "platform-tuning": "programs.per_launch tuning",
    "picture": "programs.per_launch picture",
    "reports": "programs.reports",
    "launch-cost": "library.launch_cost",
    "applications": "library.applications",
    "batch": "library.makespan",
    "splitting": "library.splitting",
    "tuning": "library.tuning",
    "prediction": "library.prediction",
    "cluster": "library.cluster",
    "queue-mixed": "queue.cards mixed",
    "queue-load": "queue.load",
    "fidelity": "replay.fidelity",
    "polybench": "kernels.polybench speed {polybench}",
}
UNTIMED = {
    "slurm": "queue.slurm",
    "recent-gpus": "kernels.recent_gpus {hub} plain",
    "compilers": "kernels.recent_gpus {hub} compiled",
    "gavel": "replay.gavel {gavel} {cvxpy}",
    "queue-kills": "queue.cards kills",
    "policies": "replay.table exact {data}/cpu_gpu_runs.csv",
    "learning": "replay.table learning {data}/cpu_gpu_runs.csv",
    "logs": "replay.logs {logs}",
    "older-gpus": "kernels.older_gpus {data}/gpu_kernel_times.csv",
    "cuda-files": "kernels.cuda_files {llmc} {samples}",
    "cuda-out": "kernels.polybench cuda {polybench}",
    "rodinia": "kernels.front_end {rodinia}",
}
"""These simulate, count or sleep, so several may run at once."""
INPUTS = {
    "apps": "An interpreter that has the applications of programs/third_party.",
    "data": "The folder with the public tables.",
    "logs": "A folder of job logs.",
    "hub": "A checkout of AutoTuningAssociation/benchmark_hub.",
    "polybench": "A checkout of cavazos-lab/PolyBench-ACC.",
    "rodinia": "Rodinia's folder of OpenCL programs.",
    "llmc": "A checkout of karpathy/llm.c.",
    "samples": "A checkout of NVIDIA/cuda-samples.",
    "gavel": "A checkout of stanford-futuredata/gavel.",
    "cvxpy": "An interpreter that has cvxpy, ecos and psutil, for Gavel.",
}
PARTS = TIMED | UNTIMED
_writing = threading.Lock()


def digest(name):
    """Of the product, and of the part's own script."""
    script = "benchmarks/" + PARTS[name].split()[0].replace(".", "/") + ".py"
    listed = ["git", "ls-files", "-z", "hetsched", "native", "models", "benchmarks/common.py"]
    paths = subprocess.check_output(listed, cwd=ROOT, text=True).split("\0")[:-1]
    contents = b"".join((ROOT / path).read_bytes() for path in [*paths, script])
    return hashlib.sha256(contents).hexdigest()[:16]


def measure(name, inputs):
    """Whether it has its figures."""
    if tables.load()["parts"].get(name, {}).get("code") == (code := digest(name)):
        return True
    try:
        words = [word.format(**inputs) for word in PARTS[name].split()]
    except KeyError as error:
        print(f"{name} needs --{error.args[0]}.")
        return False
    command = [sys.executable, "-m", f"benchmarks.{words[0]}", *words[1:]]
    command = [ROOT / ".ci/apart", *command] if name == "slurm" else command
    print(f"{time.strftime('%X')} {name}: {shlex.join(words)}", flush=True)
    with tempfile.NamedTemporaryFile("r") as file:
        environment = os.environ | {"BENCHMARK_FIGURES": file.name}
        if subprocess.run(command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL).returncode:
            return False
        part = {"code": code, "figures": [json.loads(line) for line in file]}
    with _writing:
        parts = tables.load()["parts"] | {name: part}
        tables.save({"machine": machine(), "parts": {n: parts[n] for n in PARTS if n in parts}})
    return True


def machine():
    listing = [*HETSCHED, "devices", "--json"]
    devices = json.loads(subprocess.check_output(listing, stderr=subprocess.DEVNULL))["devices"]
    return [
        ["Cores", f"{os.cpu_count()}"],
        ["Memory", f"{psutil.virtual_memory().total / 2**30:.0f} GiB"],
        *([f"`{d['id']}`", f"{d['name']}, driver {d['driver']}"] for d in devices if d["usable"]),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Some of {', '.join(PARTS)}. Default: all.")
    for name, meaning in INPUTS.items():
        parser.add_argument(f"--{name}", type=lambda text: Path(text).absolute(), help=meaning)
    options = vars(parser.parse_args())
    wanted = options.pop("parts") or list(PARTS)
    if unknown := set(wanted) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    inputs = {name: value for name, value in options.items() if value}
    done = {name: measure(name, inputs) for name in wanted if name in TIMED}
    with ThreadPoolExecutor(os.cpu_count() + 1) as pool:
        rest = [name for name in wanted if name in UNTIMED]
        done |= zip(rest, pool.map(lambda name: measure(name, inputs), rest), strict=True)
    tables.write()
    missing = [name for name in wanted if not done[name]]
    sys.exit(f"These were not measured: {', '.join(missing)}." if missing else 0)


if __name__ == "__main__":
    main()

"""Run the benchmarks, each in its own process.

Those that need outside files, StarPU or Devito are left out without them. See docs/benchmarks.md.
"""

import argparse
import ctypes.util
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from common import BED

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="The folder with the public tables.")
parser.add_argument("--kernels", type=Path, nargs="+", help="Rodinia's folder, then any others.")
parser.add_argument("--picture", type=Path, help="Where to write the queues' Gantt chart.")
parser.add_argument("--hub", type=Path, help="A checkout of AutoTuningAssociation/benchmark_hub.")
parser.add_argument("--polybench", type=Path, help="A checkout of cavazos-lab/PolyBench-ACC.")
parser.add_argument("--nvrtc", type=Path, help="The path of libnvrtc.so.")
options = parser.parse_args()

commands = [
    ["noise.py"],
    ["start_up.py"],
    ["program_load.py"],
    ["launch_cost.py", "tiny"],
    ["launch_cost.py", "tiny", BED],
    ["launch_cost.py", "chain"],
    ["launch_cost.py", "chains"],
    ["overlap.py"],
    ["splitting.py", "warm"],
    ["splitting.py", "suite"],
    ["splitting.py", "stencil", "4096"],
    ["splitting.py", "stencil", "8192"],
    ["splitting.py", "first"],
    ["makespan.py"],
    ["makespan.py", "--unpinned"],
    ["scaling.py"],
    ["prediction.py"],
    ["replay_fidelity.py"],
    ["replay_logs.py", "months"],
    ["replay_logs.py", "size"],
    ["first_prediction.py"],
    ["processes.py"],
    ["programs.py"],
    *(["per_launch.py", mode] for mode in ("alone", "memory", "one_queue", "halos", "tuning")),
    *(["per_launch.py", mode] for mode in ("phases", "queues", "batch")),
    ["compatibility.py", *(options.kernels or [])[:1]],
    *(["queue_cards.py", mode] for mode in ("mixed", "kills")),
    *(["queue_load.py", mode] for mode in ("cores", "length", "crowd")),
    ["daemon_cost.py"],
    ["daemon_cost.py", "--crowd"],
    ["cluster.py"],
    ["mapping.py"],
    ["demo_runs.py"],
    ["applications.py"],
    ["application_queues.py", *filter(None, [options.picture])],
    ["application_prediction.py"],
    ["tuning.py", "matmul"],
    ["tuning.py", "suite"],
    ["tuning.py", "shapes"],
    ["streams.py"],
    ["loops.py"],
    ["stencils.py", "eight"],
    ["simulations.py", "first"],
]
if importlib.util.find_spec("devito"):
    commands += [["stencils.py", "devito"], ["simulations.py", "devito"]]
if ctypes.util.find_library("starpu-1.3"):
    commands += [["starpu_side.py", mode] for mode in ("task", "tiny", "batch")]
if shutil.which("tsp"):
    commands.append(["queue_load.py", "spooler"])
if os.getuid() == 0:
    commands.append(["queue_load.py", "users"])
if options.picture:
    commands.append(["per_launch.py", "picture", options.picture.with_name("launches.svg")])
if data := options.data:
    commands.append(["replay_table.py", data / "cpu_gpu_runs.csv"])
    commands.append(["fleet.py", data / "cpu_gpu_runs.csv"])
    commands.append(["gpu_model.py", data / "gpu_kernel_times.csv"])
if kernels := options.kernels:
    commands.append(["front_end.py", *kernels])
    commands.append(["cuda_front_end.py", kernels[0], *filter(None, [options.nvrtc])])
if options.polybench:
    commands.append(["polybench.py", options.polybench])
if options.hub:
    commands.append(["recent_gpus.py", options.hub])
if data and kernels:
    commands.append(["registers.py", data / "rodinia_registers.csv", kernels[0]])
commands.append(["search.py"])

subprocess.run([sys.executable, "-m", "hetsched", "devices"], check=True)
failed = []
for script, *args in commands:
    print(f"\n{time.strftime('%X')} $ python benchmarks/{script}", *args, flush=True)
    if subprocess.run([sys.executable, Path(__file__).with_name(script), *args]).returncode:
        failed.append(script)
sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)

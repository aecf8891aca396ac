"""Run every benchmark that needs no outside data, each in its own process."""

import subprocess
import sys
from pathlib import Path

from common import BED

subprocess.run([sys.executable, "-m", "hetsched", "devices"], check=True)
for script, *args in (
    ["makespan.py"],
    ["makespan.py", "--unpinned"],
    ["launch_cost.py"],
    ["launch_cost.py", BED],
    ["scaling.py"],
    ["prediction.py"],
    ["replay_fidelity.py"],
    ["first_prediction.py"],
    ["applications.py"],
    ["application_queues.py"],
    ["application_prediction.py"],
    ["tuning.py", "matmul"],
    ["tuning.py", "suite"],
    ["tuning.py", "shapes"],
    ["search.py"],
    ["processes.py"],
    ["programs.py"],
    ["daemon_cost.py"],
    ["daemon_cost.py", "--crowd"],
):
    print(f"\n$ python benchmarks/{script}", *args, flush=True)
    subprocess.run([sys.executable, Path(__file__).with_name(script), *args], check=True)

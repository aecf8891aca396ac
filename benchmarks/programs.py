"""A batch of 24 unmodified programs, in C and in Python, under `hetsched batch`."""

import json
import os
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

from common import daemon, interleaved, report, scratch_home

PLAIN_PYOPENCL = """
import sys, numpy as np, pyopencl as cl, pyopencl.array
context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
n = int(sys.argv[1])
a = cl.array.to_device(queue, np.ones((n, n), np.float32))
out = cl.array.empty_like(a)
kernel = cl.Program(context, '''kernel void square(global float *c, global float *a, int n) {
    int x = get_global_id(0), y = get_global_id(1);
    float sum = 0;
    for (int k = 0; k < n; k++) sum += a[y * n + k] * a[k * n + x];
    c[y * n + x] = sum; }''').build(["-w"]).square
kernel(queue, (n, n), None, out.data, a.data, np.int32(n))
assert (out.get() == n).all()
"""


def run(home, policy):
    with daemon(home, policy):
        command = [sys.executable, "-m", "hetsched", "batch", "jobs", "--logs", "logs", "--json"]
        output = subprocess.run(
            command,
            cwd=home,
            env=os.environ | {"HETSCHED_HOME": home},
            capture_output=True,
            check=True,
        )
    result = json.loads(output.stdout)
    assert all(job["launches"] for job in result["jobs"])
    return result["seconds"]


with scratch_home() as home:
    source = Path(__file__).with_name("wants_gpu.c")
    subprocess.run(["cc", source, "-o", Path(home, "wants_gpu"), "-l:libOpenCL.so.1"], check=True)
    Path(home, "square.py").write_text(PLAIN_PYOPENCL)
    lines = [f"./wants_gpu hash {n}" for n in (50_000, 100_000)]
    lines += [f"./wants_gpu waves {n}" for n in (400, 800)]
    lines += [f"{shlex.quote(sys.executable)} square.py {n}" for n in (560, 720)]
    Path(home, "jobs").write_text("\n".join(lines * 4))
    first, second = run(home, "throughput"), run(home, "throughput")
    policies = ("throughput", "fastest-only", "preferred")
    times = interleaved({policy: partial(run, home, policy) for policy in policies}, 3)
report(f"first run / second ({second:.1f} s)", first / second)
for policy in policies[1:]:
    report(f"second run / {policy}", second / times[policy], 1)
    report(f"later runs / {policy}", times["throughput"] / times[policy], 1)

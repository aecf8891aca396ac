"""Plain PyOpenCL programs for per_launch.py. Each prints its times as JSON, imports aside."""

import json
import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pyopencl as cl

ITEMS = 1 << 18
# Few work-items have work, and it has no vector form: this suits a runtime that does not vectorise.
RESIDUES = """kernel void residues(global uint *out, int rounds) {
    ulong i = get_global_id(0), h = i;
    if (i % 64 == 0)
        for (int r = 0; r < rounds; r++) h = (h * h + 1) % (1000000007 + i);
    out[i] = h;
}"""
NAIVE = """kernel void naive(global float *c, global const float *a, global const float *b, int n) {
    int x = get_global_id(0), y = get_global_id(1);
    float sum = 0;
    for (int k = 0; k < n; k++) sum += a[y * n + k] * b[k * n + x];
    c[y * n + x] = sum;
}"""
RELAX = """kernel void relax(global uint *to, global const uint *from, int n) {
    int x = get_global_id(0), y = get_global_id(1);
    uint h = from[max(y - 1, 0) * n + x] + 3 * from[min(y + 1, n - 1) * n + x];
    if (x % 64 == 0) for (int i = 0; i < 40; i++) h = ((ulong)h * h + 1) % (1000000007 + x);
    to[y * n + x] = h;
}"""
warnings.simplefilter("ignore", cl.CompilerWarning)
marks = [time.perf_counter()]
context = cl.create_some_context(interactive=False)
source = (Path(__file__).parents[1] / "library/mixed.cl").read_text() + RESIDUES + NAIVE
program = cl.Program(context, source).build(["-w"])


def floats(count=ITEMS):
    values = np.linspace(1, 2, count, dtype=np.float32)
    return cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)


def launcher(kind):
    """With a queue and buffers of its own."""
    queue, (y, x) = cl.CommandQueue(context), (floats(), floats(4 * ITEMS))
    name, size, args, types = {
        "tiny": ("hash", (64,), (y, 1), [None, "i"]),
        "prices": ("option_price", (ITEMS,), (y, x, 1.2), [None, None, "f"]),
        "rare": ("residues", (ITEMS,), (y, 100), [None, "i"]),
        "blur": ("blur", (512, 512), (y, x, 512), [None, None, "i"]),
        "hash": ("hash", (ITEMS,), (y, 40), [None, "i"]),
        "gravity": ("gravity", (2048,), (y, x, 2048), [None, None, "i"]),
        "long-hash": ("hash", (ITEMS,), (y, 600), [None, "i"]),
        "long-gravity": ("gravity", (8192,), (y, x, 8192), [None, None, "i"]),
        "long-rare": ("residues", (ITEMS,), (y, 1200), [None, "i"]),
        "multiply": ("naive", (512, 512), (y, x, x, 512), [None, None, None, "i"]),
    }[kind]
    (kernel := cl.Kernel(program, name)).set_scalar_arg_dtypes(types)
    return queue, lambda: kernel(queue, size, None, *args)


def with_differing_arguments(count):
    """The resident megabytes after each tenth of the launches."""
    queue, y, sizes = cl.CommandQueue(context), floats(), []
    (kernel := cl.Kernel(program, "hash")).set_scalar_arg_dtypes([None, "i"])
    for i in range(count):
        kernel(queue, (64 * (1 + i % 3),), None, y, -i, global_offset=(i,))
        if i % 100 == 99:
            queue.finish()
        if (i + 1) % (count // 10) == 0:
            sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) / 256)
    return sizes


def with_many_queues(count):
    """The seconds for five launches on each."""
    (kernel := cl.Kernel(program, "hash")).set_scalar_arg_dtypes([None, "i"])
    kernel(cl.CommandQueue(context), (64,), None, floats(64), 1).wait()
    began = time.perf_counter()
    pairs = [(cl.CommandQueue(context), floats(64)) for _ in range(count)]
    for queue, y in pairs * 5:
        kernel(queue, (64,), None, y, 1)
    for queue, _ in pairs:
        queue.finish()
    return time.perf_counter() - began


def iterated(n):
    """For each step of a stencil: whether it was split, and the rows that the card moved."""
    import fake_gpu

    def counts():
        pieces = np.fromfile(os.environ["HETSCHED_PLATFORM_COUNT"], "u8", 18)[16:].min()
        return np.array([pieces, (card.uploaded + card.downloaded) / 4 / n])

    card, queue, steps = fake_gpu.attach().cards[0], cl.CommandQueue(context), []
    relax, grids = cl.Program(context, RELAX).build(["-w"]).relax, [floats(n * n), floats(n * n)]
    for step in range(201):
        before = counts()
        relax(queue, (n, n), None, *grids, np.int32(n)).wait()
        grids.reverse()
        if step:  # the first brings the input
            steps.append((counts() - before).tolist())
    return steps


mode, *words = sys.argv[1:]
modes = {"differing": with_differing_arguments, "many": with_many_queues, "iterated": iterated}
if special := modes.get(mode):
    print(json.dumps(special(int(words[0]))))
    sys.exit()
parts = [(*launcher(word.partition("=")[0]), int(word.partition("=")[2])) for word in words]
if mode == "streamed":  # from a warm start
    parts[0][1]().wait()
marks.append(time.perf_counter())
for queue, launch, count in parts:
    for _ in range(count):
        event = launch()
        if mode in ("waited", "sleepy"):
            event.wait()
    if mode != "together":
        queue.finish()
        marks.append(time.perf_counter())
    if mode == "sleepy":
        time.sleep(float(Path("pause").read_text()))
for queue, *_ in parts:
    queue.finish()
marks.append(time.perf_counter())
print(
    json.dumps(
        {
            "all": marks[-1] - marks[0],
            "set-up": marks[1] - marks[0],
            "parts": np.diff(marks[1:]).tolist(),
        }
    )
)

"""Seeded random commands, for both launch engines: random_commands.py library|platform FIRST COUNT

Each seed's steps must give what NumPy gives. Run it on a simulated card beside a CPU, and for the
platform under `hetsched run --per-launch`.
"""

import random
import sys
import warnings

import numpy as np

SIZE, ALIGNMENT, WIDTH, GROUP = 2048, 32, 32, 16
SOURCE = f"""
kernel void mix_in(global uint *y, global const uint *x, uint c, int n) {{
    y[get_global_id(0)] = y[get_global_id(0)] * 3 + x[get_global_id(0)] + c;
}}
kernel void smooth(global uint *y, global const uint *x, uint c, int n) {{
    int i = get_global_id(0);
    y[i] = x[max(i - 1, 0)] + 2 * x[min(i + 1, n - 1)] + c;
}}
kernel void reverse(global uint *y, global const uint *x, uint c, int n) {{
    y[get_global_size(0) - 1 - get_global_id(0)] = x[get_global_id(0)] ^ c;
}}
kernel void evens(global uint *y, global const uint *x, uint c, int n) {{
    if (x[get_global_id(0)] % 2 == 0) y[get_global_id(0)] = c;
}}
kernel void gather(global uint *y, global const uint *x, uint c, int n) {{
    y[get_global_id(0)] = x[x[get_global_id(0)] % n] + c;
}}
kernel void count(global uint *y, global const uint *x, uint c, int n) {{
    atomic_add(&y[x[get_global_id(0)] % n], c);
}}
kernel void sums(global uint *y, global const uint *x, uint c, int n) {{
    local uint part[{GROUP}];
    part[get_local_id(0)] = x[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    uint sum = get_num_groups(0);
    for (int i = 0; i < {GROUP}; i++) sum += part[i];
    if (!get_local_id(0)) y[get_group_id(0)] = sum;
}}
kernel void transpose(global uint *y, global const uint *x, uint c, int n) {{
    int column = get_global_id(0), row = get_global_id(1);
    y[column * (n / {WIDTH}) + row] = x[row * {WIDTH} + column];
}}"""
KERNELS = ("mix_in", "smooth", "reverse", "evens", "gather", "count", "sums", "transpose")


def expected(name, y, x, c):
    n, at = len(y), np.arange(len(y))
    match name:
        case "mix_in":
            y[:] = y * 3 + x + c
        case "smooth":
            y[:] = x[np.maximum(at - 1, 0)] + 2 * x[np.minimum(at + 1, n - 1)] + c
        case "reverse":
            y[:] = x[::-1] ^ c
        case "evens":
            y[x % 2 == 0] = c
        case "gather":
            y[:] = x[x % n] + c
        case "count":
            np.add.at(y, x % n, c)
        case "sums":
            y[: n // GROUP] = x.reshape(-1, GROUP).sum(1, np.uint32) + n // GROUP
        case "transpose":
            y[:] = x.reshape(-1, WIDTH).T.ravel()


class Library:
    def __init__(self):
        import hetsched

        self.rt = hetsched.Runtime(daemon=False)
        self.program, self.rng = self.rt.program(SOURCE), random.Random(0)
        self.new, self.close = self.rt.array, self.rt.close

    def part(self, array, start, length):
        return array[start : start + length]

    def launch(self, name, sizes, *args):
        ways = [{"device": device} for device in self.rt.devices]
        ways += [{"split": True}] * 2 * (name != "count")
        self.program[name](*sizes, *args, **self.rng.choice(ways))

    def fill(self, y, value):
        y.fill(value)

    def write(self, y, values):
        y.set(values)

    def copy(self, y, x):
        y.set(x.get())

    def read(self, y):
        return y.get()


class Platform:
    def __init__(self):
        import pyopencl as cl

        self.cl, self.context = cl, cl.create_some_context(interactive=False)
        self.queue = cl.CommandQueue(self.context)
        program = cl.Program(self.context, SOURCE).build()
        self.kernels = {name: cl.Kernel(program, name) for name in KERNELS}
        self.close, self.pending = self.queue.finish, []

    def new(self, values):
        return self.cl.Buffer(self.context, self.cl.mem_flags.COPY_HOST_PTR, hostbuf=values)

    def part(self, buffer, start, length):
        return buffer if length == SIZE else buffer.get_sub_region(4 * start, 4 * length)

    def launch(self, name, sizes, *args):
        self.kernels[name](self.queue, *sizes, *args)

    def fill(self, y, value):
        self.cl.enqueue_fill_buffer(self.queue, y, value, 0, y.size)

    def write(self, y, values):
        self.pending.append(self.cl.enqueue_copy(self.queue, y, values, is_blocking=False))

    def copy(self, y, x):
        self.cl.enqueue_copy(self.queue, y, x)

    def read(self, y):
        self.cl.enqueue_copy(self.queue, values := np.empty(y.size // 4, np.uint32), y)
        self.pending.clear()
        return values


def run(engine, seed, steps=60):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    models = [numbers.integers(0, 2**32, SIZE, np.uint32) for _ in range(5)]
    arrays = [engine.new(model) for model in models]
    for step in range(steps):
        n, views = rng.choice([SIZE, SIZE // 4]), []
        for i in rng.sample(range(len(models)), 2):
            start = rng.randrange(0, SIZE - n + 1, ALIGNMENT)
            views += engine.part(arrays[i], start, n), models[i][start : start + n]
        (y, y_model, x, x_model), c = views, np.uint32(rng.getrandbits(32))
        match action := rng.choice([*KERNELS, "fill", "write", "copy", "read"]):
            case "fill":
                engine.fill(y, c)
                y_model[:] = c
            case "write":
                y_model[:] = values = numbers.integers(0, 2**32, n, np.uint32)
                engine.write(y, values)
            case "copy":
                engine.copy(y, x)
                y_model[:] = x_model
            case "read":
                assert (engine.read(y) == y_model).all(), f"seed {seed}, step {step}"
            case _:
                size = (WIDTH, n // WIDTH) if action == "transpose" else (n,)
                local = (GROUP,) if action == "sums" else None
                engine.launch(action, (size, local), y, x, c, np.int32(n))
                expected(action, y_model, x_model, c)
    for array, model in zip(arrays, models, strict=True):
        assert (engine.read(array) == model).all(), f"seed {seed}, at its end"


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Non-empty compiler output")
    engine = {"library": Library, "platform": Platform}[sys.argv[1]]()
    first, count = map(int, sys.argv[2:])
    for seed in range(first, first + count):
        run(engine, seed)
    engine.close()
    print(f"{count} seeds right")

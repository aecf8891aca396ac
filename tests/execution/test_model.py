"""Random programs on two devices must equal the same steps taken in order with NumPy."""

import contextlib
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest
from fake_gpu import with_fake_gpus
from support import KERNELS, PATIENCE, blocked, validated

import hetsched

SIZE = 128


class Model:
    """A managed or NumPy array beside its expected contents, and where those are undefined."""

    def __init__(self, real, values, spoiled):
        self.real, self.values, self.spoiled = real, values, spoiled

    def __getitem__(self, part):
        return Model(self.real[part], self.values[part], self.spoiled[part])


def fresh(rng, make):
    values = np.uint32([rng.getrandbits(32) for _ in range(SIZE)])
    return Model(make(values), values, np.zeros(SIZE, bool))


def window(rng, length, strided=False):
    step = rng.choice([1, 1, 2, -1]) if strided and 2 * length <= SIZE else 1
    start = rng.choice([0, 32, 64, rng.randrange(SIZE)]) % (SIZE - length * abs(step) + 1)
    if step < 0:
        return slice(start + length - 1, start - 1 if start else None, -1)
    return slice(start, start + length * step, step)


@pytest.mark.parametrize("seed", range(10))
def test_launch_graphs_over_numpy_and_managed_arrays(rt, seed):
    launch_graph(rt, seed)


def test_launch_graphs_from_four_threads(rt, seed):
    in_threads(launch_graph, rt, 4, seed)


@pytest.mark.parametrize("threads", [1, 4])
@with_fake_gpus(cards=2, jitter_seconds=3e-4, byte_seconds=1e-8)
def test_random_programs_on_simulated_gpus_whose_commands_end_in_shuffled_order(
    gpus, threads, seed
):
    warnings.filterwarnings("ignore", "Non-empty compiler output")
    for options in ({}, {"device_memory": 20 * SIZE}):
        with validated(), hetsched.Runtime("gpu", **options) as rt:
            for program in (launch_graph, stateful):
                in_threads(program, rt, threads, seed)
    assert all(card.launches > 100 for card in gpus.cards[:2])


def in_threads(program, rt, threads, seed):
    """Each thread has arrays of its own."""
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda i: program(rt, threads * seed + i, threads == 1), range(threads)))


def launch_graph(rt, seed, _alone=True):
    rng, prog = random.Random(seed), rt.program(KERNELS)
    pool = [fresh(rng, rt.array) for _ in range(3)] + [fresh(rng, np.copy) for _ in range(3)]
    for step in range(200):
        length = rng.choice([1, 16, 32, 64, SIZE])
        y, x = (
            m[window(rng, length, isinstance(m.real, np.ndarray))] for m in rng.choices(pool, k=2)
        )
        prog.mix_in((length,), None, y.real, x.real, step, device=rng.choice([None, *rt.devices]))
        y.values[:] = y.values * 3 + x.values + step
    rt.wait()
    assert all(np.array_equal(np.asarray(m.real), m.values) for m in pool)


def fail(queue, *arrays):
    raise ZeroDivisionError


def double(queue, y):
    y += y


@pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")
@pytest.mark.parametrize(
    "options", [{}, {"zero_copy": False}, {"device_memory": 10 * SIZE}], ids=str
)
@pytest.mark.parametrize("seed", range(8))
def test_stateful_with_views_refills_cancellations_and_failures(open_runtime, options, seed):
    stateful(open_runtime(**options), seed)


@pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")
def test_stateful_from_four_threads(rt, seed):
    in_threads(stateful, rt, 4, seed)


def stateful(rt, seed, alone=True):
    rng = random.Random(seed)
    mix_in, pool = rt.program(KERNELS).mix_in, [fresh(rng, rt.array) for _ in range(4)]
    refilled, fates = np.zeros(SIZE, np.uint32), []
    for _ in range(12):
        # With the devices held, jobs pile up and can be cancelled; without, they race the caller.
        held = rng.random() < 0.5 and alone
        with blocked(rt) if held else contextlib.nullcontext():
            for step in range(25):
                length = rng.choice([1, 32, SIZE, SIZE])
                y, x = (m[window(rng, length)] for m in rng.choices(pool, k=2))
                device = rng.choice([None, *rt.devices])
                refilled[:] = rng.getrandbits(32)
                action = rng.choices(
                    ["launch", "numpy", "set", "fill", "get", "call", "fail", "cancel"],
                    [8, 3, 4, 3, 3, 2, 0.5, 1],
                )[0]
                if action in ("set", "fill"):
                    y.real.set(refilled[:length]) if action == "set" else y.real.fill(refilled[0])
                    y.values[:], y.spoiled[:] = refilled[0], False
                elif action == "get" and not held:
                    check(y)
                elif action == "call":
                    fates.append((rt.submit(double, y.real, device=device), y.spoiled.any()))
                    y.values[:], y.spoiled[:] = y.values * 2, y.spoiled.any()
                elif action == "fail":
                    fates.append((rt.submit(fail, y.real, readonly=[x.real], device=device), True))
                    y.spoiled[:] = True
                elif action != "get":
                    if action == "numpy":
                        x = Model(refilled[:length], refilled[:length], np.zeros(1, bool))
                    job = mix_in((length,), None, y.real, x.real, step, device=device)
                    doomed = y.spoiled.any() or x.spoiled.any()
                    if action == "cancel" and job.cancel():
                        doomed = True
                    else:
                        fates.append((job, doomed))
                    y.values[:], y.spoiled[:] = y.values * 3 + x.values + step, doomed
    assert [job.exception(PATIENCE) is not None for job, _ in fates] == [fate for _, fate in fates]
    assert 0 < sum(fate for _, fate in fates) < len(fates)
    for model in pool:
        for start in range(0, SIZE, 8):
            check(model[start : start + 8])


def check(model):
    if model.spoiled.any():
        with pytest.raises(hetsched.DependencyError):
            model.real.get()
    else:
        assert np.array_equal(model.real.get(), model.values)


@pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")
def test_a_function_that_flushes_its_queue_is_waited_for(rt):
    def count(queue, y):
        text = """kernel void k(volatile global uint *y) {
            for (int i = 0; i < 9999; i++) y[get_global_id(0)]++;
        }"""
        cl.Program(queue.context, text).build().k(queue, y.shape, None, y.data)
        queue.flush()

    for device in rt.devices:
        rt.submit(count, y := rt.zeros(1024, np.uint32), device=device).result()
        assert (y.get() == 9999).all()

"""Placement over Dask, with a worker process on each device of the pair of devices.

A job repeats one kernel of `mixed.cl` until it takes 25 ms on its better device. Its data is
on both workers already, so this compares placement alone.
"""

import functools
import math
import os
from functools import partial

import numpy as np
import pyopencl as cl
from loopback import loopback_client

from benchmarks.common import PAIR, interleaved, report, scratch_home, timed
from benchmarks.library import mixed
from hetsched.cluster import Executor
from hetsched.core.bound import lp_bound
from hetsched.core.values import Device

JOBS = 100
LEAST_SECONDS = 0.025


@functools.cache
def prepared(context):
    program, kernels = cl.Program(context, mixed.SOURCE.read_text()).build(), []
    for case in mixed.make_cases(scales=(1.0,)):
        args = [
            cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=arg)
            if isinstance(arg, np.ndarray)
            else (np.int32 if isinstance(arg, int) else np.float32)(arg)
            for arg in (np.zeros_like(case.expected), *case.inputs)
        ]
        kernels.append((cl.Kernel(program, case.kernel), case, args))
        kernels[-1][0].set_args(*args)
    return kernels


def work(queue, which, repeats):
    kernel, case, _ = prepared(queue.context)[which]
    for _ in range(repeats):
        cl.enqueue_nd_range_kernel(queue, kernel, case.global_size, case.local_size)
    queue.finish()


def plain(which, repeats):
    """The same work, as a task that Dask places."""
    from distributed import get_worker

    runtime = get_worker().plugins["hetsched"].runtime
    return timed(lambda: runtime.submit(work, which, repeats, size=1, key="plain").result())


def nothing(_):
    pass


def placement(client, workers, executor):
    def solo(job, worker):
        return client.submit(plain, *job, workers=[worker], pure=False).result()

    kinds = [
        (i, math.ceil(LEAST_SECONDS / min(solo((i, 1), w) for w in workers * 3)))
        for i in range(len(mixed.MAKERS))
    ]
    jobs = [kinds[i % len(kinds)] for i in np.random.default_rng(0).permutation(JOBS)]
    devices = [Device(w, w, "cpu", frozenset([w]), w) for w in workers]

    def ours():
        for future in [executor.submit(work, *job, size=1, key=job) for job in jobs]:
            future.result()

    def bound():
        times = {job: {w: solo(job, w) for w in workers} for job in kinds}
        return lp_bound([times[job] for job in jobs], devices)

    for _ in range(3):
        ours()
    times = interleaved(
        {
            "ours": partial(timed, ours),
            "dask": lambda: timed(
                lambda: client.gather(client.map(plain, *zip(*jobs, strict=True), pure=False))
            ),
            "bound": bound,
        }
    )
    report(f"{JOBS} jobs: over the bound", times["ours"] / times["bound"])
    report(f"{JOBS} jobs: over Dask's own placement", times["ours"] / times["dask"])


def cost(client, executor):
    submitters = {
        "ours": partial(executor.submit, nothing),
        "dask": partial(client.submit, nothing, 0, pure=False),
    }
    gather = {"ours": lambda futures: [f.result() for f in futures], "dask": client.gather}
    for title, count, run in (
        ("waited for", 50, lambda side, n: [submitters[side]().result() for _ in range(n)]),
        ("streamed", 500, lambda side, n: gather[side]([submitters[side]() for _ in range(n)])),
    ):
        times = interleaved(
            {side: partial(timed, partial(run, side, count)) for side in submitters}
        )
        report(f"An empty job, {title}: over a plain Dask task", times["ours"] / times["dask"])


def main():
    with scratch_home() as home:
        os.environ["HETSCHED_HOME"] = home
        with loopback_client(PAIR.split(",")) as (client, workers), Executor(client) as executor:
            placement(client, workers, executor)
            cost(client, executor)


if __name__ == "__main__":
    from benchmarks.library import (
        cluster,
    )  # workers then import the functions by name, and keep their cache

    cluster.main()

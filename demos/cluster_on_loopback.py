"""Two Dask workers on this machine, with hetsched choosing between them."""

import dask
import numpy as np
import pyopencl.array as cl_array
from distributed import Client, LocalCluster

import hetsched

SOURCE = """kernel void saxpy(global float *y, global const float *x, float a) {
    y[get_global_id(0)] += a * x[get_global_id(0)];
}"""


def total(queue, values):
    return float(cl_array.sum(cl_array.to_device(queue, values)).get())


if __name__ == "__main__":
    # Dask's defaults would serve its dashboard on every interface.
    dask.config.set({"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []})
    dask.config.set({"distributed.diagnostics.nvml": False})
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        protocol="tcp://",
        scheduler_port=0,
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    )
    with cluster, Client(cluster) as client, hetsched.cluster.Executor(client) as executor:
        n, saxpy = 1 << 16, executor.program(SOURCE).saxpy
        x = client.scatter(np.ones(n, np.float32))
        arrays = [saxpy((n,), None, np.zeros(n, np.float32), x, a) for a in range(6)]
        sums = [executor.submit(total, array) for array in arrays]  # used where they lie
        for a, job in enumerate(sums):
            assert job.result() == a * n
            print(f"{job.result():8.0f} from {job.device_id} on {job.worker}")

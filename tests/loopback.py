"""A Dask cluster of worker processes that binds and connects to loopback alone."""

import contextlib
import os

import dask
from distributed import Client, LocalCluster

_QUIET = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.diagnostics.nvml": False,
}


@contextlib.contextmanager
def loopback_client(selections, threads=1, tls=False):
    """One worker for each selection of devices. Gives the client and their addresses."""
    with (
        dask.config.set(_QUIET),
        LocalCluster(
            n_workers=len(selections),
            threads_per_worker=threads,
            processes=True,
            host="127.0.0.1",
            protocol="tls://" if tls else "tcp://",
            security=tls or None,
            scheduler_port=0,
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=100,
        ) as cluster,
        Client(cluster) as client,
    ):
        addresses = sorted(client.nthreads())
        for address, selection in zip(addresses, selections, strict=True):
            client.run(_select, selection, workers=[address])
        yield client, addresses


def _select(selection):
    os.environ["HETSCHED_DEVICES"] = selection

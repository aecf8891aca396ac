"""Placement over a Dask cluster. Dask keeps the transport, the membership and the security."""

from hetsched.cluster.executor import Executor
from hetsched.cluster.jobs import ClusterFuture

__all__ = ["ClusterFuture", "Executor"]

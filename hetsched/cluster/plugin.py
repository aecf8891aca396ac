"""What is installed on each worker.

These are made inside functions, so that they travel by value: a worker with another hetsched,
or none, can still load them and say so.
"""

from collections.abc import Callable
from typing import Any

from hetsched.cluster.remote import PLUGIN


def make_plugin() -> Any:
    from distributed import WorkerPlugin

    class Holder(WorkerPlugin):  # type: ignore[misc]
        """Holds the worker's `Runtime`, which is opened at the first greeting."""

        name = PLUGIN
        idempotent = True
        runtime: Any = None

        def setup(self, worker: Any) -> None:
            import threading

            self.lock = threading.Lock()

        async def teardown(self, worker: Any) -> None:
            import asyncio

            if self.runtime is not None:
                await asyncio.to_thread(self.runtime._close)

    return Holder()


def make_greeting() -> Callable[..., Any]:
    async def greet(version: str, dask_worker: Any) -> Any:
        """The worker's description, or why it cannot be used."""
        import asyncio
        import importlib

        def look() -> Any:
            try:
                if (own := importlib.import_module("hetsched").__version__) != version:
                    return f"it has hetsched {own}, and the client has {version}"
                return importlib.import_module("hetsched.cluster.remote").describe(dask_worker)
            except Exception as error:
                return f"{type(error).__name__}: {error}"

        return await asyncio.to_thread(look)

    return greet

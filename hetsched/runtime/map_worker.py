"""The process in which `Runtime.map(processes=True)` runs a function. It sees one device."""

import os
import pickle
import traceback
from collections.abc import Callable, Sequence

_function: list[Callable[..., object]] = []


def _failure(error: Exception) -> bytes:
    import cloudpickle

    text = "".join(traceback.format_exception(error))
    error.add_note(f"In the worker process:\n{text}")
    try:
        pickle.loads(data := cloudpickle.dumps((False, error)))
    except Exception:
        return pickle.dumps((False, RuntimeError(text)))
    return bytes(data)


def run(code: bytes | None, args: bytes | None, cores: Sequence[int]) -> bytes:
    """Whether it worked, and its result or its error. Without `code`, the last function runs."""
    if cores:
        os.sched_setaffinity(0, cores)  # before a driver starts its threads

    import cloudpickle

    from hetsched.opencl.values import only_device

    try:
        _, queue = only_device()
        if code is not None:
            _function[:] = [pickle.loads(code)]
        result = None if args is None else _function[0](queue, *pickle.loads(args))
        queue.finish()
        return bytes(cloudpickle.dumps((True, result)))
    except Exception as error:
        return _failure(error)

"""The process in which `Runtime.map(processes=True)` runs a function. It sees one device."""

import contextlib
import os
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection

import cloudpickle


def _failure(error: Exception) -> bytes:
    text = "".join(traceback.format_exception(error))
    error.add_note(f"In the worker process:\n{text}")
    try:
        pickle.loads(data := cloudpickle.dumps((False, error)))
    except Exception:
        return pickle.dumps((False, RuntimeError(text)))
    return bytes(data)


def serve(parent: Connection) -> None:
    sys.path[:], cores = parent.recv()
    if cores:
        os.sched_setaffinity(0, cores)  # before a driver starts its threads

    from hetsched.opencl.values import only_device

    while True:
        code, args = parent.recv()
        try:
            _, queue = only_device()
            if code is not None:
                function = pickle.loads(code)
            result = None if args is None else function(queue, *pickle.loads(args))
            queue.finish()
            answer = cloudpickle.dumps((True, result))
        except Exception as error:
            answer = _failure(error)
        parent.send_bytes(answer)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))

import os
import threading

import numpy as np
import pyopencl.array
import pytest
from support import blocked

import hetsched


def test_map_gives_results_in_order_and_stops_at_a_failure(rt):
    assert rt.map(lambda queue, a, b: a * b, range(9), iter(range(9))) == [n * n for n in range(9)]
    assert rt.map(lambda queue, a: a, []) == []
    with pytest.raises(ZeroDivisionError):
        rt.map(lambda queue, n: 1 // n, [0, 0, *range(50)])
    rt.wait()


def test_map_in_processes_shows_each_one_device_and_survives_their_faults(open_runtime):
    rt, scale = open_runtime(), 3

    def work(queue, values):
        import pyopencl as cl

        if values[0] < 0:
            os._exit(7) if values[0] == -2 else int("minus one")
        seen = [device.name for platform in cl.get_platforms() for device in platform.get_devices()]
        return os.getpid(), seen, (pyopencl.array.to_device(queue, values) * scale).get()

    for device in rt.devices:
        items = [np.ones(4, np.float32), rt.array(np.arange(4, dtype=np.float32))]
        (pid, seen, first), (again, _, second) = rt.map(work, items, processes=True, device=device)
        assert pid == again != os.getpid() and [name.strip() for name in seen] == [device.name]
        assert list(first) == [3] * 4 and list(second) == [0, 3, 6, 9]
    for bad, error, why in ((-1, ValueError, "minus one"), (-2, hetsched.DeviceError, "status 7")):
        with pytest.raises(error, match=why):
            rt.map(work, [np.array([bad])], processes=True, device=device)
    assert rt.map(work, items[:1], processes=True, device=device)[0][0] != pid
    with pytest.raises(hetsched.ArgumentError, match="cannot be sent"):
        rt.map(work, [threading.Lock()], processes=True, device=device)


def test_then_runs_after_its_job_without_blocking_and_follows_its_arrays(rt, prog):
    y, home = np.zeros(4, np.uint32), rt.devices[-1]
    with blocked(rt):
        made = rt.submit(lambda queue: pyopencl.array.zeros(queue, 4, np.float32), device=home)
        total = made.then(lambda queue, a, n: a + n, 2).then(lambda queue, a: a.get().sum())
        seen = prog.bump((4,), None, y).then(lambda queue, result: (result, y.sum()))
        assert "waiting" in repr(total) and "pending" in repr(rt)
    assert total.result() == 8 and total.device == home and seen.result() == (None, 4)
    assert made.then(lambda queue, a: a.get().size, device=rt.devices[0]).result() == 4
    assert f"done on {home.id}" in repr(total)


def test_then_fails_after_a_failed_or_cancelled_job(rt):
    with blocked(rt):
        failing, cancelled = rt.submit(lambda queue: 1 / 0), rt.submit(lambda queue: 1)
        followers = [job.then(lambda queue, result: result) for job in (failing, cancelled)]
        assert cancelled.cancel()
    for job, cause in zip(followers, ("ZeroDivisionError", "cancelled"), strict=True):
        with pytest.raises(hetsched.DependencyError, match=cause):
            job.result()
    assert "failed" in repr(failing) and "cancelled" in repr(cancelled)

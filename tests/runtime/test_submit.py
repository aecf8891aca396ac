import dataclasses

import numpy as np
import pyopencl.array as cla
import pytest
from support import blocked

import hetsched
from hetsched.history.summary import open_history

pytestmark = pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")


def test_library_code_mixes_with_launches(rt, prog):
    def normalise(queue, arrays, *, by):
        arrays["a"][0] /= by
        return float(cla.sum(arrays["a"][0]).get())

    a, b = rt.array(np.float32([2, 4, 6])), rt.array(np.float32([2, 2, 2]))
    prog.saxpy((3,), None, a, b, 1, device=rt.devices[0])
    total = rt.submit(normalise, {"a": [a]}, by=b, device=rt.devices[1])
    prog.saxpy((3,), None, a, b, 1, device=rt.devices[0])
    assert total.result() == 9 and a.get().tolist() == [4, 5, 6]


def test_numpy_arguments_are_ordered_and_readonly_ones_are_snapshotted(rt, prog):
    y, x = np.zeros(4, np.uint32), np.ones(4, np.uint32)
    with blocked(rt):
        prog.bump((4,), None, y)
        rt.submit(lambda queue, y, x: np.add(y, x, out=y), y, x, readonly=[x])
        x[:] = 50
        prog.bump((4,), None, y)
    rt.wait()
    assert y.tolist() == [3] * 4


def test_size_and_the_functions_code_key_the_history(open_runtime):
    with open_runtime() as rt:
        for size in (10, 20):
            rt.submit(lambda queue: 1, size=size, device=rt.devices[0])
        rt.submit(lambda queue: 2, size=10, device=rt.devices[0])
    works = [shape.work for shape in open_history().shapes()]
    assert sorted(work.items for work in works) == [10, 10, 20]
    assert len({work.kernel for work in works}) == 2


def test_a_cpu_runs_the_python_alternative(rt, prog):
    a = rt.zeros(4, np.uint32)
    prog.bump((4,), None, a)
    job = rt.submit(
        lambda queue, a: "opencl", a, cpu=lambda a: np.add(a, 5, out=a).tolist(), device="cpu"
    )
    prog.bump((4,), None, a)
    assert job.result() == [6] * 4 and a.get().tolist() == [7] * 4


def test_without_a_cpu_runtime_the_alternative_runs_on_the_host(drivers, open_runtime, monkeypatch):
    for driver in drivers:
        gpu = dataclasses.replace(
            driver.device, kind="gpu", resources=frozenset([driver.device.id])
        )
        monkeypatch.setattr(driver, "device", gpu)
    rt = open_runtime()
    with blocked(rt):
        job = rt.submit(lambda queue: "opencl", cpu=lambda: "python")
        assert job.result() == "python" and job.device.id == "python-cpu"


def test_nested_work_runs_at_once_on_the_same_device(rt, prog):
    a, y = rt.zeros(4, np.uint32), np.zeros(4, np.uint32)

    def outer(queue, handed, y):
        handed += 1
        job = prog.bump((4,), None, a)
        inner = rt.submit(lambda q, again: q == queue and int(again.get()[0]), a)
        assert job.done() and inner.done()
        a.set(a.get() * 10)
        handed += 1
        scratch = rt.zeros(4, np.uint32)
        prog.mix_in((4,), None, scratch, a, 0)
        prog.copy((4,), None, y, scratch)
        rt.wait()
        return job.device, inner.result()

    job = rt.submit(outer, a, y, device=rt.devices[1])
    prog.bump((4,), None, a)
    prog.bump((4,), None, y)
    assert job.result() == (rt.devices[1], 2)
    rt.wait()
    assert a.get()[0] == y[0] == 22


def test_what_would_deadlock_inside_a_function_is_an_error(rt, prog):
    first, second = rt.devices
    a = rt.zeros(4, np.uint32)
    with blocked(rt, a, devices=[second]):
        pending = prog.bump((4,), None, a)
        for misuse, message in (
            (
                lambda queue: prog.bump((4,), None, np.zeros(4, np.uint32), device=second),
                "runs on its device",
            ),
            (lambda queue: a.get(), "Pass the array to submit"),
            (lambda queue: pending.result(), "deadlock"),
            (lambda queue: rt.close(), "cannot close"),
        ):
            with pytest.raises(hetsched.UsageError, match=message):
                rt.submit(misuse, device=first).result()
    assert a.get()[0] == 1


def test_the_alternative_may_write_a_slice_of_an_array_that_is_on_a_device(rt, prog):
    a = rt.zeros(4, np.uint32)
    prog.bump((4,), None, a)
    rt.submit(lambda queue, part: None, a[1:3], cpu=lambda part: part.fill(7), device="cpu")
    assert a.get().tolist() == [1, 7, 7, 1]


def test_a_pyopencl_array_is_used_where_it_lives_or_is_moved(rt):
    import pyopencl.array

    def add(queue, arrays):
        for array in arrays:
            assert array.context == queue.context
            array += 1

    def make(queue):
        return pyopencl.array.zeros(queue, 6, np.int32)

    first, second = rt.devices
    x, y = (rt.submit(make, device=device).result() for device in rt.devices)
    assert {rt.submit(add, [y]).result() or 0 for _ in range(3)} == {0}
    jobs = [rt.submit(add, [x[2:], y], device=d) for d in (second, first, second)]
    jobs += [rt.submit(add, [x]) for _ in range(3)]
    rt.wait()
    assert [job.device for job in jobs] == [second, first, second, first, first, first]
    assert (x.get().tolist(), y.get().tolist()) == ([3, 3, 6, 6, 6, 6], [6] * 6)
    with pytest.raises(hetsched.ArgumentError, match="cannot move"):
        rt.submit(lambda queue, other: None, x.queue, device=second)

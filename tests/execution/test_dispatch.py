import concurrent.futures
import logging
import subprocess
import threading
import time
from datetime import timedelta

import numpy as np
import pyopencl as cl
import pytest
from support import KERNELS, PATIENCE, blocked, python_command

import hetsched
from benchmarks.library.mixed import make_cases
from benchmarks.library.mixed_batch import run_batch
from hetsched.history.summary import open_history
from hetsched.opencl import driver


def zeros(n=4):
    return np.zeros(n, np.uint32)


def test_a_launch_gives_the_result_and_explains_itself(rt, prog, caplog):
    x, y = np.arange(100, dtype=np.float32), np.ones(100, np.float32)
    with caplog.at_level(logging.DEBUG, "hetsched"):
        job = prog.saxpy((100,), None, y, x, 2)
        assert isinstance(job, concurrent.futures.Future) and job.result() is None
    assert np.array_equal(y, 1 + 2 * x)
    assert job.device in rt.devices and job.seconds > 0 and job.predicted_seconds > 0
    assert job.reason.startswith(job.device.id) and "saxpy, starts on" in caplog.text


def test_every_demo_kernel_matches_numpy_on_each_device(rt):
    cases = make_cases(scales=(0.02,))
    for device, own in zip(rt.devices, rt._drivers, strict=True):
        fitting = [case for case in cases if np.prod(case.local_size or 1) <= own.max_group]
        assert fitting == cases or device.vendor == "rusticl"
        outcome = run_batch(rt, fitting, device.id)
        assert not outcome.wrong and {job.device for job in outcome.jobs} == {device}


def test_independent_jobs_run_side_by_side(rt):
    meeting = threading.Barrier(2)
    jobs = [rt.submit(lambda queue: meeting.wait(PATIENCE)) for _ in range(2)]
    assert {job.result() for job in jobs} == {0, 1}


def test_priority(rt):
    order, first = [], rt.devices[0]
    with blocked(rt):
        for priority in (0, -1, 5, 1):
            rt.submit(lambda queue, p=priority: order.append(p), device=first, priority=priority)
    rt.wait()
    assert order == [5, 1, 0, -1]


def test_repeated_launches_try_the_other_device_and_settle_on_the_faster(rt):
    slow_context = rt.submit(lambda queue: queue.context, device=rt.devices[0]).result()

    def work(queue):
        threading.Event().wait(0.04 if queue.context == slow_context else 0.004)

    # A pause during the first trial puts off the second by four times its length.
    used = []
    while used[-8:] != [rt.devices[1]] * 8:
        assert len(used) < 200
        (job := rt.submit(work)).result()
        used.append(job.device)


def test_a_managed_array_moves_only_when_another_device_needs_it(open_runtime):
    rt = open_runtime(zero_copy=False)
    bump, (first, second) = rt.program(KERNELS).bump, rt.devices
    a = rt.zeros(1 << 20, np.uint32)
    jobs = [bump(a.shape, None, a, device=d) for d in (first, first, second, second)]
    assert (a.get() == 4).all()
    is_timed = bool(rt._drivers[0].timer_scale)
    assert [job.transfer_seconds > 0 for job in jobs] == [is_timed, False, True, False]
    before = bump.predict(a.shape, None, a)
    a.fill(0)
    after = bump.predict(a.shape, None, a)
    assert before.keys() == {first.id, second.id}
    assert before[second.id].seconds < after[second.id].seconds


def test_only_what_the_kernel_may_write_is_copied_back(open_runtime, monkeypatch):
    rt, sizes = open_runtime(zero_copy=False), []
    download = driver.Driver.start_download
    monkeypatch.setattr(
        driver.Driver,
        "start_download",
        lambda s, host, *r: (sizes.append(host.nbytes), download(s, host, *r))[1],
    )
    rt.program(KERNELS).copy((4,), None, zeros(4), zeros(100)).result()
    assert sizes == [16]
    cheat = rt.program("kernel void k(global const uint *a) { ((global uint *)a)[0] = 7; }").k
    cheat((1,), None, y := zeros()).result()
    assert y[0] == 7


def test_a_build_does_not_hold_up_a_device_that_is_ready(rt, drivers, monkeypatch):
    gate, build = threading.Event(), drivers[0].build
    monkeypatch.setattr(drivers[0], "build", lambda *args: gate.wait(PATIENCE) and build(*args))
    job = rt.program(KERNELS).bump((4,), None, zeros())
    job.result(PATIENCE / 2)
    gate.set()
    assert job.device == rt.devices[1]


def test_builds_are_lazy_and_a_cached_binary_still_converts_scalars(
    open_runtime, drivers, monkeypatch
):
    builds, build = [], drivers[0].build
    monkeypatch.setattr(drivers[0], "build", lambda *args: (builds.append(1), build(*args))[1])
    for done in range(2):
        rt = open_runtime()
        saxpy = rt.program(KERNELS).saxpy
        assert len(builds) == done
        y = np.ones(4, np.float32)
        for _ in range(2):
            rt.program(KERNELS).saxpy((4,), None, y, y, np.int32(1), device=rt.devices[0]).result()
        assert y[0] == 4 and len(builds) == done + 1 and saxpy is rt.program(KERNELS).saxpy


def test_eight_processes_build_into_one_empty_cache(home, tmp_path, monkeypatch):
    (home / "builds").unlink()
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path / "pocl"))
    script = """
        import threading, numpy as np, hetsched
        rt, y = hetsched.Runtime(), np.zeros(1, np.int32)
        for device in rt.devices:
            rt.program("kernel void k(global int *y) { y[0]++; }").k((1,), None, y, device=device)
        closer = threading.Thread(target=rt.close)
        closer.start()
        closer.join()
        assert y[0] == len(rt.devices)
    """
    children = [subprocess.Popen(python_command(script)) for _ in range(8)]
    assert [child.wait() for child in children] == [0] * 8


def test_includes_and_options_reach_the_compiler(rt, tmp_path):
    folder = tmp_path / "my headers"
    folder.mkdir()
    (folder / "value.h").write_text("#define VALUE (BASE + 1)\n")
    source = '#include "value.h"\nkernel void k(global T *y) { y[0] = VALUE; }'
    kernel = rt.program(source, ["-I", str(folder), "-D BASE=6 -D'T=unsigned int'"]).k
    (folder / "value.h").unlink()
    for device in rt.devices:
        kernel((1,), None, y := zeros(), device=device).result()
        assert y[0] == 7


def test_a_compile_error_has_the_log_and_line(rt):
    with pytest.raises(hetsched.BuildError, match=r"<source>:3.*undeclared identifier 'oops'"):
        rt.program("kernel void k(global int *a) {\n\n  a[0] = oops;\n}")
    with pytest.raises(hetsched.HetschedError, match="It has: saxpy"):
        rt.program(KERNELS).sxapy  # noqa: B018


def test_a_device_whose_build_fails_is_left_out(rt, drivers, monkeypatch):
    def refuse(*args):
        raise hetsched.BuildError("line 1: not here")

    monkeypatch.setattr(drivers[0], "build", refuse)
    bump = rt.program(KERNELS).bump
    with pytest.raises(hetsched.BuildError, match="not here"):
        bump((4,), None, zeros(), device=rt.devices[0]).result()
    job = bump((4,), None, zeros())
    job.result()
    assert job.device == rt.devices[1] and "the build failed there" in job.reason


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"doubles": False}, "no double precision"),
        ({"max_group": 64}, "work-group limit of 64"),
        ({"max_buffer": 8 * 256 - 1}, "2,047 per buffer"),
        ({"memory": 4000}, "4,096 bytes together"),
        ({"local_memory": 8}, "local memory"),
    ],
)
def test_a_device_that_cannot_run_a_job_is_left_out_with_the_reason(
    limit, open_runtime, facts, reason
):
    limit(**{"doubles": True} | facts)
    rt = open_runtime()
    kernel = rt.program(
        "kernel void k(global double *y, global double *x, local int *t) { y[0] = x[0]; }"
    ).k
    args = ((256,), (256,), np.zeros(256), np.ones(256), cl.LocalMemory(16))
    with pytest.raises(hetsched.DeviceError, match=reason):
        kernel(*args, device=rt.devices[0])
    job = kernel(*args)
    job.result()
    assert job.device == rt.devices[1] and reason in job.reason and args[2][0] == 1
    rt.program(KERNELS).bump((4,), None, zeros(), device=rt.devices[0]).result()


def test_a_required_work_group_size_is_used_or_named(rt):
    source = (
        "__attribute__((reqd_work_group_size(4, 1, 1))) kernel void k(global uint *y) "
        "{ y[0] = get_local_size(0); }"
    )
    kernel = rt.program(source).k
    kernel((8,), None, y := zeros()).result()
    assert y[0] == 4
    with pytest.raises(hetsched.DeviceError, match="requires the local size"):
        kernel((8,), (8,), y).result()


@pytest.mark.parametrize("nanoseconds", [0, -5, 2**63])
def test_impossible_timestamps_stay_out_of_the_history(open_runtime, monkeypatch, nanoseconds):
    monkeypatch.setattr(driver.Driver, "duration", lambda _, event: nanoseconds * 1e-9)
    with open_runtime() as rt:
        job = rt.program(KERNELS).bump((4,), None, zeros(), device=rt.devices[1])
    assert 0 < job.seconds < PATIENCE
    assert rt._engine.broker.predictor.rejected == 1
    assert [shape.recent for shape in open_history().shapes()] == [[]]


def test_compilation_at_launch_is_not_run_time(open_runtime, drivers, monkeypatch):
    timed = next(own for own in drivers if own.timer_scale)
    launch = timed.launch
    monkeypatch.setattr(
        timed, "launch", lambda *args: (threading.Event().wait(0.3), launch(*args))[1]
    )
    rt = open_runtime()
    bump, a = rt.program(KERNELS).bump, rt.zeros(70_000, np.uint32)
    for size, local, offset in (
        ((64,), (8,), None),
        ((64,), (16,), (4,)),
        ((70_000,), (16,), None),
    ):
        job = bump(size, local, a, global_offset=offset, device=timed.device)
        job.result()
        assert job.kernel_seconds < 0.3 <= job.build_seconds


def test_pinned_keeps_a_block_on_one_device(rt, prog):
    with blocked(rt), rt.pinned():
        jobs = [prog.bump((4,), None, zeros()) for _ in range(30)]
        jobs.append(rt.submit(lambda queue: None))
    rt.wait()
    assert len({job.device for job in jobs}) == 1
    with rt.pinned(rt.devices[0]), pytest.raises(hetsched.UsageError, match="pinned"):
        prog.bump((4,), None, zeros(), device=rt.devices[1])


def test_a_launch_with_a_deadline_overtakes_those_without(rt, prog):
    first = rt.devices[0]
    prog.bump((4,), None, zeros(), device=first).result()
    with blocked(rt):
        jobs = [
            prog.bump((4,), None, zeros(), device=first, deadline=due)
            for due in (None, 7200, timedelta(hours=1))
        ]
    rt.wait()
    assert sorted(jobs, key=lambda job: job.started) == jobs[::-1]
    with pytest.raises(hetsched.ArgumentError, match="seconds from now"):
        prog.bump((4,), None, zeros(), deadline=time.time())


def test_keys_keep_inputs_apart(rt, prog):
    y, first = rt.zeros(2, np.uint32), rt.devices[0]
    # Mesa's llvmpipe ends every loop after 65,535 rounds, so the length comes from many work-items.
    inputs, size = {"short": np.uint32([1]), "long": np.uint32([60_000])}, (4096,)
    prog.spin(size, None, y, inputs["short"], key="compiling", device=first).result()
    for key in [*inputs] * 2:
        prog.spin(size, None, y, inputs[key], key=key, device=first).result()
    short, long = (prog.spin.predict(size, None, y, inputs[k], key=k)[first.id] for k in inputs)
    assert short.seconds < long.seconds and short.basis == long.basis == "history"


def test_verify_passes_equal_results_and_catches_a_difference(open_runtime):
    rt = open_runtime(verify=True)
    a, y = rt.zeros(4, np.uint32), zeros()
    for device in (*rt.devices, None):
        rt.program(KERNELS).mix_in((4,), None, a, a, 1, device=device)
        rt.program(KERNELS).bump((4,), None, y, device=device)
    assert a.get()[0] == 21
    rt.wait()
    assert y[0] == 3
    assumes = rt.program(
        "kernel void k(global uint *y) { y[get_global_id(0)] = get_local_size(0); }"
    ).k
    job = assumes((4,), lambda device: (2,) if device == rt.devices[0] else (4,), y)
    with pytest.raises(hetsched.VerificationError, match="'y' differs in 4 of 4"):
        job.result()


def test_verify_ignores_padding_and_what_was_never_written(open_runtime):
    rt = open_runtime(verify=True, zero_copy=False)
    kernel = rt.program("kernel void k(global float3 *v) { v[get_global_id(0)] = (float3)(1); }").k
    out = rt.empty((4096, 4), np.float32)
    kernel((8,), None, out).result()
    assert out.get()[7, 2] == 1

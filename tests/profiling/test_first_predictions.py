import numpy as np
import pytest
from support import KERNELS, PATIENCE

import hetsched
from benchmarks.library.mixed import SOURCE, make_cases
from benchmarks.library.mixed_batch import compile_everywhere
from hetsched.kernel import counting
from hetsched.profiling import analyst, learning


def spin(rt, rounds):
    return (1,), None, rt.zeros(2, np.uint32), np.array([rounds], np.uint32)


def test_a_kernel_that_never_ran_is_predicted_from_its_source_and_data(open_runtime):
    rt = open_runtime()
    kernel = rt.program(KERNELS).spin
    short, long = (kernel.predict(*spin(rt, n), key=n) for n in (10**4, 10**8))
    for id, prediction in long.items():
        assert "analytic" in prediction.basis
        assert prediction.low > 10 * short[id].high


def test_a_launch_that_history_can_predict_is_not_counted(open_runtime, monkeypatch):
    rt = open_runtime()
    job = rt.program(KERNELS).spin(*spin(rt, 1000), device=rt.devices[0])
    job.result()
    assert "analytic" in job.reason
    rt.close()
    counted = []
    monkeypatch.setattr(counting, "count_launch", counted.append)
    rt = open_runtime()
    here, there = rt.program(KERNELS).spin.predict(*spin(rt, 1000)).values()
    assert here.basis == "history" and "model" in there.basis
    assert not counted


def test_a_launch_runs_when_the_analysis_gives_up(open_runtime):
    rt = open_runtime()
    kernel = rt.program(
        "kernel void k(global int *a) { if (a[0] == 123456789) for (;;); a[0] = 7; }"
    ).k
    pending = rt.empty(1, np.int32)
    job = kernel(1024, None, pending)
    job.result()
    assert pending.get()[0] == 7 and "no history" in job.reason


def test_a_finished_job_can_be_explained(open_runtime):
    rt = open_runtime()
    y, x = rt.zeros(64, np.float32), rt.zeros(64, np.float32)
    jobs = [rt.program(KERNELS).saxpy(64, None, y, x, 2.0) for _ in range(50)]
    for job in (jobs[0], jobs[-1]):
        result = hetsched.explain(job)
        assert (result.device, result.measured_seconds) == (job.device.id, job.kernel_seconds)
        assert result.flops == 128
    assert hetsched.explain(jobs[0], device="h100").occupancy
    with pytest.raises(hetsched.UsageError, match="not a kernel launch"):
        hetsched.explain(rt.submit(lambda queue: None))


def test_the_history_trains_a_correction_for_later_processes(open_runtime, home, monkeypatch):
    monkeypatch.setattr(learning, "WORTH_WAITING_AFTER", 0)
    monkeypatch.setattr(analyst, "CLOSING_SECONDS", PATIENCE)
    rt = open_runtime()
    compile_everywhere(rt, make_cases((0.05,))[:5])
    rt.close()
    assert len(list(home.glob("profiles/*.json"))) == 2
    rt = open_runtime()
    predictions = rt.program(KERNELS).spin.predict(*spin(rt, 10))
    assert all("corrected" in prediction.basis for prediction in predictions.values())


@pytest.mark.parametrize("case", make_cases((0.05,)), ids=lambda case: case.kernel)
def test_a_kernel_changes_only_the_arguments_that_it_is_said_to_write(open_runtime, case):
    import pyopencl as cl
    import pyopencl.array

    rt, info = open_runtime(), hetsched.analyze(SOURCE)[case.kernel]
    given = [np.zeros_like(case.expected), *case.inputs]

    def run(queue):
        buffers = [cl.array.to_device(queue, a) if isinstance(a, np.ndarray) else a for a in given]
        kernel = cl.Kernel(cl.Program(queue.context, SOURCE.read_text()).build(), case.kernel)
        values = [
            b.data if isinstance(b, cl.array.Array) else np.dtype(f"{p.type.kind}4").type(b)
            for b, p in zip(buffers, info.params, strict=True)
        ]
        kernel(queue, case.global_size, case.local_size, *values)
        triples = zip(info.params, given, buffers, strict=True)
        return {p.name for p, a, b in triples if p.is_memory and not np.array_equal(a, b.get())}

    assert rt.submit(run, device=rt.devices[-1]).result() == info.writes

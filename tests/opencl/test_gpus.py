"""What a discrete GPU does and a CPU runtime does not, on simulated ones."""

import gc
import itertools
import json
import os
import sys
import warnings

import numpy as np
import pytest
from daemon_support import Daemon, until
from fake_gpu import with_fake_gpus
from support import KERNELS, PATIENCE, cli, python

import hetsched
from hetsched.home import host_folder

FIRST, SECOND = "fake-simulated-gpu", "fake-simulated-gpu-2"
SEES = """
import ctypes, pyopencl as cl
(device,) = [d for p in cl.get_platforms() for d in p.get_devices()]
uuid, handle = ctypes.create_string_buffer(16), ctypes.c_void_p(device.int_ptr)
ctypes.CDLL(cl._cl.__file__).clGetDeviceInfo(handle, 0x106A, ctypes.c_size_t(16), uuid, None)
print(uuid.raw[0] - 1)
"""
"""Prints the number of the one card that it can see."""


def two_launches(rt):
    prog, y = rt.program(KERNELS), np.ones(64, np.uint32)
    a = rt.array(np.full(64, 2, np.uint32))
    prog.mix_in((64,), None, a, y, 1)
    prog.mix_in((64,), None, y, a, 1).result(PATIENCE)
    return int(y[0]), int(a.get()[0])


@pytest.mark.parametrize("counter", ["call", "command"])
@with_fake_gpus(cards=2)
def test_each_driver_call_and_each_command_fails_in_turn(gpus, counter):
    cli("devices", "--devices", "fake")
    for card in gpus.cards:
        card.used = 0  # the process that tried them was killed, and never gave its memory back
    with hetsched.Runtime("fake") as rt:
        two_launches(rt)
    outcomes, count = [], f"{counter}s"
    for nth in itertools.count(1):
        setattr(gpus, f"fail_{counter}", last := getattr(gpus, count) + nth)
        with hetsched.Runtime("fake") as rt:
            try:
                assert two_launches(rt) == (12, 8)
                outcomes.append("right")
            except hetsched.HetschedError as error:
                assert "failed while" in str(error)
                outcomes.append("error")
            reached = getattr(gpus, count) >= last
            setattr(gpus, f"fail_{counter}", 0)
            assert two_launches(rt) == (12, 8)
        del rt
        # One of its threads may hold the last reference for a moment more.
        until(lambda: (gc.collect(), sum(card.used for card in gpus.cards))[1] == 0)
        if not reached:
            break
    assert len(outcomes) > 5 and outcomes[-1] == "right"
    # A call that is refused can be made again. A command that fails later may have done half.
    assert counter == "command" or outcomes.count("error") < outcomes.count("right")


@pytest.mark.parametrize("tested_before", [False, True])
@with_fake_gpus(cards=2)
def test_a_full_gpu_is_left_out_and_taken_back(gpus, tested_before):
    if tested_before:
        cli("devices", "--devices", "fake")
    gpus.cards[0].taken = gpus.cards[0].memory
    with pytest.warns(hetsched.HetschedWarning, match=f"{FIRST} is left out for now"):
        rt = hetsched.Runtime([FIRST, SECOND])
    bump, a = rt.program(KERNELS).bump, np.zeros(4, np.uint32)
    bump((4,), None, a).result(PATIENCE)
    assert [device.id for device in rt.devices] == [SECOND]
    gpus.cards[0].taken = 0
    until(lambda: not bump((4,), None, np.zeros_like(a), device=FIRST).exception(PATIENCE))
    assert len(rt.devices) == 2 and a[0] == 1


@with_fake_gpus(cards=2)
def test_a_device_that_keeps_failing_is_set_aside_until_it_works(gpus):
    rt = hetsched.Runtime("fake")
    bump, a = rt.program(KERNELS).bump, rt.zeros(4, np.uint32)
    gpus.cards[0].broken = True
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            with pytest.raises(hetsched.DeviceError, match="OUT_OF_RESOURCES"):
                bump((4,), None, np.zeros(4, np.uint32), device=FIRST).result()
        job = bump((4,), None, a)
        assert a.get()[0] == 1 and job.device.id == SECOND and "set aside" in job.reason
        until(lambda: any("takes no more jobs" in str(w.message) for w in caught))
    gpus.cards[0].broken = False
    until(lambda: not bump((4,), None, np.zeros(4, np.uint32), device=FIRST).exception(PATIENCE))


@with_fake_gpus(cards=2)
def test_a_device_that_fails_its_probe_is_reported(gpus):
    gpus.cards[0].wrong = True
    with pytest.warns(hetsched.HetschedWarning, match=f"{FIRST} is left out: .* wrong answer"):
        assert [device.id for device in hetsched.Runtime("fake").devices] == [SECOND]


@with_fake_gpus(cards=2)
def test_the_demo_goes_on_without_a_kernel_that_one_device_cannot_run(gpus):
    gpus.cards[0].rejected = b"search"
    result = cli("demo", "--jobs", 2, "--devices", "fake", "--json")
    assert json.loads(result.stdout)["correct"] and f"bfs is kept off {FIRST}" in result.stderr
    assert json.loads(result.stdout)["script"]["seconds"] > 0


@with_fake_gpus(cards=2, memory=1 << 24)
def test_oversized_launches_do_not_retire_a_device(gpus):
    gpus.cards[0].taken = 1 << 23
    with hetsched.Runtime("fake") as rt:
        bump = rt.program(KERNELS).bump
        for _ in range(4):
            with pytest.raises(hetsched.DeviceError, match="ALLOCATION_FAILURE"):
                bump((4,), None, np.zeros(3 << 20, np.uint32), device=FIRST).result()
        bump((4,), None, a := np.zeros(4, np.uint32), device=FIRST).result()
    assert a[0] == 1


@with_fake_gpus(memory=1 << 24)
def test_memory_that_a_driver_frees_late_is_waited_for(gpus):
    gpus.cards[0].free_seconds = 0.05
    with hetsched.Runtime("fake") as rt:
        bump, arrays = rt.program(KERNELS).bump, [rt.zeros(5 << 19, np.uint32) for _ in range(2)]
        for a in arrays * 2:
            bump((4,), None, a).result()
        assert [a.get()[0] for a in arrays] == [2, 2]


@with_fake_gpus(memory=1 << 24)
def test_a_functions_own_buffers_evict_idle_arrays(gpus):
    def allocate(queue):
        import pyopencl as cl

        return cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 12 << 20).size

    with hetsched.Runtime("fake") as rt:
        bump, arrays = rt.program(KERNELS).bump, [rt.zeros(1 << 20, np.uint32) for _ in range(3)]
        for leased in (False, True):
            for a in arrays:
                bump((4,), None, a).result()
            assert gpus.cards[0].used >= 12 << 20
            if leased:
                with hetsched.lease("allocate") as queue:
                    assert allocate(queue) == 12 << 20
            else:
                assert rt.submit(allocate).result() == 12 << 20
        assert [a.get()[0] for a in arrays] == [2, 2, 2]


@pytest.mark.parametrize("rate", [0, 3 / 125])
@with_fake_gpus(launch_seconds=0.02)
def test_a_dead_or_wrongly_scaled_timer_is_not_believed(gpus, rate):
    gpus.cards[0].clock_rate = rate
    with hetsched.Runtime("fake") as rt:
        bump, a = rt.program(KERNELS).bump, rt.zeros(4, np.uint32)
        for _ in range(6):
            bump((4,), None, a).result()
        prediction = bump.predict((4,), None, a)[FIRST]
    assert prediction.basis == "history" and 0.01 < prediction.seconds < 0.2


@with_fake_gpus(cards=2)
def test_twin_cards_stay_apart_whichever_of_them_a_process_sees(gpus):
    gpus.platform_name = b"NVIDIA CUDA"
    daemon = Daemon(host_folder(), "gpu").start()
    try:
        first, second = (device["id"] for device in daemon.status()["devices"])
        run = ["run", "--devices", second, "--", sys.executable, "-c", SEES]
        assert cli(*run, env={"CUDA_VISIBLE_DEVICES": "1,0"}).stdout == "1\n"
        only_second = {"CUDA_VISIBLE_DEVICES": "1"}
        assert cli(run[0], *run[3:], env=only_second).stdout == "1\n"
        holds = """
            import hetsched, hetsched.daemon.control as control, hetsched.broker.address as address
            with hetsched.lease("held"):
                status = control.status(address.Address(hetsched.home.host_folder()))
                print(*[device["id"] for device in status["devices"] if device["job"]])
        """
        with hetsched.Runtime(first), hetsched.lease("first"):
            env = {**only_second, "HETSCHED_GRANT": ""}
            assert python(holds, env=env).stdout == f"{first} {second}\n"
    finally:
        daemon.stop()


@with_fake_gpus(cards=2)
def test_two_platforms_of_one_name_are_told_apart(gpus):
    gpus.cards[1].platform = 1
    os.environ["HETSCHED_DEVICES"] = "gpu"
    try:
        for number, id in enumerate((FIRST, SECOND)):
            command = [sys.executable, "-c", SEES]
            assert cli("run", "--devices", id, "--", *command).stdout == f"{number}\n"
    finally:
        cli("daemon", "stop")
    gpus.cards[0].anonymous = gpus.cards[1].anonymous = True
    listed = json.loads(cli("devices", "--json").stdout)["devices"]
    assert listed[0]["shares_hardware_with"] == [SECOND]  # it may be one card, registered twice


@with_fake_gpus(cards=4)
def test_the_doctor_names_each_fault_and_its_fix(gpus):
    _, full, wrong, odd = gpus.cards
    full.taken, wrong.wrong, odd.clock_rate, odd.anonymous = full.memory, True, 0.1, True
    report = json.loads(cli("doctor", "--devices", "fake", "--json", status=1).stdout)
    faults = [[c for c in d["checks"] if c["status"] != "ok"] for d in report["devices"]]
    assert [[(c["name"], c["status"]) for c in own] for own in faults] == [
        [],
        [("context", "failed")],
        [("result", "failed")],
        [("timer", "warning"), ("identity", "warning")],
    ]
    assert all(check["fix"] for own in faults for check in own)
    assert "No check failed" in cli("doctor", "--devices", FIRST).stdout

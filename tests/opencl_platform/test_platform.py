import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from daemon_support import until
from platform_support import launches
from support import PATIENCE, cli, python, tool

import hetsched
from hetsched.commands import per_launch

RUN = "from hetsched.cli import main; main()"
SPIN = """kernel void spin(global uint *y, global const uint *x, uint rounds, uint seed) {
    uint h = y[get_global_id(0)] + x[0];
    for (uint i = 0; i < rounds; i++) h = (h ^ (h >> 15)) * 2246822519u + 1;
    y[get_global_id(0)] += 1 + (h == seed && h != h + 0);
}"""
PROGRAM = f"""
import sys, time, numpy as np, pyopencl as cl
context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context)
spin = cl.Program(context, {SPIN!r}).build("-w").spin
def zeros():
    return cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(64, np.uint32))
x, y = zeros(), zeros()
def launch(on=queue, y=y, rounds=100):
    return spin(on, (64,), None, y, x, np.uint32(rounds), np.uint32(0))
def total(y=y):
    cl.enqueue_copy(queue, values := np.empty(64, np.uint32), y)
    return int(values[0])
"""
EACH_LINE = PROGRAM + "for line in sys.stdin:\n    launch()\n    print(total(), flush=True)"


def on_platform(code, *options, env=None):
    return cli("run", "-v", "--per-launch", *options, "--", sys.executable, "-c", code, env=env)


def ask(process):
    process.stdin.write("\n")
    process.stdin.flush()
    return process.stdout.readline().strip()


def host_api(env, *command):
    script = Path(__file__).with_name("host_api.py")
    result = cli("run", "-v", "--per-launch", "--", *command, sys.executable, script, env=env)
    assert result.stdout.endswith("all passed\n")
    return launches(result)


@pytest.mark.parametrize("rotate", ["0", "1"], ids=["as placed", "moved at every launch"])
def test_the_host_interface(daemon, rotate):
    counts = host_api({"HETSCHED_PLATFORM_ROTATE": rotate})
    if rotate == "1":
        assert len(counts) == len(daemon.status()["devices"])
        assert max(counts.values()) - min(counts.values()) <= 1


def test_a_c_program_that_wants_a_gpu_sees_one_device(daemon, wants_gpu):
    ids = ", ".join(device["id"] for device in daemon.status()["devices"])
    result = cli("run", "-v", "--per-launch", "--pretend", "gpu", "--", wants_gpu, "hash", 9)
    assert result.stdout == f"platforms 1, devices 1, type 4, hetsched ({ids})\n"
    assert sum(launches(result).values()) == 1


def test_a_forked_child_can_release_what_it_inherited(daemon):
    code = """
import os
for _ in range(20):
    for _ in range(50): launch()
    if not (child := os.fork()):
        del x
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
print(total())"""
    assert on_platform(PROGRAM + code).stdout == "1000\n"


def test_its_times_are_filed_as_the_librarys_are(daemon, open_runtime):
    on_platform(PROGRAM + "for _ in range(40): launch()\nassert total() == 40")
    daemon.stop()
    (kernel,) = {
        k["digest"] for k in json.loads(cli("history", "list", "--json").stdout)["kernels"]
    }
    rt = open_runtime(daemon=False)
    y, x = rt.zeros(64, "u4"), rt.zeros(64, "u4")
    predictions = rt.program(SPIN, "-w").spin.predict((64,), None, y, x, 100, 7)
    assert "history" in {prediction.basis for prediction in predictions.values()}
    replayed = json.loads(cli("replay", "--run", "last", "--policy", "throughput", "--json").stdout)
    assert replayed["jobs"] == 40, kernel


def test_an_idle_program_holds_nothing_and_survives_the_daemon(daemon, spawn):
    process = spawn(RUN, "run", "--per-launch", sys.executable, "-c", EACH_LINE)
    assert ask(process) == "1"
    until(lambda: daemon.status()["finished_jobs"] == 1 and not daemon.running())
    daemon.stop(signal.SIGKILL)
    assert ask(process) == "2"
    daemon.start()
    until(lambda: ask(process) and daemon.status()["finished_jobs"])
    with daemon.paused():
        assert int(ask(process)) + 1 == int(ask(process))
    process.stdin.close()
    assert process.wait(PATIENCE) == 0 and "the daemon is gone" in process.stderr.read()


def test_a_busy_program_makes_way_and_its_lease_ends_when_it_is_killed(daemon, spawn, connect):
    device = daemon.status()["devices"][0]["id"]
    code = (
        PROGRAM
        + "import os; print(os.getpid(), flush=True)\nwhile True: launch(rounds=10_000).wait()"
    )
    process = spawn(RUN, "run", "--per-launch", "--devices", device, sys.executable, "-c", code)
    pid = int(process.stdout.readline())
    try:
        until(lambda: [job["name"] for job in daemon.running()] == ["spin"])
        (other := connect()).ask(1, device)
        assert other.read()["type"] == "grant"
        until(lambda: daemon.status()["waiting_jobs"] == 1)
        other.send("release", id=1)
        until(lambda: [job["name"] for job in daemon.running()] == ["spin"])
    finally:
        os.kill(pid, signal.SIGKILL)
    until(lambda: not daemon.running())


def test_independent_queues_spread_over_the_devices(daemon):
    code = (
        PROGRAM
        + """
queues = [(cl.CommandQueue(context), zeros()) for _ in range(4)]
counts, rounds = np.memmap(__import__("os").environ["HETSCHED_PLATFORM_COUNT"], "u8", shape=16), 0
while np.count_nonzero(counts) < context.devices[0].name.count(",") + 1:
    for own, z in queues * 25:
        launch(own, z, 100_000)
    for own, _ in queues:
        own.finish()
    rounds += 25
assert [total(z) for _, z in queues] == [rounds] * 4
"""
    )
    assert len(launches(on_platform(code))) == len(daemon.status()["devices"])


def test_a_program_that_builds_on_one_device_is_kept_to_it(daemon, drivers):
    only = "#ifndef POCL_DEVICE_ADDRESS_BITS\n#error\n#endif\n"
    if "pocl" not in {driver.device.vendor for driver in drivers}:
        tool("PoCL")
    code = (
        PROGRAM.replace("'kernel void", f"{only!r} 'kernel void")
        + "for _ in range(4): launch()\nassert total() == 4"
    )
    assert launches(on_platform(code, env={"HETSCHED_PLATFORM_ROTATE": "1"})) == {"pocl-cpu": 4}


def test_a_program_may_exit_with_work_waiting(daemon):
    on_platform(PROGRAM + "launch().wait()\nfor _ in range(10_000): launch(rounds=100_000)")


def test_env_puts_a_shell_on_the_platform_but_not_hetsched_itself(daemon):
    me = f"{shlex.quote(sys.executable)} -m hetsched"
    code = "import pyopencl as cl; print([p.name for p in cl.get_platforms()])"
    script = f"""env; echo; eval "$({me} env)"; eval "$({me} env)"
        {shlex.join([sys.executable, "-c", code])}; {me} devices --json; echo
        eval "$({me} env --undo)"; env"""
    before, during, after = subprocess.check_output(["sh", "-c", script], text=True).split("\n\n")
    platforms, _, listing = during.partition("\n")
    assert platforms == "['hetsched']" and sorted(before.split()) == sorted(after.split())
    assert {d["id"] for d in json.loads(listing)["devices"]} >= {
        d["id"] for d in daemon.status()["devices"]
    }


def test_env_offers_only_the_types_that_exist_unless_it_pretends(daemon, drivers):
    code = "import pyopencl as cl; print(len(cl.get_platforms()[0].get_devices(4)))"
    me, ask = shlex.quote(sys.executable), shlex.join([sys.executable, "-c", code])
    lines = (f'eval "$({me} -m hetsched env {own})"; {ask}' for own in ("", "--pretend gpu"))
    has_gpu = any(driver.device.kind == "gpu" for driver in drivers)
    assert subprocess.check_output(["sh", "-c", "; ".join(lines)]) == b"%d\n1\n" % has_gpu


def test_a_batch_runs_more_programs_than_there_are_devices(daemon, tmp_path, wants_gpu):
    count = len(daemon.status()["devices"]) + 1
    meet = f"cd {tmp_path}; touch $$.here; "
    meet += f"until [ $(ls *.here | wc -l) = {count} ]; do sleep 0.1; done; {wants_gpu} hash 9"
    (tmp_path / "jobs").write_text(f"sh -c {shlex.quote(meet)}\n" * count)
    result = json.loads(
        cli("batch", tmp_path / "jobs", "--per-launch", "--logs", tmp_path, "--json").stdout
    )
    assert [job["launches"] for job in result["jobs"]] == [1] * count


def test_without_the_library_it_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setattr(per_launch, "PLATFORM", tmp_path / "absent.so")
    with pytest.raises(hetsched.UsageError, match=r"without a C compiler.*Install"):
        per_launch.check_installed()


def test_children_of_a_lease_share_it(daemon):
    code = f"""
        import subprocess, sys, hetsched
        device = hetsched.Runtime().devices[0].id
        inner = f"import hetsched\\nwith hetsched.lease('in', device={{device!r}}): print('leased')"
        run = [sys.executable, "-m", "hetsched", "run", "--devices", device]
        with hetsched.lease("outer", device=device):
            subprocess.run([sys.executable, "-c", inner], check=True)
            subprocess.run([*run, "echo", "ran"], check=True)
            program = [sys.executable, "-c", {EACH_LINE!r}]
            subprocess.run([*run, "--per-launch", *program], input=b"\\n", check=True)
    """
    assert python(code).stdout.split() == ["leased", "ran", "1"]

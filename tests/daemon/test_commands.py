import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from daemon_support import until
from support import PATIENCE, cli, tool

from hetsched import HetschedError
from hetsched.runtime.commands.batch_file import read_batch
from hetsched.runtime.commands.identity import Command

RUN = "from hetsched.cli import main; main()"
SEES = """
import os, pyopencl as cl
print([d.name for p in cl.get_platforms() for d in p.get_devices(cl.device_type.GPU)])
print(cl.create_some_context().devices[0].name, sorted(os.sched_getaffinity(0)))
"""


@pytest.fixture(scope="session")
def wants_gpu(tmp_path_factory):
    source, program = (
        Path(__file__).parents[2] / "benchmarks/wants_gpu.c",
        tmp_path_factory.mktemp("c") / "p",
    )
    if subprocess.run([tool("cc"), source, "-o", program, "-l:libOpenCL.so.1"]).returncode:
        tool("a system OpenCL loader")
    return program


def learned():
    return {
        k["device"].partition("@")[0]: k["runs"]
        for k in json.loads(cli("history", "list", "--json").stdout)["kernels"]
    }


def test_a_program_that_wants_a_gpu_gets_the_granted_device_and_no_other(daemon, wants_gpu):
    devices = daemon.status()["devices"]
    for device in devices:
        run = ["run", "--devices", device["id"]]
        assert (
            cli(*run, "--pretend", "gpu", "--", wants_gpu, "hash", 9).stdout
            == f"platforms 1, devices 1, type 4, {device['name']}\n"
        )
        result = cli(
            *run, "--", sys.executable, "-c", SEES, env={"OCL_ICD_FILENAMES": "libpocl.so.2"}
        )
        cores = device["cores"] or sorted(os.sched_getaffinity(0))
        assert result.stdout == f"{[device['name']]}\n{device['name']} {cores}\n"
        assert "launched no kernel" in result.stderr
    daemon.stop()
    kernels = json.loads(cli("history", "list", "--json").stdout)["kernels"]
    assert sorted(k["runs"] for k in kernels) == [0] * len(devices) + [1] * len(devices)


def test_stdio_arguments_and_the_status_pass_through_and_children_inherit(daemon, spawn):
    inner = f'read x; echo "$x|$1|$2"; {sys.executable} -m hetsched run -- echo nested; exit 7'
    process = spawn(RUN, "run", "sh", "-c", inner, "sh", "a b; $(x) {0}", "{kind}")
    kinds = {device["kind"] for device in daemon.status()["devices"]}
    output = process.communicate("typed\n", PATIENCE)[0]
    assert output in {f"typed|a b; $(x) {{0}}|{kind}\nnested\n" for kind in kinds}
    assert process.returncode == 7
    assert "Cannot find" in cli("run", "--", "no-such-program", status=127).stderr


def test_signals_are_passed_on_and_a_killed_runs_children_stay_accounted_for(daemon, spawn):
    process = spawn(
        RUN, "run", "sh", "-c", "trap 'exit 5' TERM; echo; while :; do sleep 0.05; done"
    )
    process.stdout.readline()
    process.terminate()
    assert process.wait(PATIENCE) == 5
    process = spawn(RUN, "run", "sh", "-c", "echo; cat")
    process.stdout.readline()
    process.send_signal(signal.SIGKILL)
    until(lambda: not daemon.status()["clients"])
    cli("daemon", "status")  # long enough for a patrol
    assert [job["name"] for job in daemon.running()] == ["sh"]
    process.stdin.close()
    until(lambda: not daemon.running())


def test_a_batch_starts_the_daemon_logs_each_job_and_avoids_a_device_that_fails(
    idle_daemon, wants_gpu, tmp_path
):
    bad = idle_daemon.selection.partition("@")[0].partition(",")[0]
    line = f"sh -c 'echo on {{id}}; test {{id}} != {bad} && {wants_gpu} hash 5'"
    (tmp_path / "jobs").write_text(
        f"# comment\r\n\r\n{line}\r\n--size 1 -- {line} # too\r\n", "utf-8-sig"
    )
    env = {"HETSCHED_DEVICES": idle_daemon.selection}
    batch = ["batch", tmp_path / "jobs", "--logs", tmp_path / "logs", "--json"]
    try:
        first = json.loads(cli(*batch, "--devices", bad, env=env, status=1).stdout)
        assert [(job["line"], job["exit_status"]) for job in first["jobs"]] == [(3, 1), (4, 1)]
        assert Path(first["jobs"][0]["log"]).read_text() == f"on {bad}\n"
        if len(idle_daemon.status()["devices"]) > 1:
            second = json.loads(cli(*batch, env=env).stdout)
            assert [(job["device"] != bad, job["launches"]) for job in second["jobs"]] == [
                (True, 1)
            ] * 2
    finally:
        cli("daemon", "stop")
    assert learned()[bad] == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("echo 'open", "No closing"),
        ("echo a>b", "sh -c"),
        ("no-such", "Cannot find"),
        ("--sise 3 echo", "--size N"),
    ],
)
def test_a_bad_batch_file_is_refused_whole(tmp_path, line, message):
    (tmp_path / "jobs").write_text(f"echo '>' a#b\n{line}\n")
    with pytest.raises(HetschedError, match=f"line 2: .*{message}"):
        read_batch(tmp_path / "jobs")


def test_commands_are_filed_by_script_and_words_and_sized_by_their_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, size in (("a.py", 1), ("b.py", 2), ("small.dat", 10), ("large.dat", 1000)):
        Path(name).write_text("#" * size)
    first = Command([sys.executable, "a.py", "fast", "small.dat", "out.dat", "--n=5"])
    Path("out.dat").write_text("result")
    second = Command([sys.executable, "a.py", "fast", "large.dat", "out.dat", "--n=50"])
    assert first.kernel == second.kernel and first.name == "a.py"
    assert (second.work(first.written()).items, second.work(()).scalars) == (1000, (50,))
    for other in (["b.py", "fast"], ["a.py", "slow"]):
        assert (
            Command([sys.executable, *other, "small.dat", "out.dat", "--n=5"]).kernel
            != first.kernel
        )

import json
import os
import random
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from daemon_support import until
from support import PATIENCE, cli, python
from support import device as table_device

from hetsched import HetschedError
from hetsched.broker import processes
from hetsched.commands import words
from hetsched.commands.batch_file import read_batch
from hetsched.commands.identity import Command
from hetsched.core.values import Option
from hetsched.predict.predictor import Predictor

RUN = "from hetsched.cli import main; main()"
SEES = """
import os, pyopencl as cl
print([d.name for p in cl.get_platforms() for d in p.get_devices(cl.device_type.GPU)])
print(cl.create_some_context().devices[0].name, sorted(os.sched_getaffinity(0)))
"""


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
    assert [k["runs"] for k in kernels] == [1] * 2 * len(devices)


def test_stdio_arguments_and_the_status_pass_through_and_children_inherit(daemon, spawn):
    inner = f'read x; echo "$x|$1|$2"; {sys.executable} -m hetsched run -- echo nested; exit 7'
    process = spawn(RUN, "run", "--fill", "sh", "-c", inner, "sh", "a b; $(x) {0}", "{kind}")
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
    line = f"sh -c 'echo on > /dev/stderr; echo {{id}}; test {{id}} != {bad} && {wants_gpu} hash 5'"
    (tmp_path / "jobs").write_text(
        f"# comment\r\n\r\n{line}\r\n--size 1 -- {line} # too\r\n", "utf-8-sig"
    )
    env = {"HETSCHED_DEVICES": idle_daemon.selection}
    batch = ["batch", tmp_path / "jobs", "--logs", tmp_path / "logs", "--json", "--fill"]
    try:
        first = json.loads(cli(*batch, "--devices", bad, env=env, status=1).stdout)
        assert [(job["line"], job["exit_status"]) for job in first["jobs"]] == [(3, 1), (4, 1)]
        assert Path(first["jobs"][0]["log"]).read_text() == f"on\n{bad}\n"
        if len(idle_daemon.status()["devices"]) > 1:
            second = json.loads(cli(*batch, env=env).stdout)
            assert f"{bad} was left out" in second["jobs"][0]["reason"]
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
        ('echo "$HOME/out"', "sh -c"),
        ("--hold true", "submit --file"),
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


def test_a_shells_own_braces_and_doubled_ones_are_left_alone(daemon, tmp_path):
    script = "id=7; threads=4; echo out_${id}_${threads}.dat {{id}} {platform}"
    assert cli("run", "--fill", "--", "sh", "-c", script).stdout == "out_7_4.dat {id} 0\n"
    as_typed = cli("run", "--", "sh", "-c", f"{script} $HETSCHED_PLATFORM").stdout
    assert as_typed == "out_7_4.dat {{id}} {platform} 0\n"
    (plain := tmp_path / "no-first-line").write_text('echo "ran $1"\n')
    plain.chmod(0o755)
    assert cli("run", "--", plain, "a b").stdout == "ran a b\n"
    assert cli("run", "--", sys.executable, "-m", "hetsched", "run", plain).stdout == "ran \n"


def test_terminating_a_run_ends_its_children_and_frees_the_device(daemon, spawn):
    script = "(setsid sleep 50 & echo $!); env -i sleep 50 & echo $!; wait"
    process = spawn(RUN, "run", "sh", "-c", script)
    children = [int(process.stdout.readline()) for _ in range(2)]
    assert None not in map(processes.start_tick, children)
    process.terminate()
    assert process.wait(PATIENCE) == -signal.SIGTERM
    until(lambda: all(processes.start_tick(pid) is None for pid in children), 20)
    until(lambda: not daemon.running())


def test_a_signal_that_comes_while_the_program_is_prepared_reaches_it(daemon):
    done = python(
        f"""
        import os, signal
        from hetsched.commands import admission
        confined = admission.confined
        admission.confined = lambda *args: os.kill(os.getpid(), signal.SIGTERM) or confined(*args)
        {RUN}""",
        *("run", "sleep", PATIENCE),
        check=False,
    )
    assert done.returncode == -signal.SIGTERM


def test_a_process_that_keeps_replacing_its_program_is_found_by_its_grant(tmp_path):
    (script := tmp_path / "again").write_text('exec /bin/sh "$0" $(($1 + 1))\n')
    env = {processes.GRANT_VARIABLE: str(tmp_path)}
    with subprocess.Popen(["/bin/sh", script, "0"], env=env) as process:
        try:
            for _ in range(30):
                assert [heir.pid for heir in processes.heirs_of(str(tmp_path))] == [process.pid]
        finally:
            process.kill()


def test_a_line_is_split_as_a_shell_would(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/a home")
    for name in ("in_2.dat", "in_1.dat", "[x].dat"):
        Path(name).touch()
    line = r"""~/out '~' a~ in_*.dat 'in_*' no*match "[x]".d?t a\ b "q\"\$x\n" '$y' '' a#b # c"""
    by_shell = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line}"], text=True)
    assert words.split(line) == by_shell.splitlines()
    assert words.split("x" * 4_000_000 + ' "' + "y\\y" * 1_000_000 + '"')[0] == "x" * 4_000_000


@pytest.mark.parametrize(
    ("known", "matters"), [(1, False), (2, False), (3, False), (12, False), (5, True), (12, True)]
)
def test_a_number_is_a_size_only_once_timings_show_it(known, matters, seed):
    cpu, rng = table_device("cpu"), random.Random(seed)
    predictor, numbers = Predictor([cpu]), rng.sample(range(1, 21), 20)
    work = {n: Command(["sh", "--seed", str(n)]).work(()) for n in numbers}
    seconds = {n: n if matters else 2.0 for n in numbers}
    for n in numbers[:known]:
        predictor.observe(work[n], "cpu", "", seconds[n] * rng.uniform(0.95, 1.05))
    ratios = [predictor.price(work[n], cpu, Option("cpu")).seconds / seconds[n] for n in numbers]
    if not matters:
        assert 0.9 < min(ratios) <= max(ratios) < 1.1
    else:
        assert 0.8 < statistics.median(ratios) < 1.2

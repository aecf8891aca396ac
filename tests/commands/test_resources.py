"""The queue on simulated NVIDIA cards, on a machine without OpenCL unless a test adds it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import fake_gpu
import fake_nvml
import pytest
from daemon_support import Daemon, until
from fake_nvml import CUDA_LIKE, uuid_of
from queue_support import Queue, listed
from support import cli, python, tool

from hetsched.commands.queue import jobs

FAST, SLOW = "nvidia-fast", "nvidia-slow"
TWO = [(uuid_of(0), 1 << 30, "NVIDIA fast", -1), (uuid_of(1), 2 << 30, "NVIDIA slow", -1)]
SEES = 'echo "[$CUDA_VISIBLE_DEVICES] $(nproc)"'
CORES = len(os.sched_getaffinity(0))


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    return fake_nvml.build(tmp_path_factory.mktemp("nvml"), tool("cc"))


@pytest.fixture
def on_cards(libraries, tmp_path, home, monkeypatch):
    """Gives a queue on these cards."""
    daemon, queues = Daemon(home, ""), []

    def start(cards=TWO, has_opencl=False):
        for name, value in fake_nvml.install(tmp_path / "nvml", libraries, cards).items():
            monkeypatch.setenv(name, value)
        if not has_opencl:
            (tmp_path / "no-drivers").mkdir(exist_ok=True)
            monkeypatch.setenv("OCL_ICD_VENDORS", f"{tmp_path}/no-drivers/")
        monkeypatch.chdir(tmp_path)
        queues.append(Queue(home))
        queues[-1].prepare()
        queues[-1].daemon = daemon if daemon.process else daemon.start()
        return queues[-1]

    yield start
    try:
        for queue in queues:
            queue.close()
    finally:
        daemon.stop()


def test_a_cuda_program_is_timed_and_keeps_to_cards_and_a_plain_one_leaves_them(on_cards):
    queue = on_cards()
    assert [device["id"] for device in queue.daemon.status()["devices"]] == [FAST, SLOW, "cores"]
    assert cli("devices").stdout.count("for commands") == 2
    cards, plain = [], []
    for _ in range(3):
        ids = queue.submit(*CUDA_LIKE, 1, 200) + queue.shell(SEES)
        card, seen = queue.outputs(ids)
        cards.append(card), plain.append(seen)
    assert set(cards) <= {uuid_of(0), uuid_of(1)}
    assert plain[0].startswith("[GPU-") and plain[0].endswith(f"] {CORES}")
    assert plain[1:] == ["[] 1"] * 2
    assert queue.outputs(queue.submit("sh", "-c", SEES, "other-words"))[0].startswith("[GPU-")
    (later,) = queue.submit(*CUDA_LIKE, 1, 200, at="1h")
    job = until(lambda: (job := listed()[later])["expected_end"] and job)
    assert 1 <= job["expected_end"] - job["expected_start"] < 6
    assert listed()[1]["used"]["card_memory"] == 200 << 20
    assert listed()[1]["used"]["interfaces"] == ["nvidia"]


def test_a_cuda_program_that_is_too_brief_to_be_seen_keeps_its_card(on_cards):
    queue = on_cards()
    for _ in range(5):
        assert queue.outputs(queue.submit(*CUDA_LIKE, 0))[0] in (uuid_of(0), uuid_of(1))


def test_a_plain_program_that_changes_while_it_waits_gets_a_card_again(on_cards):
    queue = on_cards()
    Path("script").write_text(SEES)
    queue.outputs(queue.submit("sh", "script"))
    queue.running(*queue.shell("until [ -e go ]; do sleep 0.05; done", gpus=0, cpus=CORES))
    ids = queue.submit("sh", "script")
    until(lambda: queue.daemon.status()["waiting_jobs"])
    Path("script").write_text(f"{SEES} # with CUDA")
    Path("go").touch()
    assert queue.outputs(ids)[0].startswith("[GPU-")
    seen = [queue.outputs(queue.shell(SEES, array=index))[0][:4] for index in range(4)]
    assert seen == ["[GPU"] * 3 + ["[] 1"]


def test_declared_cards_and_cores_are_given_and_impossible_ones_refused(on_cards, tmp_path):
    queue = on_cards()
    (both,) = queue.outputs(queue.submit(*CUDA_LIKE, 0, gpus=2))
    assert sorted(both.split()) == [uuid_of(0), uuid_of(1)]
    assert queue.outputs(queue.shell(f"{SEES} $OMP_NUM_THREADS", gpus=0, cpus=1)) == ["[] 1 1"]
    assert queue.outputs(queue.submit(*CUDA_LIKE, 0, memory="1.5G")) == [uuid_of(1)]
    (tmp_path / "jobs").write_text("true\n--memory 3G true\n")
    for *args, words in [
        ("--gpus", 3, "true", "--gpus 3, and can have 2"),
        ("--cpus", CORES + 1, "true", f"can have {CORES}"),
        ("--file", "jobs", "line 2: No card has 3,221,225,472 bytes"),
        ("--gpus", 1, "CUDA_VISIBLE_DEVICES=", "true", "variables hide it"),
    ]:
        assert words in cli("submit", *args, status=2).stderr
    assert len(listed()) == 3
    assert "--gpus 3" in cli("run", "--gpus", 3, "true", status=2).stderr


def test_a_submitters_variable_limits_that_job_and_no_other(on_cards):
    queue = on_cards()
    first = cli("submit", *CUDA_LIKE, 0, env={"CUDA_VISIBLE_DEVICES": "1"}).stdout
    assert queue.outputs([int(first)]) == [uuid_of(1)]
    assert len(queue.outputs(queue.submit(*CUDA_LIKE, 0, gpus=2))[0].split()) == 2
    assert cli("run", *CUDA_LIKE, 0, env={"CUDA_VISIBLE_DEVICES": "1"}).stdout == f"{uuid_of(1)}\n"


def test_two_slurm_allocations_keep_their_own_cards(on_cards, libraries, tmp_path, monkeypatch):
    for number, card in enumerate(TWO):  # as under device cgroups, each sees its own as the first
        monkeypatch.setenv("SLURM_JOB_ID", str(100 + number))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        queue = on_cards([card]) if not number else on_cards(TWO[:1])
        monkeypatch.setenv(
            "FAKE_NVML", fake_nvml.install(tmp_path / card[0], libraries, [card])["FAKE_NVML"]
        )
        assert queue.outputs(queue.submit(*CUDA_LIKE, 0)) == [card[0]]
        assert cli("run", *CUDA_LIKE, 0).stdout == f"{card[0]}\n"


def test_mig_instances_are_cards_of_their_own(on_cards):
    names = ["MIG-aaaaaaaa-0000-0000-0000-000000000000", "MIG-bbbbbbbb-0000-0000-0000-000000000000"]
    queue = on_cards([TWO[0], *((name, 1 << 29, "NVIDIA fast MIG 1g", 0) for name in names)])
    ids = [id for _ in range(2) for id in queue.submit(*CUDA_LIKE, 0, 1, "go")]
    for id in ids:
        queue.running(id)
    Path("go").touch()
    assert sorted(queue.outputs(ids)) == names


def test_an_outsiders_card_and_a_drained_one_are_not_free_and_why_says_so(on_cards):
    queue = on_cards()
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "0"}
    with subprocess.Popen(
        [*CUDA_LIKE, "0", "1", "go"], env=env, stdout=subprocess.PIPE
    ) as outsider:
        try:
            until(lambda: queue.daemon.status()["devices"][0]["barred"])
            assert SLOW in cli("drain", SLOW).stdout
            ids = queue.submit(*CUDA_LIKE, 0)
            until(lambda: queue.daemon.status()["waiting_jobs"])
            why = cli("why", *ids).stdout
            assert f"{FAST}: process {outsider.pid}, from outside" in why
            assert f"{SLOW}: it is drained" in why and "cores: it cannot go there" in why
            cli("resume", SLOW)
            assert queue.outputs(ids) == [uuid_of(1)]
            ids = queue.submit(*CUDA_LIKE, 0, devices=FAST)
        finally:
            Path("go").touch()
    assert queue.outputs(ids) == [uuid_of(0)]


def test_jobs_share_a_card_while_they_fit_and_an_overdue_one_keeps_its_own(on_cards, home):
    queue = on_cards(TWO[:1])
    queue.daemon.stop()
    queue.daemon.start("--overdue", 0.1)
    options = {"share": True, "memory": "400M", "time": "0.001s"}
    ids = [id for _ in range(3) for id in queue.submit(*CUDA_LIKE, 0, 400, "go", **options)]
    queue.running(ids[0]), queue.running(ids[1])
    until(lambda: queue.daemon.running()[0]["elapsed_seconds"] > 1.5)
    assert "waits for job 1, job 2" in cli("why", ids[2]).stdout
    assert queue.entry(ids[2]).state == "waiting"
    Path("go").touch()
    assert all("company" in output for output in queue.outputs(ids)[:2])
    queue.daemon.stop()
    assert json.loads(cli("replay", "--json").stdout)


def test_a_missing_input_bans_no_card_and_a_card_that_fails_again_is_banned(on_cards):
    on_cards()

    def run(script, *options, status=0):
        return cli("run", "-v", "--gpus", 1, *options, "sh", "-c", script, status=status).stderr

    run("cat input", "--devices", FAST, status=1)
    Path("input").touch()
    assert "keeps off" not in run("cat input") and "left out" not in run("cat input")
    picky = f"test $HETSCHED_ID != {FAST}"
    run(picky, "--devices", FAST, status=1)
    assert f"{FAST} was left out: this very command" in run(picky)
    assert f"keeps off {FAST}" in run(picky, "--devices", FAST, status=1)
    assert f"{FAST} was left out: a command of this program" in run(picky)
    later = "import time; now = time.time; time.time = lambda: now() + 2e5"
    main = "from hetsched.cli import main; main()"
    again = python(f"{later}; {main}", "run", "-v", "--gpus", 1, "sh", "-c", picky, check=False)
    assert "left out" not in again.stderr


def test_cards_with_opencl_too_are_listed_once_and_a_job_sees_all_of_its_own(
    on_cards, tmp_path, monkeypatch
):
    for name in ("OCL_ICD_VENDORS", "FAKE_GPU_SETTINGS"):
        monkeypatch.setenv(name, "")
    fake_gpu.install(tmp_path, 3, tool("cc"))
    three = [(uuid_of(n), 1 << 28, "Simulated GPU", -1) for n in range(3)]
    monkeypatch.setenv("HETSCHED_DEVICES", "gpu")
    queue = on_cards(three, has_opencl=True)
    assert sum(device["kind"] == "gpu" for device in queue.daemon.status()["devices"]) == 3
    counts = "import pyopencl as cl; print([len(p.get_devices()) for p in cl.get_platforms()])"
    assert queue.outputs(queue.submit(sys.executable, "-c", counts, gpus=2)) == ["[2]"]
    assert queue.entry(1).device.count(",") == 1


def test_new_single_core_jobs_run_side_by_side_on_the_default_devices(idle_daemon, idle_queue):
    idle_daemon.selection = ""
    idle_daemon.start()
    gate = "until [ -e go ]; do sleep 0.05; done"
    ids = idle_queue.shell(gate, array=f"0-{CORES}", gpus=0)
    for id in ids[:-1]:
        idle_queue.running(id)
    assert idle_queue.entry(ids[-1]).state == "waiting"
    Path("go").touch()
    assert {entry.state for entry in jobs.wait(idle_queue, ids)} == {"done"}


def test_the_queue_can_be_replayed_on_another_machine(on_cards):
    queue = on_cards(TWO[:1])
    assert "no job that ran" in cli("replay", "--queue", status=2).stderr
    queue.outputs(queue.submit(*CUDA_LIKE, 0.2, 200, gpus=1, array="1-3"))
    queue.submit("true", hold=True)
    result = json.loads(cli("replay", "--queue", "--json", "--devices", "gpu*3").stdout)
    assert result["jobs"] == 3 and result["recorded_devices"][FAST] == 1
    assert result["policies"][0]["longest_wait"] == 0 < result["recorded"]["longest_wait"]

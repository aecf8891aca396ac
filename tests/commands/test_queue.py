import json
import os
import random
import re
import signal
import sqlite3
import stat
import sys
import time
import urllib.error
import urllib.request
from datetime import datetime
from pathlib import Path

import psutil
import pytest
from daemon_support import until
from support import PATIENCE, cli, page_in_browser

from hetsched import HetschedError
from hetsched.commands.queue import files as queue_files
from hetsched.commands.queue import jobs, times
from hetsched.commands.queue.files import QueueFiles, living_pid
from hetsched.history.jobs import Request

RUN = "from hetsched.cli import main; main()"


def runner_of(files):
    """Its process id, if one runs."""
    if (lock := files.take_lock()) is not None:
        return os.close(lock)
    pid = int((files.folder / "lock").read_text().strip() or 0)
    return pid if queue_files.process_mark(pid) else None


def kill_runner(files):
    os.kill(pid := until(lambda: runner_of(files)), signal.SIGKILL)
    until(lambda: not queue_files.process_mark(pid))
    os.close(until(files.take_lock))  # its other threads may outlive the first


@pytest.fixture
def files(daemon, home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (files := QueueFiles(home)).prepare()
    yield files
    jobs.cancel(files, files.store.entries())
    if (lock := files.take_lock()) is None:
        kill_runner(files)
    else:
        os.close(lock)
    assert "Traceback" not in (files.runner_log.read_text() if files.runner_log.exists() else "")


def shell(files, *scripts, **options):
    return jobs.submit(files, [Request(["sh", "-c", s], os.getcwd(), **options) for s in scripts])  # noqa: PTH109


def entry(files, id):
    return files.store.entries([id])[0]


def listed():
    return {job["id"]: job for job in json.loads(cli("queue", "--json").stdout)["jobs"]}


def test_a_day_with_the_queue(files, tmp_path):
    script = 'echo "$GREETING|$1|$PWD|$HETSCHED_GRANT" | cut -d"|" -f1-3; test -e ready'
    hostile = "a'; DROP TABLE jobs; \x1b[31m"
    first = cli(
        "submit", "--name", hostile, "--", "sh", "-c", script, "sh", hostile, env={"GREETING": "hi"}
    )
    assert first.stdout == "1\n"
    (tmp_path / "more").write_text(
        "X='1 2' sh -c 'echo $X'\n--priority 2 echo \udcff\n", errors="surrogateescape"
    )
    assert cli("submit", "--after", 1, "--file", "more").stdout == "2\n3\n"
    assert "#1" in cli("wait", 1, 2, 3, status=1).stderr
    found = listed()
    assert [(job["state"], job["exit_status"]) for job in found.values()] == [
        ("failed", 1),
        *[("failed", None)] * 2,
    ]
    assert (
        found[1]["command"][-1] == hostile and found[1]["device"] and "Job 1" in found[2]["reason"]
    )
    assert found[1]["submitted"] <= found[1]["started"] <= found[1]["ended"]
    assert "\x1b" not in (table := cli("queue").stdout) and "3 failed" in table
    (tmp_path / "ready").touch()
    assert "3 jobs" in cli("retry", "--failed").stdout
    cli("wait")
    assert cli("log", 1).stdout == f"hi|{hostile}|{tmp_path}\n"
    assert (
        result := cli("log", 2, "--follow")
    ).stdout == "1 2\n" and "#2 line 1: X='1 2' sh" in result.stderr
    assert {stat.S_IMODE(path.stat().st_mode) for path in (files.folder, files.store.path)} == {
        0o700,
        0o600,
    }
    assert jobs.clean(files, 3600, True) == [] and "3 jobs" in cli("clean").stdout
    assert not list(files.logs.iterdir()) and b"GREETING" not in files.store.path.read_bytes()
    assert shell(files, "true") == [4]


def test_bad_requests_queue_nothing(home, tmp_path):
    (tmp_path / "jobs").write_text("true\nno-such-program\n")
    for *args, status, words in [
        ("--file", tmp_path / "jobs", 2, "line 2: Cannot find"),
        ("no-such-program", 127, "Cannot find"),
        ("--after", 7, "true", 2, "no job 7"),
        ("--deadline", "soon", "true", 2, "takes 18:00"),
    ]:
        assert words in cli("submit", *args, status=status).stderr
    assert listed() == {}


def test_moments_and_durations_are_read_as_people_type_them():
    now = datetime(2031, 5, 4, 12)
    for text, day, hour in [
        ("18:00", 4, 18),
        ("9:00", 5, 9),
        ("2h", 4, 14),
        ("+1d 60m", 5, 13),
        ("2031-05-06 07:00", 6, 7),
    ]:
        assert times.moment(text, now) == datetime(2031, 5, day, hour)
    assert [times.duration(text, "") for text in ("90", "1.5m", "1M30s")] == [90] * 3
    for text in ("", "25:00", "-5m", "nan", "9" * 400):
        with pytest.raises(HetschedError, match="--deadline takes"):
            times.moment(text, now)


def test_cancelling_and_timeouts_end_every_process(files, tmp_path):
    escape = (
        "(env -i setsid sh -c 'echo $$ > {0}.new; mv {0}.new {0}; exec sleep 600' &); sleep 600"
    )
    (running,) = shell(files, escape.format("first"))
    (waiting,) = shell(files, "touch ran", after=[running])
    until((tmp_path / "first").exists)
    assert "2 jobs" in cli("cancel", waiting, running).stdout
    assert not queue_files.process_mark(int((tmp_path / "first").read_text()))
    assert {e.state for e in files.store.entries()} == {"cancelled"} and not (
        tmp_path / "ran"
    ).exists()
    (ended,) = jobs.wait(files, shell(files, "sleep 600", timeout=0.2))
    assert (ended.state, ended.exit_status) == (
        "failed",
        -signal.SIGTERM,
    ) and "timeout" in ended.reason


def test_a_running_job_outlives_the_runner_and_the_daemon_and_keeps_its_device(
    files, daemon, tmp_path
):
    device = daemon.status()["devices"][0]["id"]
    ids = shell(files, "until [ -e go ]; do sleep 0.05; done; exit 3", "test -e go", devices=device)
    until(lambda: entry(files, ids[0]).state == "running")
    kill_runner(files)
    daemon.stop(signal.SIGKILL)
    daemon.start()
    jobs.resume(files)
    until(
        lambda: (
            [job["title"][:2] for job in daemon.running()] == ["#1"]
            and daemon.status()["waiting_jobs"]
        )
    )
    (tmp_path / "go").touch()
    assert [e.exit_status for e in jobs.wait(files, ids)] == [3, 0]


def test_after_a_reboot_interrupted_jobs_have_failed_and_the_rest_go_on(files):
    (first,) = shell(files, "exec sleep 600")
    until(lambda: entry(files, first).state == "running")
    keeper = psutil.Process(living_pid(entry(files, first).keeper))
    children = until(keeper.children)
    kill_runner(files)
    for process in (keeper, *children):
        process.kill()
    with sqlite3.connect(files.store.path) as db:
        db.execute("UPDATE jobs SET keeper = 'another-boot 1 1'")
    db.close()
    (second,) = files.store.add([Request(["true"], "/")], os.environ)
    assert "machine was restarted" in listed()[first]["reason"]
    until(lambda: entry(files, second).state == "done")


def test_each_job_runs_once_while_runners_are_killed(files, tmp_path, seed):
    rng = random.Random(seed)
    ids = shell(files, *(f"echo {i} >> ran; echo log {i}; exit {i % 3}" for i in range(16)))
    for _ in range(3):
        left = files.store.unfinished()
        until(lambda left=left: not left or files.store.unfinished() < left)
        time.sleep(rng.random() / 10)
        kill_runner(files)
        files.wake_runner()
    assert [e.exit_status for e in jobs.wait(files, ids)] == [i % 3 for i in range(16)]
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(16))
    assert [files.log(id, 1).read_text() for id in ids] == [f"log {i}\n" for i in range(16)]


def test_deadlines_go_first_and_a_hopeless_one_is_warned_of(files, daemon, connect, tmp_path):
    (holder := connect()).ask(1, device := holder.devices[0])
    holder.read()
    shell(files, "echo a >> order", "echo b >> order", devices=device)
    shell(files, "echo c >> order", devices=device, deadline=time.time() + 3600)
    assert (
        "unlikely to meet" in cli("submit", "--devices", device, "--deadline", "1s", "true").stderr
    )
    assert all(job["expected_end"] > job["expected_start"] for job in listed().values())
    until(lambda: daemon.status()["waiting_jobs"] == 4)
    holder.send("release", id=1)
    jobs.wait(files, [])
    assert (tmp_path / "order").read_text().split() == ["c", "a", "b"]


def test_a_job_can_be_placed_launch_by_launch(files, wants_gpu):
    (ended,) = jobs.wait(files, shell(files, f"{wants_gpu} hash 9", per_launch=True))
    assert (ended.state, ended.launches) == ("done", 1) and "hetsched (" in files.log(
        ended.id, 1
    ).read_text()


@pytest.mark.browser
def test_the_page_is_live_and_behind_its_token_and_the_metrics_agree(
    files, daemon, spawn, tmp_path
):
    hostile = "<img src=x onerror=alert(1)>"
    (first,) = shell(files, "exec sleep 600", name=hostile)
    shell(files, "true", after=[first])
    until(lambda: daemon.running() and entry(files, first).state == "running")
    url = spawn(RUN, "top", "--web").stdout.readline().strip()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for wrong, data, code in (
        (url[:-1], None, 403),
        (url.partition("?")[0], None, 403),
        (url, b"x", 501),
    ):
        with pytest.raises(urllib.error.HTTPError, match=str(code)):
            direct.open(wrong, data, PATIENCE)
    metrics = dict(
        line.rsplit(" ", 1)
        for line in cli("daemon", "status", "--prometheus").stdout.splitlines()
        if line[0] != "#"
    )
    assert (
        sum(
            float(value)
            for name, value in metrics.items()
            if name.startswith("hetsched_device_busy{")
        )
        == 1
    )
    dom = page_in_browser(url, tmp_path, seconds=3)
    assert "<img" not in dom and "&lt;img" in dom and "<rect" in dom and "Use by user" in dom
    assert "1 running, 1 waiting" in dom and '<p id="notice" role="alert"></p>' in dom
    assert "data-updated" in dom


def test_a_job_has_its_callers_umask_and_leaves_nothing_running(files):
    (id,) = shell(files, "touch secret; sleep 600 & echo $! > child", umask=0o077)
    assert [e.state for e in jobs.wait(files, [id])] == ["done"]
    assert stat.S_IMODE(Path("secret").stat().st_mode) == 0o600
    assert not queue_files.process_mark(int(Path("child").read_text()))


def test_a_runner_started_inside_a_job_sees_every_device(files, daemon):
    first, second = (device["id"] for device in daemon.status()["devices"])
    submit = [sys.executable, "-c", RUN, "submit", "--devices", second, "true"]
    id = int(cli("run", "--devices", first, "--", *submit).stdout)
    assert [(e.state, e.device) for e in jobs.wait(files, [id])] == [("done", second)]


def test_a_bare_wait_tells_once_of_a_job_that_had_failed_before_it(daemon):
    cli("submit", "--", "false")
    until(lambda: '"failed"' in cli("queue", "--json").stdout)
    assert "#1" in cli("wait", status=1).stderr
    cli("wait")
    cli("retry", 1)
    cli("wait", status=1)


def test_a_commands_text_stays_in_private_files_until_clean(daemon, home):
    cli("submit", "--", "KEY=s3cr3t", "sh", "-c", "true", "--token=s3cr3t", "--pin", "8675309")
    cli("run", "--per-launch", "--", "sh", "-c", "true", "s3cr3t")
    cli("wait")

    def holders():
        files = (path for path in home.rglob("*") if path.is_file())
        return [path for path in files if re.search(rb"s3cr3t|8675309", path.read_bytes())]

    assert holders() and not any(path.stat().st_mode & 0o077 for path in holders())
    daemon.stop()
    assert not re.search("s3cr3t|8675309", cli("history", "export").stdout)
    cli("clean")
    assert not holders()

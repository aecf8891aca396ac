"""What the queue and its jobs live through, and what a job cannot get away from."""

import json
import os
import random
import resource
import signal
import sqlite3
import stat
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from daemon_support import until
from queue_support import listed
from support import cli

from hetsched.broker.processes import is_stopped
from hetsched.commands.queue import jobs
from hetsched.commands.queue.files import living_pid, process_mark
from hetsched.history import jobs as store
from hetsched.history.requests import Request

GATE = "until [ -e go ]; do sleep 0.05; done"
ESCAPES = "(env -i setsid sh -c 'echo $$ > new; mv new child; exec sleep 600' &); sleep 600"


def escaped():
    until(Path("child").exists)
    pid = int(Path("child").read_text())
    Path("child").unlink()
    return pid


def sql(queue, statement):
    with closing(sqlite3.connect(queue.store.path, 60)) as db, db:
        db.execute(statement)


def test_cancelling_and_timeouts_end_every_process_even_under_a_stopped_keeper(queue):
    (running,) = queue.shell(ESCAPES)
    (waiting,) = queue.shell("touch ran", after=running)
    child = escaped()
    os.kill(living_pid(queue.entry(running).keeper), signal.SIGSTOP)
    assert "2 jobs" in cli("cancel", f"{running}-{waiting}").stdout
    assert not process_mark(child) and not Path("ran").exists()
    assert {entry.state for entry in queue.store.entries()} == {"cancelled"}
    (late,) = queue.shell("sleep 600", timeout=0.2)
    assert "timeout of 0.2 s" in cli("wait", late, status=1).stderr
    assert queue.entry(late).exit_status == -signal.SIGTERM


def test_nothing_is_left_of_a_job_whose_keeper_is_killed(queue):
    for options in ({}, {"per_launch": True}):
        (id,) = queue.shell(ESCAPES, **options)
        child = escaped()
        os.kill(living_pid(queue.entry(id).keeper), signal.SIGKILL)
        assert "keeper was killed" in jobs.wait(queue, [id])[0].reason
        assert not process_mark(child)
    (id,) = queue.shell("env -i sleep 600 & echo $! > new; mv new child; exec env -i sleep 600")
    child, entry = escaped(), queue.entry(id)
    for mark in (entry.guard, entry.keeper):
        os.kill(living_pid(mark), signal.SIGKILL)
    assert jobs.wait(queue, [id])[0].state == "failed" and not process_mark(child)


def test_a_job_that_keeps_forking_away_is_ended_with_it(queue):
    Path("hop").write_text("[ -e stop ] || { touch beat; setsid sh hop & }\n")
    try:
        queue.outputs(queue.submit("sh", "hop"))
        Path("beat").unlink()
        time.sleep(0.5)
        assert not Path("beat").exists()
    finally:
        Path("stop").touch()


def test_a_running_job_outlives_the_runner_and_the_daemon_and_keeps_its_device(queue, daemon):
    device = daemon.status()["devices"][0]["id"]
    ids = queue.shell(f"{GATE}; exit 3", "test -e go", devices=device)
    queue.running(ids[0])
    queue.kill_runner()
    daemon.stop(signal.SIGKILL)
    daemon.start()
    jobs.resume(queue)
    until(lambda: [job["title"][:2] for job in daemon.running()] == ["#1"])
    until(lambda: daemon.status()["waiting_jobs"])
    Path("go").touch()
    assert [entry.exit_status for entry in jobs.wait(queue, ids)] == [3, 0]


def test_after_a_reboot_interrupted_jobs_have_failed_and_the_rest_go_on(queue):
    (first,) = queue.shell("exec sleep 600")
    guard = psutil.Process(living_pid(queue.running(first).guard))
    children = until(lambda: len(found := guard.children(recursive=True)) > 1 and found)
    queue.kill_runner()
    for process in (guard, *children):
        process.kill()
    sql(queue, "UPDATE jobs SET keeper = 'another-boot 1 1'")
    (second,) = queue.store.add([Request(["true"], "/")], os.environ)
    assert "machine was restarted" in listed()[first]["reason"]
    queue.outputs([second])


def test_each_job_runs_once_while_runners_are_killed(queue, seed):
    rng = random.Random(seed)
    ids = queue.shell(
        "i=$HETSCHED_INDEX; echo $i >> ran; echo log $i; exit $((i % 3))", array="0-15"
    )
    for _ in range(3):
        left = queue.store.unfinished()
        until(lambda left=left: not left or queue.store.unfinished() < left)
        time.sleep(rng.random() / 10)
        queue.kill_runner()
        queue.wake_runner()
    assert [entry.exit_status for entry in jobs.wait(queue, ids)] == [i % 3 for i in range(16)]
    assert sorted(map(int, Path("ran").read_text().split())) == list(range(16))
    assert [queue.log(id, 1).read_text() for id in ids] == [f"log {i}\n" for i in range(16)]


def test_no_single_job_stops_the_queue(queue, daemon):
    device = daemon.status()["devices"][0]["id"]
    (first,) = queue.shell(GATE, devices=device)
    (poison,) = queue.submit("./" + "x" * 300, after_any=first)
    (damaged,) = queue.shell("true", after_any=first)
    last = queue.shell("true", devices=device)
    queue.running(first)
    with closing(sqlite3.connect(queue.store.path, 60)) as db:
        db.execute("BEGIN EXCLUSIVE")  # so that it is not stopped with a lock in hand
        os.kill(runner := queue.runner(), signal.SIGSTOP)
        until(lambda: is_stopped(runner))
    try:
        sql(queue, f"UPDATE jobs SET request = '{{[', revision = 99 WHERE id = {damaged}")
        sql(queue, "UPDATE clock SET revision = 99")
        Path("go").touch()
        until(lambda: queue.entry(first).state == "done")
        assert jobs.clean(queue, 0, True) == [first]  # before the runner has seen its end
    finally:
        os.kill(runner, signal.SIGCONT)
    queue.outputs(last)
    told = cli("wait", status=1).stderr
    assert f"#{poison}" in told and "Cannot find" in told and "damaged" in told


def test_a_keeper_writes_into_a_later_file_and_other_code_leaves_that_alone(queue, monkeypatch):
    (id,) = queue.shell(f"{GATE}; exit 3")
    queue.running(id)
    monkeypatch.setattr(store, "_MIGRATIONS", [*store._MIGRATIONS, ["CREATE TABLE later (x)"]])
    assert queue.entry(id).state == "running"
    Path("go").touch()
    until(lambda: queue.entry(id).exit_status == 3)
    assert "later hetsched" in cli("queue", status=2).stderr
    until(lambda: not queue.runner())


def test_a_name_of_any_bytes_and_length_reaches_the_daemon(queue, daemon):
    queue.running(*queue.shell(GATE, name="\udcff" + "x" * 300))
    until(daemon.running)


def test_a_run_that_starts_a_new_daemon_waits_for_the_queues_running_job(
    queue, daemon, spawn, monkeypatch
):
    device = daemon.status()["devices"][0]["id"]
    queue.running(*queue.shell(GATE, devices=device))
    queue.kill_runner()
    daemon.stop(signal.SIGKILL)
    monkeypatch.setenv("HETSCHED_DEVICES", daemon.selection)
    try:
        run = spawn("import hetsched.__main__", "run", "--devices", device, "test", "-e", "go")
        until(lambda: run.poll() is not None or (daemon.status() or {}).get("waiting_jobs"))
        Path("go").touch()
        assert run.wait() == 0
    finally:
        cli("daemon", "stop")


def test_a_job_has_what_its_submitter_had_and_nothing_of_the_runners(queue):
    def limited():
        os.nice(5), os.umask(0o077), resource.setrlimit(resource.RLIMIT_NOFILE, (200, 300))
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    shows = "nice; ulimit -n; ulimit -Hn; umask; grep -E 'Sig(Ign|Blk)' /proc/self/status"
    for prepare in (limited, None, limited):
        submit = [sys.executable, "-m", "hetsched", "submit", "sh", "-c", shows]
        id = int(subprocess.check_output(submit, preexec_fn=prepare))
        direct = subprocess.check_output(["sh", "-c", shows], preexec_fn=prepare, text=True)
        assert queue.outputs([id]) == [direct.strip()]


def test_a_log_keeps_what_came_before_dev_stderr_and_piped_input_is_warned_of(queue):
    submit = [sys.executable, "-m", "hetsched", "submit", "sh", "-c"]
    script = "echo a; echo b > /dev/stderr; echo c"
    sent = subprocess.run([*submit, script], input="lost", capture_output=True, text=True)
    assert "no standard input" in sent.stderr
    assert queue.outputs([int(sent.stdout)]) == ["a\nb\nc"]
    assert stat.S_IMODE(queue.folder.stat().st_mode) == 0o700


def test_a_runner_started_inside_a_job_sees_every_device(queue, daemon):
    first, second = (device["id"] for device in daemon.status()["devices"])
    submit = [sys.executable, "-m", "hetsched", "submit", "--devices", second, "true"]
    id = int(cli("run", "--devices", first, "--", *submit).stdout)
    assert [(e.state, e.device) for e in jobs.wait(queue, [id])] == [("done", second)]


@pytest.mark.root
def test_a_full_disk_loses_no_output_and_can_be_cleaned_and_a_read_only_one_is_told_of(tmp_path):
    script = """
        mount -t tmpfs -o size=12m none disk; export HETSCHED_HOME=$PWD/disk HETSCHED_DEVICES=cpu
        h() { "$0" -m hetsched "$@"; }
        trap 'h cancel --all; h daemon stop; kill $(cat disk/*/queue/lock)' EXIT
        h submit head -c 6000000 /dev/zero; h wait
        h submit --hold head -c 5000000 /dev/zero; h submit sleep 600; h release 2
        until [ "$(stat -f -c %a disk)" = 0 ]; do sleep 0.1; done
        h cancel 3; h clean; h wait 2; [ "$(h log 2 | wc -c)" = 5000000 ]
        h submit --hold true; h daemon stop
        mount --bind -o ro disk disk; h queue --json > listed 2> told; ! h release 4 2>> told
        umount disk
    """
    (tmp_path / "disk").mkdir()
    command = ["unshare", "--mount", "sh", "-ec", script, sys.executable]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=150)
    assert [job["id"] for job in json.loads((tmp_path / "listed").read_text())["jobs"]] == [2, 4]
    told = (tmp_path / "told").read_text()
    assert "Read-only" in told and "Traceback" not in told

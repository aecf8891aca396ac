"""The queue over a real Slurm, whose cards are simulated."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from queue_support import listed
from slurm_support import eventually
from support import cli

from hetsched.commands.job import CommandJob
from hetsched.commands.queue import jobs
from hetsched.commands.queue.slurm import client, kinds
from hetsched.core.records import Run
from hetsched.history.records import Batch, Session
from hetsched.history.store import Store

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(220)]
ROOT = Path(__file__).parents[2]
NODE = "echo $SLURMD_NODENAME"
ONCE = "echo $HETSCHED_JOB >> ran"


def taught(queue, id, seconds_by_kind, runs=6):
    """As if that held job had run so often on each of those kinds."""
    work = CommandJob(id, queue.entry(id).request).command.work(())
    devices = {kind.id: kind.device for kind in kinds.read(client.Slurm())}
    times = [(devices[kind].key, s) for kind, s in seconds_by_kind.items() for _ in range(runs)]
    earlier = [
        Run(job, work, key, "", 0, 0, s, s, 0, 0, 0, s, 0, (), (), ())
        for job, (key, s) in enumerate(times)
    ]
    session = Session(f"taught {id}", time.time() - 9000, "throughput", tuple(devices.values()))
    Store(queue.host_folder).add([Batch(session, earlier)])


def release(queue, *ids):
    jobs.edit(queue, queue.store.entries(ids), {"hold": False})


def limit_of(cluster, slurm_id):
    return client.seconds_of(cluster.run("squeue", "-h", "-t", "all", "-j", slurm_id, "-o", "%l"))


def begun_with_our_limit(cluster, queue, line, marker):
    """A job that is thought to be short, once it has made that file. Gives its id and Slurm's."""
    (id,) = queue.shell(line, devices="new", hold=True)
    taught(queue, id, {"new/big": 1})
    release(queue, id)
    eventually(Path(marker).exists)
    slurm_id = queue.handed(id)
    assert limit_of(cluster, slurm_id) == 180
    return id, slurm_id


def ran():
    return Counter(map(int, Path("ran").read_text().split()))


def test_the_manuals_page_works_from_an_empty_home_folder(start, tmp_path):
    cluster, _ = start()
    (code,) = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/slurm.md").read_text())
    path = f"{Path(sys.executable).parent}:{cluster.environment['PATH']}"
    variables = cluster.environment | {"HOME": str(tmp_path), "PATH": path}
    done = subprocess.run(
        ["bash", "-ec", code],
        env=variables,
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"on n[123] with card \d", done.stdout) and "8 jobs ran for" in done.stdout
    assert "The gain is unknown" in done.stdout and "old/small" in done.stdout


def test_words_variables_and_folder_reach_the_node_as_they_are(start, tmp_path, monkeypatch):
    cluster, queue = start()
    (folder := tmp_path / "a %j 'folder'").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("BASH_FUNC_module%%", "() { :\n}")
    monkeypatch.setenv("SBATCH_WAIT", "1")
    words = [
        "a b",
        "",
        "$HOME",
        "`x`",
        "%j",
        "'\"\\",
        "x\r\ny\n#SBATCH -H",
        ":",
        "é\udcff",
        "hunter2",
    ]
    code = (
        "import json, os, sys; e = os.environ; print(json.dumps([sys.argv[1:], os.getcwd(), "
        "e['OWN'], 'BASH_FUNC_module%%' in e, os.umask(0), e['HETSCHED_INDEX']]))"
    )
    before = os.umask(0o027)
    ids = queue.submit("OWN=a,b $c", sys.executable, "-c", code, *words, array="7")
    os.umask(before)
    assert json.loads(queue.outputs(ids)[0]) == [words, str(folder), "a,b $c", True, 0o027, "7"]
    assert "hunter2" not in cluster.run("scontrol", "show", "job")
    eventually(lambda: not any(queue.scratch.iterdir()))


def test_features_and_types_tell_kinds_apart_within_a_partition(start):
    nodes = {
        "n1": ("big", 1, "fast,ib"),
        "n2": ("big", 1, "ib"),
        "n3": ("small", 1),
        "n4": (None, 0),
    }
    partitions = [
        "PartitionName=all Nodes=n1,n2,n3,n4 Default=YES",
        "PartitionName=theirs Nodes=n1 AllowQos=none State=INACTIVE",
    ]
    _, queue = start(nodes=nodes, partitions=partitions)
    listing = json.loads(cli("devices", "--slurm", "--json").stdout)["devices"]
    assert {kind["id"]: kind["usable"] for kind in listing} == {
        **dict.fromkeys(["all", "all/big", "all/big/fast", "all/small"], True),
        "theirs/big": False,
    }
    wanted = {"all/big/fast": "n1", "all/big": "n2", "small": "n3", "cpu": "n4"}
    ids = [id for word in wanted for id in queue.shell(NODE, NODE, devices=word)]
    assert queue.outputs(ids) == [node for node in wanted.values() for _ in range(2)]
    assert (
        "Slurm has: all, all/big"
        in cli("submit", "--slurm", "--devices=x", "true", status=2).stderr
    )
    assert "too few cards" in cli("submit", "--slurm", "--gpus=2", "true", status=2).stderr


def test_each_program_goes_where_it_suits_and_slurm_gets_few_at_a_time(start):
    cluster, queue = start()
    one, two = (queue.shell(*[f"{NODE}; sleep 1 # {n}"] * 10, hold=True) for n in "ab")
    taught(queue, one[0], {"new/big": 1, "old/small": 2000})
    taught(queue, two[0], {"new/big": 2000, "old/small": 1})
    release(queue, *one, *two)
    most = 0
    while queue.store.unfinished():
        most = max(most, len(cluster.jobs(states="pending,running")))
        time.sleep(0.2)
    assert set(queue.outputs(one)) == {"n1"} and "n1" not in queue.outputs(two)
    assert 5 <= most <= 12 and cluster.calls().count("sbatch") == 20
    # Slurm counts whole seconds, so one late start can make these times look unsteady.
    limits = [limit_of(cluster, slurm_id) for slurm_id in sorted(map(queue.handed, one))]
    assert limits[:2] == [180, 180] and min(limits) == 180
    assert sum(shape.runs for shape in Store(queue.host_folder).shapes()) == 24 + 20


def test_a_job_that_stays_pending_is_moved_and_runs_once(start):
    cluster, queue = start()
    times = ["starttime=now", "duration=60", "users=nobody"]
    cluster.run("scontrol", "create", "reservation", *times, "nodes=n1")
    cluster.wrap("sinfo", before="set -o pipefail; exec 1> >(sed s/reserved/idle/)")
    (id,) = queue.shell(f"{NODE}; {ONCE}", hold=True)
    taught(queue, id, {"new/big": 1, "old/small": 4})
    release(queue, id)
    first = queue.handed(id)
    assert "It is pending in Slurm" in cli("why", id).stdout
    assert queue.outputs([id]) in (["n2"], ["n3"]) and ran() == {id: 1}
    eventually(lambda: str(first) in cluster.jobs(states="cancelled"))


def test_holding_editing_cancelling_and_retrying(start):
    cluster, queue = start()
    saves = "trap 'sleep 1; echo saved; exit 0' TERM; echo up; sleep 100 & wait"
    (running,) = queue.shell(saves, devices="new", gpus=2)
    eventually(lambda: queue.entry(running).state == "running")
    (held,) = queue.shell(ONCE, devices="new", gpus=2)
    first = queue.handed(held)
    assert f"(Slurm {first})" in cli("queue").stdout and listed()[held]["slurm_id"] == first
    cli("hold", held)
    cli("cancel", running)
    assert queue.log(running, 1).read_text().split()[-1] == "saved"
    eventually(lambda: not cluster.jobs(states="pending,running"))
    assert queue.entry(running).state == "cancelled" and not Path("ran").exists()
    cli("edit", held, "--devices", "old", "--gpus", 1)
    cli("release", held)
    assert queue.ended(held).device == "old/small"
    cli("retry", held)
    cli("wait", held)
    assert ran() == {held: 2} and "In Slurm: 1 cancelled, 1 done" in cli("top").stdout
    assert cli("clean").stdout == "Removed 2 jobs.\n"


def test_failures_have_their_causes(start, tmp_path):
    cluster, queue = start()
    (bad,) = queue.shell("exit 3", notify="echo $HETSCHED_STATE > told")
    (follower,) = queue.shell("true", after=bad)
    (rejected,) = queue.shell("true", sbatch=["--mem 999G"])
    (missing,) = queue.submit("no-such-program")
    (slow,) = queue.shell("sleep 100", timeout=2)
    (outside,) = queue.shell("sleep 100")
    cluster.run("scancel", queue.handed(outside))
    ended = {entry.id: entry for entry in jobs.wait(queue, [])}
    assert (queue.ended(bad).exit_status, queue.ended(missing).exit_status) == (3, 127)
    assert "did not succeed" in queue.ended(follower).reason
    assert "Memory specification can not be satisfied" in queue.ended(rejected).reason
    assert "timeout of 2 s" in ended[slow].reason
    assert queue.ended(outside).reason == "It was cancelled in Slurm."
    eventually((told := tmp_path / "told").exists)
    assert eventually(told.read_text) == "failed\n"
    assert not any(shape.recent for shape in Store(queue.host_folder).shapes())


def test_a_job_that_our_limit_cuts_short_runs_again_with_the_full_one(start):
    cluster, queue = start()
    line = "test -e began || { touch began; sleep 100; }"
    id, first = begun_with_our_limit(cluster, queue, line, "began")
    # As if three minutes had passed. A time that is past when Slurm reads it is refused.
    cluster.run("scontrol", "update", f"job={first}", "EndTime=now+10")
    entry = queue.ended(id)
    assert (entry.state, entry.attempt) == ("done", 2) and "cut short" in entry.reason
    assert "cut short" in cli("log", id).stdout and limit_of(cluster, queue.handed(id)) == 2 * 86400


def test_a_job_that_times_out_in_slurm_long_after_its_own_end_does_not_run_again(start):
    cluster, queue = start()
    # As when a controller that crashes misses the end: for Slurm, the job goes on.
    cluster.wrap("sbatch", before="""sed -i '$s/.*/exec sleep 100/' "${@: -2:1}" """)
    id, first = begun_with_our_limit(cluster, queue, ONCE, "ran")
    cluster.run("scontrol", "update", f"job={first}", "EndTime=now+15")
    eventually(lambda: cluster.jobs(states="timeout"), 120)
    entry = queue.ended(id)
    assert (entry.state, entry.attempt, entry.exit_status) == ("done", 1, 0) and ran() == {id: 1}


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_runner_that_is_killed_around_sbatch_submits_once(start, moment):
    cluster, queue = start()
    kill = f"mkdir {cluster.folder}/killed 2>/dev/null && {{ kill -9 $PPID; sleep 3; }}"
    cluster.wrap("sbatch", **{moment: f"trap '' PIPE; {kill}"})
    (id,) = queue.shell(ONCE)
    assert queue.ended(id).state == "done" and (cluster.folder / "killed").exists()
    assert ran() == {id: 1} and cluster.jobs() == [str(queue.handed(id))]


def test_an_answer_that_is_lost_and_a_controller_that_is_down_are_waited_for(start):
    cluster, queue = start()
    lost = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; status=1"
    cluster.wrap("sbatch", after=f"mkdir {cluster.folder}/lost 2>/dev/null && {{ {lost}; }}")
    (first,) = queue.shell(ONCE)
    assert queue.ended(first).state == "done" and len(cluster.jobs()) == 1
    cli("queue")
    cluster.stop_controller()
    second = int(cli("submit", "--slurm", "--", "sh", "-c", ONCE).stdout)
    eventually(lambda: "waits for Slurm to answer" in listed()[second]["reason"])
    cluster.start_controller()
    assert queue.ended(second).state == "done" and ran() == {first: 1, second: 1}


@pytest.mark.parametrize("accounting", [False, True], ids=["note", "sacct"])
def test_a_job_that_the_controller_has_forgotten_is_still_learned(start, accounting):
    cluster, queue = start(accounting=accounting, settings=["MinJobAge=2"])
    ids = queue.shell("sleep 3", "sleep 3; exit 4")
    for id in ids:
        queue.handed(id)
    queue.kill_runner()
    eventually(lambda: not cluster.jobs(), 150)
    for note in queue.scratch.glob("*/ended") if accounting else ():
        note.unlink()
    assert [(e.state, e.exit_status) for e in jobs.wait(queue, ids)] == [("done", 0), ("failed", 4)]
    ((seconds,),) = [s.recent for s in Store(queue.host_folder).shapes() if s.recent]
    assert 2.5 < seconds < 30


@pytest.mark.parametrize("is_started_again", [False, True])
def test_a_controller_that_has_lost_a_run_does_not_change_its_end(start, is_started_again):
    cluster, queue = start(accounting=False)
    cluster.wrap("sbatch", before='set -- --hold "$@"')
    ids = queue.shell(ONCE, f"{ONCE}; exit 4")
    eventually(lambda: len(cluster.jobs()) == 2)
    queue.kill_runner()
    state, earlier = cluster.folder / "state", cluster.folder / "earlier"
    release = "scontrol", "release", cluster.run("squeue", "-ho", "%i").strip().replace("\n", ",")
    cluster.stop_controller()
    shutil.copytree(state, earlier)
    for is_released in (True, is_started_again):
        cluster.start_controller()
        if is_released:
            cluster.run(*release)
            eventually(lambda: not cluster.run("squeue", "-h"), 90)
        if earlier.exists():
            cluster.stop_controller()
            shutil.rmtree(state)
            earlier.rename(state)
    assert [(e.state, e.exit_status) for e in jobs.wait(queue, ids)] == [("done", 0), ("failed", 4)]
    assert ran() == dict.fromkeys(ids, 1)


def test_a_job_that_slurm_calls_completed_but_never_began_is_run(start):
    cluster, queue = start()
    empty = cluster.folder / "empty.sh"
    swap = f"""printf '#!/bin/sh\\n' > {empty}; set -- "${{@:1:$#-2}}" {empty}"""
    cluster.wrap("sbatch", before=f"[ -e {empty} ] || {{ {swap}; }}")
    (id,) = queue.shell(ONCE)
    assert queue.ended(id).state == "done" and Path("ran").exists() and ran() == {id: 1}
    assert len(cluster.jobs()) == 2


@pytest.mark.parametrize("flags", ["DenyOnLimit", ""])
def test_the_sites_limits_on_jobs_and_time_are_kept(start, flags):
    cluster, queue = start(accounting=True)
    limits = ["MaxSubmitJobsPerUser=2", "MaxWall=5:00:00", *[f"Flags={flags}"] * bool(flags)]
    cluster.run("sacctmgr", "-i", "add", "qos", "tight", *limits)
    cluster.run("sacctmgr", "-i", "modify", "user", "root", "set", "qos+=tight")
    eventually(lambda: cluster.run("sbatch", "-q", "tight", "-t1", "--wrap=:", check=False))
    ids = queue.shell(*[ONCE] * 6, sbatch=["--qos=tight"], devices="old")
    queue.outputs(ids)
    assert ran() == dict.fromkeys(ids, 1) and limit_of(cluster, queue.handed(ids[-1])) == 5 * 3600
    assert cluster.calls().count("sbatch") <= 16


def test_two_login_nodes_share_one_queue_and_one_runner(start):
    cluster, queue = start()

    def elsewhere(*words):
        own = [sys.executable, "-m", "hetsched", *map(str, words)]
        named = ["unshare", "--uts", "sh", "-c", 'hostname login2; exec "$@"', "sh", *own]
        return subprocess.run(named, capture_output=True, text=True, check=True).stdout

    ids = queue.shell(*[f"sleep 1; {ONCE}"] * 8)
    runner = eventually(queue.runner)
    ids += map(int, elsewhere("submit", "--slurm", "--array=1-8", "sh", "-c", ONCE).split())
    assert queue.runner() == runner and len(set(ids)) == 16
    queue.kill_runner()
    elsewhere("wait")
    assert ran() == dict.fromkeys(ids, 1) and cluster.calls().count("sbatch") >= 16
    assert {job["state"] for job in listed().values()} == {"done"}


def test_a_machines_jobs_stand_beside_slurms(start):
    _, queue = start()
    (far,) = queue.shell("true")
    near = int(cli("submit", "--local", "true", env={"HETSCHED_QUEUE": "slurm"}).stdout)
    cli("wait", near, far)
    assert list(listed()) == [1, 1_000_001]
    assert "cannot follow each other" in cli("submit", "--after", far, "true", status=2).stderr
    cli("daemon", "stop")
